"""How a model reasons and calls tools. Trial chats find that out, so any template may be used."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from fleetx.common.errors import InputError
from fleetx.data.readers.chats import END_THINK, REASONING, THINK, Chat, Message, reasoning_field
from fleetx.data.tokenizers.chat_renderer import MARK, QUESTION
from fleetx.data.tokenizers.chat_template import ADVICE, ChatTemplate
from fleetx.inference.chat.formats import FORMATS, Call, CallFormat, Tools, derived
from fleetx.inference.chat.literals import as_json
from fleetx.inference.chat.parser import AnswerParser, Stage

ID_LENGTH = 9  # letters and digits, since Mistral's templates take no other ids
_SWITCHES = "enable_thinking", "thinking"
# Tags around the text that follows the reasoning: ERNIE's and Granite 3's, and harmony's preamble
_WRAPPERS = {"<response>": "</response>", "<|channel|>commentary<|message|>": END_THINK}
NO_PARAMETERS = {"type": "object", "properties": {}}

_CALL = Call("tide", {"port": "Tobermory"})
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
_TOOL = {"name": _CALL.name, "description": "High water", "parameters": _PARAMETERS}


class Conventions:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, source = template, str(template.source)
        raw = {shown: markup for markup, shown in template.markup.items()}
        # As the model writes them
        self.think, self.end_think = raw.get(THINK, THINK), raw.get(END_THINK, END_THINK)
        self.answer_opening = raw.get("", "")
        self.may_reason = THINK in raw or END_THINK in source or THINK in source
        self._wrappers = {start: end for start, end in _WRAPPERS.items() if start in source}

    def parser(self, stage: Stage, tools: Tools) -> AnswerParser:
        return AnswerParser(stage, self.call_format if tools else None, tools, self._wrappers)

    def stage_after(self, prompt: str) -> Stage:
        """Of a prompt that ends with the generation prompt."""
        tail, think = prompt.rstrip(), self.think.strip()
        if tail.endswith((think, THINK)):
            return "reasoning"
        is_empty_thought = tail.removesuffix(self.end_think).rstrip().endswith(think)
        return "answer" if is_empty_thought or tail.endswith(END_THINK) else "start"

    def effort_variables(self, effort: str) -> dict[str, Any] | None:
        """What tells the template this `reasoning_effort`. None if it takes nothing of the kind."""
        switches = {name: effort != "none" for name in _SWITCHES if self._heeds(name, True, False)}
        takes_levels = self._heeds("reasoning_effort", "low", "high")
        if takes_levels and not (switches and effort == "none"):
            return switches | {"reasoning_effort": effort}
        is_met = effort == "none" and self.stage_after(self._asked()) != "reasoning"
        return switches if switches or is_met else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The one that reads the template's own call back, or else the one that it asks for."""
        if not (said := self._written_call):
            prompt = self._asked_with_tools(self._tools_field or "")
            return next((x for x in FORMATS.values() if x.sign and x.sign in prompt), None)

        def fits(form: CallFormat | None) -> bool:
            parser = AnswerParser("answer", form, {_CALL.name: _PARAMETERS})
            return parser.add(said, is_last=True).calls == [_CALL]

        def likeness(form: CallFormat) -> int:
            return len(commonprefix([form.written([_CALL]), said.lstrip()]))

        known = max(filter(fits, FORMATS.values()), key=likeness, default=None)
        return known or next(filter(fits, [derived(said, _CALL)]), None)

    def require_tools(self) -> CallFormat:
        name = f"the chat template of {self.template.tokenizer.name}"
        if self._tools_field is None:
            raise InputError(f"{name} ignores tools, so the model would not see them; {ADVICE}")
        if not self.call_format:
            raise InputError(f"{name} has tool calls in a format that fleetx cannot read; {ADVICE}")
        return self.call_format

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """Llama 3's and gpt-oss's models make one call at a time."""
        other = Call(_CALL.name, {"port": "Stornoway"})
        return not self._written_call or "Stornoway" in self._rendered(_calling(_CALL, other))

    def adapted(self, chat: Chat, tools: Sequence[Mapping[str, Any]] = ()) -> Chat:
        """With its calls and results, and with these tools, as this template takes them."""
        _require_pairs(chat)
        if any("tool_calls" in message for message in chat.messages):
            messages = [*map(self._adapted_message, _with_named_results(chat.messages))]
            is_taken = self.takes_parallel_calls
            chat = chat.with_messages(messages if is_taken else [*_one_at_a_time(messages)])
        if not tools:
            return chat
        self.require_tools()
        listed = [*map(_described, tools)] if self._needs_descriptions else [*tools]
        return _with_tools(chat, listed, self._tools_field or "")

    def _adapted_message(self, message: Message) -> Message:
        calls, form = message.get("tool_calls"), None if self._written_call else self.call_format
        if form and message["role"] == "tool":
            return message | {"role": self._result_role}
        if form and calls:
            said = form.written(
                [Call(x["function"]["name"], x["function"]["arguments"]) for x in calls]
            )
            others = {name: value for name, value in message.items() if name != "tool_calls"}
            return others | {"content": form.gap.join(filter(None, [message["content"], said]))}
        if calls and (field := reasoning_field(message)) and not self._takes_text_and_reasoning:
            thought = "\n\n".join(filter(None, [message[field], message["content"]]))
            message = message | {field: thought, "content": ""}
        if self._takes_any_id:
            return message
        if calls:
            return message | {"tool_calls": [x | {"id": _short_id(x.get("id"))} for x in calls]}
        if message["role"] == "tool":
            return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
        return message

    @cached_property
    def _written_call(self) -> str:
        """What a model is taught to write for the trial call, as a reader is shown it."""
        chat = self.template.trial([QUESTION, _calling(_CALL)])
        whole = (chat and self.template.try_render(chat)) or ""
        if not chat or "Tobermory" not in whole:
            return ""
        answered = [*chat.messages[:-1], {"role": "assistant", "content": MARK}]
        plain = self.template.try_render(chat.with_messages(answered)) or ""
        asked = self.template.try_render(chat.with_messages(answered[:-1]), True) or ""
        start = len(asked) if whole.startswith(asked) else len(commonprefix([whole, plain]))
        end = self.template.end_pattern.search(whole, whole.rindex("Tobermory"))
        said = whole[start : end.start() if end else None]
        for markup, shown in self.template.markup.items():
            said = said.replace(markup, shown)
        return said.rpartition(END_THINK)[2]

    @cached_property
    def _tools_field(self) -> str | None:
        """Of the system message, for Phi-4-mini and OLMo 3 Think. Empty if it takes a variable."""
        shown = (x for x in ("", "tools", "functions") if "High water" in self._asked_with_tools(x))
        return next(shown, None)

    @cached_property
    def _result_role(self) -> str:
        assert self.call_format
        roles = self.call_format.result_role, "tool", "tool_response"
        answer = {"role": "assistant", "content": "Hi"}
        shown = (x for x in roles if MARK in self._rendered(answer, {"role": x, "content": MARK}))
        return next(shown, "tool")

    @cached_property
    def _takes_any_id(self) -> bool:
        return bool(self._rendered(_calling(_CALL, name="call_0")))

    @cached_property
    def _takes_text_and_reasoning(self) -> bool:
        return bool(self._rendered(_calling(_CALL) | {"content": "Hi", REASONING[0]: "So"}))

    @cached_property
    def _needs_descriptions(self) -> bool:
        return not self._asked(tools=[{"type": "function", "function": {"name": _CALL.name}}])

    def _heeds(self, variable: str, one: Any, other: Any) -> bool:
        return self._asked(**{variable: one}) != self._asked(**{variable: other})

    def _asked(self, **variables: Any) -> str:
        chat = self.template.trial([QUESTION])
        return (chat and self.template.try_render(chat.with_variables(variables), True)) or ""

    def _asked_with_tools(self, field: str) -> str:
        tools = [{"type": "function", "function": _TOOL}]
        chat = _with_tools(Chat("a trial", [QUESTION]), tools, field)
        return self.template.try_render(chat, True) or ""

    def _rendered(self, *messages: Message) -> str:
        chat = self.template.trial([QUESTION, *messages])
        return self.template.render(chat) if chat else ""


def _calling(*calls: Call, name: str = "1" * ID_LENGTH) -> Message:
    listed = [{"type": "function", "id": name, "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def _with_tools(chat: Chat, tools: Sequence[Mapping[str, Any]], field: str) -> Chat:
    if not field:
        return chat.with_variables({"tools": tools})
    has_system = chat.messages[0]["role"] == "system"
    system = chat.messages[0] if has_system else {"role": "system", "content": ""}
    listed = [x.get("function", x) for x in tools] if field == "tools" else tools
    return chat.with_messages([system | {field: as_json(listed)}, *chat.messages[has_system:]])


def _described(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or NO_PARAMETERS
    return {**tool, "function": function}


def _require_pairs(chat: Chat) -> None:
    """Each call is followed by its result. A result without an id answers any of the calls."""
    starts = [n for n, x in enumerate(chat.messages) if n == 0 or x["role"] != "tool"]
    for start, end in pairwise([*starts, len(chat.messages)]):
        calls, step = chat.messages[start].get("tool_calls", ()), chat.messages[start:end]
        answered = [x.get("tool_call_id") for x in step if x["role"] == "tool"]
        named = {str(name) for name in answered if name}
        if unknown := named - {str(call.get("id")) for call in calls}:
            raise InputError(
                f"{chat.where}: the result with the tool_call_id {min(unknown)!r:.200} does not "
                "follow an assistant's message with that call"
            )
        waiting = [call for call in calls if str(call.get("id")) not in named]
        if len(waiting) > sum(not name for name in answered):
            raise InputError(
                f"{chat.where}: the call of {waiting[-1]['function']['name']!r:.200} in message "
                f"{start + 1} is not followed by its result, a message with the role tool"
            )


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    """OpenAI's have only the id of their call, but some templates write the function's name."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(x.get("id")): x["function"]["name"] for x in message.get("tool_calls", ())}
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        yield {"name": name} | message if name else message


def _one_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each of several calls comes right before its result."""
    waiting: dict[Any, Message] = {}
    opening: Message = {}  # the text beside them, which goes with the first
    for message in messages:
        if message["role"] == "tool" and waiting:
            name = str(message.get("tool_call_id"))
            call = waiting.pop(name if name in waiting else next(iter(waiting)))
            yield {"role": "assistant", "content": "", **opening, "tool_calls": [call]}
            opening = {}
        calls = message.get("tool_calls", ())
        if len(calls) > 1 and len(names := [str(x.get("id")) for x in calls]) == len({*names}):
            waiting, opening = dict(zip(names, calls, strict=True)), message
        else:
            yield message


def _short_id(given: Any) -> str:
    is_short = re.fullmatch(f"[a-zA-Z0-9]{{{ID_LENGTH}}}", text := str(given))
    return text if is_short else hashlib.sha256(ascii(text).encode()).hexdigest()[:ID_LENGTH]
