"""What `fleetx.load_model` returns."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.resolve import with_options
from fleetx.data.evaluation_sets import Passage
from fleetx.data.readers.fields import whole_characters
from fleetx.distributed.mesh import Layout
from fleetx.inference.completions import Completer, Completion, OnText, Prompt, as_prompts
from fleetx.inference.engine import InferenceEngine
from fleetx.ops import native

_OF_THE_LOAD = ("weight_type", "cached_tokens")


class LanguageModel:
    """A model in memory, for one call at a time.

    The `options` of a call are keys of `Generation`, and `seed`, which None makes random.
    """

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.engine = config, InferenceEngine(config, layout)
        self._decoder = self.engine.decoder  # which loads the weights
        self._in_use = threading.Lock()
        native.available()  # which builds the kernels, so that the first call need not wait

    def generate(
        self, prompts: Prompt | Sequence[Prompt], *, on_text: OnText | None = None, **options: Any
    ) -> list[Completion]:
        """`num_return_sequences` completions of each prompt, in the prompts' order."""
        if fixed := [name for name in _OF_THE_LOAD if name in options]:
            raise InputError(f"{fixed[0]} is fixed once a model is loaded; give it to load_model")
        seed, given = options.pop("seed", self.config.global_.seed), as_prompts(prompts)
        seed = secrets.randbits(63) if seed is None else seed
        settings, engine = with_options(self.config.generation, options), self.engine
        completer = Completer(given, engine.template, engine.positions, settings, seed)
        if not self._in_use.acquire(blocking=False):
            raise InputError("this model is in the middle of another call, and takes one at a time")
        try:
            return list(completer.complete(self._decoder, range(len(given)), on_text))
        finally:
            self._in_use.release()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion:
        """The assistant's next answer. The earlier turns of a conversation stay in the KV cache."""
        variables = dict(chat_template_kwargs or {})
        chat = {"messages": messages, "tools": [*(tools or ())], "chat_template_kwargs": variables}
        options["num_return_sequences"] = 1
        return self.generate([chat], **options)[0]

    def logprobs(self, texts: str | Sequence[str]) -> list[list[float]]:
        """For each text, one for each token. The first follows BOS, or else end-of-text."""
        tokenizer, positions = self.engine.tokenizer, self.engine.positions
        start, found = tokenizer.prefix or (tokenizer.start_of_text,), list[list[float]]()
        given = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("logprobs takes a text, or a list of texts")
        for ids in tokenizer.encode([whole_characters(text, "a text") for text in given]):
            if len(start) + len(ids) - 1 > positions:
                raise InputError(
                    f"text {len(found) + 1} has {len(ids):,} tokens, beyond the model's "
                    f"{positions:,} positions"
                )
            passage = Passage(np.concatenate([start, ids]), len(ids))
            found.append(self.engine.token_scores([passage])[0].tolist() if len(ids) else [])
        return found
