"""The formats in which models write tool calls. One description reads, writes and enforces each."""

# ruff: noqa: RUF001

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fleetx.inference.chat.arguments import Pairs, Schema
from fleetx.inference.chat.literals import GEMMA_QUOTE, Cursor, as_json, value_of

Tools = Mapping[str, Schema]  # each function's parameters, by its name
_ENVELOPE = '{"name": "NAME", "arguments": ARGUMENTS}'


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `start`, `body` and `end`. In reading, the spacing is free."""

    start: str  # if it is empty, the block must open the answer
    call: str  # with NAME and ARGUMENTS
    end: str = ""
    body: str = "CALLS"
    separator: str | None = None  # between a block's calls; None if each has its own block
    gap: str = ""  # between blocks
    pairs: Pairs | None = None  # unless the arguments are a JSON object
    # What models write as well
    other_starts: tuple[str, ...] = ()
    after_name: str | None = None  # a pattern for all up to the arguments
    # For a template that lists tools, but cannot write calls
    sign: str | None = None  # by which its prompt is known
    result_role: str = "tool"

    @property
    def parts(self) -> list[str]:
        """What stands before the name, before the arguments, and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    @property
    def brackets(self) -> list[str]:
        return self.body.split("CALLS")

    def written(self, calls: Sequence[Call]) -> str:
        (head, middle, tail), (left, right) = self.parts, self.brackets
        spelt = self.pairs.written if self.pairs else as_json
        texts = [f"{head}{name}{middle}{spelt(arguments)}{tail}" for name, arguments in calls]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        return self.gap.join(f"{self.start}{left}{x}{right}{self.end}" for x in blocks)

    def read(self, text: str, tools: Tools) -> tuple[list[Call], int] | None:
        """The calls of the block whose start this follows, and where it ends, if it is sound."""
        reader = self._objects if self.call.lstrip().startswith('{"') else self._calls
        try:
            calls = [*reader(cursor := Cursor(text), tools)]
            as_json(calls)
        except (ValueError, RecursionError):
            return None
        is_sound = all(name in tools and isinstance(own, dict) for name, own in calls)
        return (calls, cursor.at) if calls and is_sound else None

    def _calls(self, cursor: Cursor, tools: Tools) -> Iterator[Call]:
        (head, middle, tail), (left, right) = self.parts, self.brackets
        cursor.expect(left)
        while True:
            cursor.expect(head)
            name = cursor.word()
            cursor.match(re.compile(self.after_name)) if self.after_name else cursor.expect(middle)
            if self.pairs:
                yield Call(name, self.pairs.read(cursor, tools.get(name, {}), tail or self.end))
                if not tail:
                    return
            else:
                yield Call(name, cursor.value())
                cursor.expect(tail)
            if cursor.take(f"{right} {self.end}"):
                return
            cursor.expect(self.separator or "")

    def _objects(self, cursor: Cursor, _: Tools) -> Iterator[Call]:
        """Calls that are JSON objects with their names, alone or in a list."""
        while True:
            yield from map(_from_object, own if isinstance(own := cursor.value(), list) else [own])
            if not (self.separator and self.separator.strip() and cursor.take(self.separator)):
                return cursor.expect(self.end)


def _from_object(given: Any) -> Call:
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ValueError("a call has a name")
    others = [key for key in given if key not in ("name", "id", "type")]
    if others not in ([], ["arguments"], ["parameters"], ["args"]):
        raise ValueError("a call has nothing beside its arguments")
    arguments = given[others[0]] if others else {}
    return Call(given["name"], value_of(arguments) if isinstance(arguments, str) else arguments)


def derived(text: str, call: Call) -> CallFormat | None:
    """The format of this text of one call, if that has its name and then its arguments as JSON."""
    spelt = re.escape(as_json(call.arguments)).replace(r"\ ", r"\s*")
    pattern = rf'(.+?)(\s*(?:{{\s*"name":\s*")?){call.name}(.+?){spelt}(\s*}}?\s*)(.*)'
    if text.count(call.name) > 1 or not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        return None
    start, head, middle, tail, end = found.groups()
    return CallFormat(start, f"{head}NAME{middle}ARGUMENTS{tail}", end)


def _listed(start: str, end: str = "", body: str = "[CALLS]", **more: Any) -> CallFormat:
    return CallFormat(start, _ENVELOPE, end, body, ", ", **more)


_KEYWORDS = Pairs("KEY=VALUE", ", ")
_TOOL_CALL = CallFormat("<tool_call>", _ENVELOPE, "</tool_call>")
_DEEPSEEK = CallFormat(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    separator="",
)

# Where several fit a template, the first is taken.
FORMATS = {
    "Qwen3.5": replace(
        _TOOL_CALL,
        call="\n<function=NAME>\nARGUMENTS</function>\n",
        gap="\n",
        pairs=Pairs("<parameter=KEY>\nVALUE\n</parameter>\n", quote=""),
        sign="<function=",
    ),
    "Hermes": replace(_TOOL_CALL, call=f"\n{_ENVELOPE}\n", gap="\n", sign="</tool_call>"),
    "Hermes in one line": _TOOL_CALL,
    "GLM-4.5": replace(
        _TOOL_CALL,
        call="NAME\nARGUMENTS",
        gap="\n",
        pairs=Pairs("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n", quote=""),
    ),
    "GLM-4.7": replace(
        _TOOL_CALL,
        call="NAMEARGUMENTS",
        pairs=Pairs("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", quote=""),
    ),
    "Phi-4": _listed(
        "<|tool_call|>", "<|/tool_call|>", sign="<|/tool|>", result_role="tool_response"
    ),
    "Granite 3": _listed("<|tool_call|>", other_starts=("<tool_call>",), sign="<|tool_call|>"),
    "Mistral Nemo": _listed("[TOOL_CALLS]"),
    "Mistral 7B": _listed("[TOOL_CALLS]", body=" [CALLS]"),
    "Mistral": CallFormat(
        "[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", after_name=r"(\[CALL_ID\]\w*)?\[ARGS\]"
    ),
    "DeepSeek-V3.1": _DEEPSEEK,
    "DeepSeek-V3": replace(
        _DEEPSEEK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```"
        "<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "harmony": CallFormat(
        "<|channel|>commentary to=functions.",
        "NAME <|constrain|>json<|message|>ARGUMENTS",
        other_starts=("to=functions.", "<|channel|>analysis to=functions."),
        after_name=r"(<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>",
    ),
    "Gemma 4": CallFormat(
        "<|tool_call>",
        "call:NAME{ARGUMENTS}",
        "<tool_call|>",
        pairs=Pairs("KEY:VALUE", ",", GEMMA_QUOTE, is_sorted=True),
    ),
    "LFM2": CallFormat(
        "<|tool_call_start|>",
        "NAME(ARGUMENTS)",
        "<|tool_call_end|>",
        "[CALLS]",
        ", ",
        pairs=_KEYWORDS,
        sign="List of tools: ",
    ),
    "OLMo 3": CallFormat(
        "<function_calls>",
        "NAME(ARGUMENTS)",
        "</function_calls>",
        separator="\n",
        pairs=_KEYWORDS,
        sign="</functions>",
        result_role="environment",
    ),
    "Llama 3": CallFormat(
        "",
        _ENVELOPE.replace("arguments", "parameters"),
        separator="; ",
        other_starts=("<|python_tag|>",),
    ),
}
