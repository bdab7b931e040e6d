"""What `fleetx.load_model` returns."""

import math
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from typing import Any

from fleetx.common.errors import InputError
from fleetx.common.hashing import key_of
from fleetx.config import Config
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.resolve import with_options
from fleetx.data.evaluation_sets import Passage
from fleetx.data.readers.chats import Message
from fleetx.data.readers.fields import whole_characters
from fleetx.distributed.mesh import Layout
from fleetx.inference.chat.conventions import Conventions
from fleetx.inference.chat.turn import ToolUse, Turn, as_message
from fleetx.inference.completions import (
    Completer,
    Completion,
    OnText,
    Prompt,
    TooLongError,
    as_chat,
    as_prompts,
    encode_within,
    sampling_keys,
)
from fleetx.inference.engine import InferenceEngine
from fleetx.ops.runtime import native

_OF_THE_LOAD = ("weight_type", "cached_tokens")


@dataclass(frozen=True, kw_only=True)
class Response(Completion):
    message: Message  # as OpenAI's API has it, with `reasoning_content` and `tool_calls` apart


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
        given = as_prompts(prompts)
        with self._call(options) as (settings, seed):
            completer = self.engine.completer(given, settings, seed, continue_final_message)
            return list(completer.complete(self._decoder, range(len(given)), on_text))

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
        self._require_one(options, "chat")
        return self.generate([chat], **options)[0]

    def respond(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        **options: Any,
    ) -> Response:
        """The message that the server would answer with."""
        self._require_one(options, "respond")
        variables, engine = dict(chat_template_kwargs or {}), self.engine
        chat = as_chat({"messages": messages, "chat_template_kwargs": variables}, "the chat")
        use = ToolUse(tools or (), tool_choice, parallel_tool_calls)
        with self._call(options) as (settings, seed):
            schema, continues = settings.json_schema, continue_final_message
            turn = Turn(self.conventions, chat, use, schema, engine.positions, continues)
            grammar, prompts = turn.grammar() if turn.is_constrained else None, [turn.prompt]
            keys = sampling_keys(prompts, seed)
            completer = Completer(
                prompts, keys, engine.template, engine.positions, settings, grammar
            )
            (completion,) = completer.complete(self._decoder, range(1))
        answer = turn.parser().add(completion.text, is_last=True)
        if schema and not answer.calls:
            completion = replace(completion, text=answer.content, reasoning=answer.reasoning)
        return Response(**vars(completion), message=as_message(answer))

    @cached_property
    def conventions(self) -> Conventions:
        return Conventions(self.engine.template)

    def logprobs(self, texts: str | Sequence[str]) -> list[list[float]]:
        """For each text, one for each token. The first is NaN, unless it follows an added BOS."""
        given = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("logprobs takes a text, or a list of texts")
        return [self._logprobs(text, f"text {number}") for number, text in enumerate(given, 1)]

    @contextmanager
    def _call(self, options: dict[str, Any]) -> Iterator[tuple[GenerationConfig, int]]:
        """Holds the model, and yields the settings and the seed."""
        if fixed := [name for name in _OF_THE_LOAD if name in options]:
            raise InputError(f"{fixed[0]} is fixed once a model is loaded; give it to load_model")
        seed = options.pop("seed", self._seed)
        settings = with_options(self.config.generation, options)
        if not self._in_use.acquire(blocking=False):
            raise InputError("this model is in the middle of another call, and takes one at a time")
        try:
            yield settings, next(self._fresh_seeds) if seed is None else seed
        finally:
            self._in_use.release()

    def _require_one(self, options: Mapping[str, Any], method: str) -> None:
        wanted = options.get("num_return_sequences", self.config.generation.num_return_sequences)
        if wanted != 1:
            raise InputError(
                f"num_return_sequences is {wanted}, but {method} returns one answer; for several, "
                "call generate(messages)"
            )

    def _logprobs(self, text: str, where: str) -> list[float]:
        tokenizer, positions = self.engine.tokenizer, self.engine.positions
        own = encode_within(positions, whole_characters(text, where), tokenizer.encode, where)
        ids = tokenizer.with_prefix(own)
        if len(ids) - 1 > positions:  # the last token is no input
            raise TooLongError(where, f"{len(ids):,}", positions)
        targets = min(len(own), max(0, len(ids) - 1))
        scores = self.engine.token_scores([Passage(ids, targets)])[0].tolist() if targets else []
        return [math.nan] * (len(own) - targets) + scores
