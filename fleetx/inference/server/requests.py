"""The parameters of OpenAI's completions and chat completions, and its form for errors."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fleetx.config.fields import as_list

MOST_SEQUENCES = 16  # of one request: its prompts x n
MOST_STOPS = 16

Kind = TypeVar("Kind", bound="Parameters")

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


class Parameters(_Strict):
    model: str | None = None  # any name means the one model
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)] = 1
    seed: int | None = None
    stop: (
        Annotated[
            list[Annotated[str, Field(min_length=1, max_length=256)]],
            Field(max_length=MOST_STOPS, fail_fast=True),
            BeforeValidator(as_list),
        ]
        | None
    ) = None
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


class CompletionParameters(Parameters):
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


class ChatParameters(Parameters):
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


def parsed(kind: type[Kind], body: bytes) -> Kind:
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
