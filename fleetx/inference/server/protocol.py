"""OpenAI's completions and chat completions: their parameters, their replies, and their errors."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fleetx.config.fields import as_list
from fleetx.inference.engine import InferenceEngine
from fleetx.inference.search import FinishReason, Search
from fleetx.inference.server.worker import Token

MOST_SEQUENCES = 16  # of one request: its prompts x n
MOST_STOPS = 16

Json = dict[str, Any]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Stops = Annotated[
    list[_Stop], Field(max_length=MOST_STOPS, fail_fast=True), BeforeValidator(as_list)
]

# Values that ask for nothing, and so are taken even for a parameter that fleetx lacks.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "functions": ([],),
    "reasoning_effort": ("none",),
    "stop": ("",),
}
# These are for OpenAI's own records, billing and caches, and never change an answer.
_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        self.status, self.param, self.code = status, param, code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in _WITHOUT_EFFECT and value not in (None, *_NEUTRAL.get(name, ()))
        }


class StreamOptions(_Strict):
    include_usage: bool = False


class _Common(_Strict):
    model: str | None = None  # any name means the one model
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)] = 1
    seed: int | None = None
    stop: _Stops | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def options(self) -> dict[str, Any]:
        """As keys of `Generation`."""
        names = {"temperature", "top_p", "top_k", "repetition_penalty", "stop"}
        options = self.model_dump(include=names, exclude_none=True)
        if self.top_p == 0:  # only the likeliest token is left
            options |= {"top_p": 1.0, "temperature": 0.0}
        return options | {"num_return_sequences": self.n}


def _as_prompts(given: Any) -> Any:
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


class CompletionParameters(_Common):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(min_length=1, fail_fast=True)]],
        Field(min_length=1, fail_fast=True),  # or a body could make a million errors
        BeforeValidator(_as_prompts),
    ]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token. None for no log-probabilities at all."""
        return self.logprobs


class ChatParameters(_Common):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> "ChatParameters":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


Parameters = ChatParameters | CompletionParameters


def parsed(kind: type[Parameters], body: bytes) -> Parameters:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
    param = str(fault["loc"][0]) if fault["loc"] else None
    if fault["type"] == "extra_forbidden":
        name = ".".join(map(str, fault["loc"]))
        raise ApiError(400, f"the parameter {name} is not supported", name, "unsupported_parameter")
    raise ApiError(
        400, f"{param or 'the body'}: {fault['msg'].removeprefix('Value error, ')}", param
    )


@dataclass
class _Sequence:
    """`logprobs` lists only the tokens of the text, so not an end token or a stop text's."""

    texts: list[str] = field(default_factory=list)  # one for each token
    length: int = 0
    listed: list[Token] = field(default_factory=list)
    held: deque[Token] = field(default_factory=deque)  # their text is not certain yet
    finish_reason: FinishReason | None = None

    def add(self, token: Token) -> list[Token]:
        """Returns the tokens that are listed from now on."""
        self.texts.append(token.text)
        self.length, self.finish_reason = self.length + len(token.text), token.finish_reason
        self.held.append(token)
        first = len(self.listed)
        while self.held and (self.held[0].start < self.length or self.finish_reason == "length"):
            self.listed.append(self.held.popleft())
        return self.listed[first:]


class Reply(ABC):
    """A request's tokens, as chunks of a stream or as a whole."""

    id_prefix: str
    kinds: tuple[str, str]  # of the whole, and of a chunk
    opening: ClassVar[Json] = {}  # what starts each sequence of a stream

    def __init__(self, engine: InferenceEngine, given: Parameters, searches: list[Search]) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": engine.name}
        self.tokenizer, self._has_logprobs = engine.tokenizer, given.alternatives is not None
        self.stream = given.stream_options if given.stream else None
        self.unfinished = sum(search.width for search in searches)  # sequences
        self._prompt_tokens = sum(len(search.prompt) for search in searches)
        self._sequences: dict[int, _Sequence] = defaultdict(_Sequence)

    def add(self, token: Token) -> list[Token]:
        self.unfinished -= 1 if token.finish_reason else 0
        return self._sequences[token.index].add(token)

    def chunks(self, token: Token) -> list[Json]:
        """Adds the token too."""
        choices = []
        if self.opening and token.index not in self._sequences:
            empty = {"index": token.index, "logprobs": None, "finish_reason": None}
            choices.append(self.opening | empty)
        choices.append(self._choice(token.index, token.text, self.add(token)))
        usage = {"usage": None} if self.stream and self.stream.include_usage else {}
        return [self._head | {"object": self.kinds[1], "choices": [x]} | usage for x in choices]

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [
            self._choice(index, "".join(sequence.texts), sequence.listed)
            for index, sequence in sorted(self._sequences.items())
        ]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    @abstractmethod
    def content(self, text: str) -> Json: ...

    @abstractmethod
    def logprobs(self, tokens: list[Token]) -> Json: ...

    def _choice(self, index: int, text: str, tokens: list[Token]) -> Json:
        return self.content(text) | {
            "index": index,
            "logprobs": self.logprobs(tokens) if self._has_logprobs else None,
            "finish_reason": self._sequences[index].finish_reason,
        }

    def _usage(self) -> Json:
        given, new = self._prompt_tokens, sum(len(x.texts) for x in self._sequences.values())
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}

    def _name(self, token: int) -> str:
        return self.tokenizer.bytes_of(token).decode(errors="backslashreplace")


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def content(self, text: str) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [token.log_probability for token in tokens],
            "top_logprobs": [self._likeliest_and_own(token) for token in tokens],
            "text_offset": [token.start for token in tokens],
        }

    def _likeliest_and_own(self, token: Token) -> dict[str, float]:
        named: dict[str, float] = {}
        for other, value in token.alternatives:
            named.setdefault(self._name(other), value)  # two tokens may have one name
        return named | {self._name(token.id): token.log_probability}


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def content(self, text: str) -> Json:
        if self.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, token.log_probability)
            | {"top_logprobs": [self._entry(*pair) for pair in token.alternatives]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, log_probability: float) -> Json:
        raw = self.tokenizer.bytes_of(token)
        return {"token": self._name(token), "logprob": log_probability, "bytes": list(raw)}
