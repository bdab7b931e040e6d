"""The parameters of OpenAI's completions and chat completions, and their errors."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from fleetx.common.errors import InputError
from fleetx.config.fields import as_list
from fleetx.config.json_schema import schema_text

MOST_SEQUENCES = 128  # of one request: its prompts x n
MOST_SAMPLES = 16
MOST_STOPS = 16
MOST_TOOLS = 128

Json = dict[str, Any]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Stops = Annotated[
    list[_Stop],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(lambda given: [stop for stop in as_list(given) if stop != ""]),
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]

# Values that ask for nothing, and so are taken even for a parameter that fleetx lacks.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("auto",),
    "parallel_tool_calls": (True,),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "functions": ([],),
    "stop": ("",),
}
# These are for OpenAI's own records, billing and caches, and never change an answer.
_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
}
_SHAPES = {
    "tools": '[{"type": "function", "function": {"name": ..., "parameters": SCHEMA}}]',
    "response_format": '{"type": "json_schema", "json_schema": {"name": ..., "schema": SCHEMA}}',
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


class _JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    given: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = True  # a schema is enforced either way


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema need each other")
        return self

    @property
    def demanded(self) -> Json | None:
        return None if self.type == "text" else (self.json_schema or _JsonSchema()).given


class _Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "_Function":
        try:
            schema_text(self.parameters or {})
        except InputError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return self


class _Tool(_Strict):
    type: Literal["function"] = "function"
    function: _Function


def _checked_tool(tool: Json) -> Json:
    """It keeps the order of its keys, which a template shows."""
    _Tool.model_validate(tool)
    return tool | {"function": {name: x for name, x in tool["function"].items() if x is not None}}


class _Common(_Strict):
    model: str | None = None  # any name means the one model
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Json | None = None  # `Generation` checks it
    response_format: ResponseFormat | None = None
    n: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    seed: int | None = None
    stop: _Stops | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def options(self) -> dict[str, Any]:
        """As keys of `Generation`."""
        names = {"temperature", "top_p", "top_k", "min_p", "stop", "logit_bias"}
        names |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        options = self.model_dump(include=names, exclude_none=True)
        if self.top_p == 0:  # only the likeliest token is left
            options |= {"top_p": 1.0, "temperature": 0.0}
        if self.top_k == -1:  # as vLLM spells no limit
            options["top_k"] = 0
        if self.response_format:
            options["json_schema"] = self.response_format.demanded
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
    echo: bool = False
    skip_special_tokens: bool = True  # as vLLM's; a chat's may mark its reasoning and its calls

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token. None for no log-probabilities at all."""
        return self.logprobs


class ChatParameters(_Common):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    tools: Annotated[
        list[Annotated[Json, AfterValidator(_checked_tool)]],
        Field(max_length=MOST_TOOLS, fail_fast=True),
    ] = []
    tool_choice: Any = "auto"  # `ToolUse` checks it
    parallel_tool_calls: bool = True
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None  # the opposite, which vLLM's clients send as well

    @model_validator(mode="after")
    def _check(self) -> "ChatParameters":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt is not None:
            if self.continue_final_message == self.add_generation_prompt:
                raise ValueError(
                    "just one of continue_final_message and add_generation_prompt is true"
                )
            self.continue_final_message = not self.add_generation_prompt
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
    path = ".".join(map(str, fault["loc"]))
    is_misshapen = fault["type"] in ("missing", "extra_forbidden", "literal_error")
    example = f"; write {param} as {_SHAPES[param]}" if param in _SHAPES and is_misshapen else ""
    if fault["type"] == "extra_forbidden":
        message = f"the parameter {path} is not supported{example}"
        raise ApiError(400, message, path, "unsupported_parameter")
    place = path if param in _SHAPES else param
    message = fault["msg"].removeprefix("Value error, ") + example
    raise ApiError(400, f"{place or 'the body'}: {message}", param)
