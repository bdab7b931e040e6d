"""What `fleetx.load_model` returns."""

import math
import secrets
import threading
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any

from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.config import Config
from fleetx.config.resolve import with_options
from fleetx.data.evaluation_sets import Passage
from fleetx.data.readers.fields import whole_characters
from fleetx.distributed.mesh import Layout
from fleetx.inference.completions import (
    Completion,
    OnText,
    Prompt,
    TooLongError,
    as_prompts,
    encode_within,
)
from fleetx.inference.engine import InferenceEngine
from fleetx.ops.runtime import native

_OF_THE_LOAD = ("weight_type", "cached_tokens")


class LanguageModel:
    """A model in memory, for one call at a time.

    The `options` of a call are keys of `Generation`, and `seed`. Without a seed, calls differ.
    """

    def __init__(self, config: Config, layout: Layout, seed: int | None = None) -> None:
        """`seed` is for each call that gives none."""
        self.config, self.engine, self._seed = config, InferenceEngine(config, layout), seed
        self.engine.completer([], config.generation, 0)  # which refuses a bad schema at once
        self._decoder = self.engine.decoder  # which loads the weights
        self._in_use = threading.Lock()
        first = config.global_.seed
        if "seed" not in config.global_.model_fields_set:  # ranks must draw the same tokens
            first = layout.control.on_first("the seed", lambda: secrets.randbits(63))
        self._fresh_seeds = chain([first], (key_of(first, call) for call in count(1)))
        native.available()  # which builds the kernels, so that the first call need not wait

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        on_text: OnText | None = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """`num_return_sequences` completions of each prompt, in the prompts' order."""
        if fixed := [name for name in _OF_THE_LOAD if name in options]:
            raise InputError(f"{fixed[0]} is fixed once a model is loaded; give it to load_model")
        seed, given = options.pop("seed", self._seed), as_prompts(prompts)
        settings = with_options(self.config.generation, options)
        if not self._in_use.acquire(blocking=False):
            raise InputError("this model is in the middle of another call, and takes one at a time")
        try:
            seed = next(self._fresh_seeds) if seed is None else seed
            completer = self.engine.completer(given, settings, seed, continue_final_message)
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
        wanted = options.get("num_return_sequences", self.config.generation.num_return_sequences)
        if wanted != 1:
            raise InputError(
                f"num_return_sequences is {wanted}, but chat returns one answer; for several, "
                "call generate(messages)"
            )
        return self.generate([chat], **options)[0]

    def logprobs(self, texts: str | Sequence[str]) -> list[list[float]]:
        """For each text, one for each token. The first is NaN, unless it follows an added BOS."""
        given = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("logprobs takes a text, or a list of texts")
        return [self._logprobs(text, f"text {number}") for number, text in enumerate(given, 1)]

    def _logprobs(self, text: str, where: str) -> list[float]:
        tokenizer, positions = self.engine.tokenizer, self.engine.positions
        own = encode_within(positions, whole_characters(text, where), tokenizer.encode, where)
        ids = tokenizer.with_prefix(own)
        if len(ids) - 1 > positions:  # the last token is no input
            raise TooLongError(where, f"{len(ids):,}", positions)
        targets = min(len(own), max(0, len(ids) - 1))
        scores = self.engine.token_scores([Passage(ids, targets)])[0].tolist() if targets else []
        return [math.nan] * (len(own) - targets) + scores
