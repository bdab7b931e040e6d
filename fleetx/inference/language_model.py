"""What `fleetx.load_model` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.resolve import with_options
from fleetx.data.evaluation_sets import Passage
from fleetx.distributed.mesh import Layout
from fleetx.inference.completions import Completer, Completion, OnText, Prompt
from fleetx.inference.engine import InferenceEngine
from fleetx.ops import native

_OF_THE_LOAD = ("weight_type", "cached_tokens")


class LanguageModel:
    """A model in memory, for one thread at a time.

    The `options` of a call are keys of `Generation`, and `seed`.
    """

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.engine = config, InferenceEngine(config, layout)
        self._decoder = self.engine.decoder  # which loads the weights
        native.available()  # which builds the kernels, so that the first call need not wait

    def generate(
        self, prompts: str | Sequence[Prompt], *, on_text: OnText | None = None, **options: Any
    ) -> list[Completion]:
        """`num_return_sequences` completions of each prompt, in the prompts' order."""
        given, engine = [prompts] if isinstance(prompts, str) else list(prompts), self.engine
        if fixed := [name for name in _OF_THE_LOAD if name in options]:
            raise InputError(f"{fixed[0]} is fixed once a model is loaded; give it to load_model")
        seed = options.pop("seed", self.config.global_.seed)
        settings = with_options(self.config.generation, options)
        completer = Completer(given, engine.template, engine.positions, settings, seed)
        return list(completer.complete(self._decoder, range(len(given)), on_text))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        **options: Any,
    ) -> Completion:
        """The assistant's next answer. The earlier turns of a conversation stay in the KV cache."""
        chat = {"messages": messages, "tools": list(tools)}
        options["num_return_sequences"] = 1
        return self.generate([chat], **options)[0]

    def logprobs(self, texts: str | Sequence[str]) -> list[list[float]]:
        """For each text, one for each token. The first follows BOS, or else end-of-text."""
        tokenizer, positions = self.engine.tokenizer, self.engine.positions
        start, found = tokenizer.prefix or (tokenizer.start_of_text,), list[list[float]]()
        for ids in tokenizer.encode([texts] if isinstance(texts, str) else list(texts)):
            if len(start) + len(ids) - 1 > positions:
                raise InputError(
                    f"text {len(found) + 1} has {len(ids):,} tokens, beyond the model's "
                    f"{positions:,} positions"
                )
            passage = Passage(np.concatenate([start, ids]), len(ids))
            found.append(self.engine.token_scores([passage])[0].tolist() if len(ids) else [])
        return found
