"""Chats as OpenAI, ShareGPT and Alpaca write them, in the form that chat templates take."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fleetx.common.errors import InputError
from fleetx.data.readers.fields import Record, find_name, text_field, whole_characters

Message = dict[str, Any]

LISTS = ("messages", "conversations", "conversation")  # the names of a chat's field
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")  # names of an answer's field
THINK, END_THINK = "<think>", "</think>"  # around reasoning that is part of the content
ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "human": "user"}
_OTHER_NAMES |= dict.fromkeys(["observation", "function", "ipython"], "tool")
_OTHER_NAMES |= dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant")


@dataclass(frozen=True)
class Chat:
    where: str  # for messages
    # `content` is text, though a tool's may be an object. A tool call's `arguments` are an object.
    messages: list[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as `tools`

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)

    def with_variables(self, variables: Mapping[str, Any]) -> "Chat":
        return replace(self, variables={**self.variables, **variables})

    def as_record(self) -> Record:
        return {"messages": self.messages, "chat_template_kwargs": dict(self.variables)}


class ParsedArguments(dict[str, Any]):
    """A tool call's arguments that came as JSON text, which some templates want."""

    as_written: str


class Row:
    """A record that remembers which of its fields were asked for."""

    def __init__(self, where: str, record: Record) -> None:
        self.where, self.record, self._used = where, record, set[str]()

    def find(self, *names: str) -> str | None:
        """The first of these fields that it has, in its own letter case."""
        return next(filter(None, (find_name(self.record, name) for name in names)), None)

    def value(self, *names: str) -> Any:
        self._used.add(name := self.find(*names) or "")
        return self.record.get(name)

    def text(self, name: str, hint: str = "") -> str:
        self.value(name)
        return text_field(self.record, name, self.where, hint)

    def optional_text(self, name: str) -> str:
        return self.text(name) if self.find(name) else ""

    def unused(self) -> list[str]:
        return [name for name, x in self.record.items() if name not in self._used and x is not None]


def listed_chat(row: Row) -> Chat | None:
    """From a row with a list of messages."""
    return chat_of(row, messages_of(row, name)) if (name := row.find(*LISTS)) else None


def chat_of(row: Row, messages: list[Message]) -> Chat:
    """With the row's system prompt, and its variables for the template."""
    system = row.optional_text("system")
    if system and messages[:1] != [first := {"role": "system", "content": system}]:
        messages = [first, *messages]
    variables = _parsed(row.value("chat_template_kwargs"), dict, row.where, "chat_template_kwargs")
    for name in ("tools", "documents"):
        if listed := _parsed(row.value(name), list, row.where, name):
            variables = variables | {name: listed}
    return Chat(row.where, messages, variables)


def alpaca_prompt(instruction: str, row: Row) -> str:
    return "\n\n".join(filter(None, [instruction, row.optional_text("input")]))


def alpaca_history(row: Row) -> list[Message]:
    pairs = _parsed(row.value("history"), list, row.where, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f'{row.where}: "history" is a list of [question, answer] pairs')
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_message({"role": role, "content": text}, row.where) for role, text in turns]


def messages_of(row: Row, name: str) -> list[Message]:
    given = row.value(name)
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = _parsed(given, list, row.where, name)
    given = [given] if isinstance(given, dict) else given
    if not isinstance(given, list | tuple) or not all(isinstance(x, dict) for x in given):
        raise InputError(f'{row.where}: "{name}" is a list of objects with "role" and "content"')
    return [_message(record, row.where) for record in given]


def messages_or_text(row: Row, name: str, role: str, hint: str) -> list[Message]:
    """A text is one message of that role."""
    if isinstance(row.value(name), list | dict):
        return messages_of(row, name)
    return [{"role": role, "content": row.text(name, hint)}]


def reasoning_field(message: Message) -> str | None:
    """The name of the field that holds its reasoning."""
    texts = (name for name in REASONING if isinstance(message.get(name), str))
    return next((name for name in texts if message[name].strip()), None)


def split_at_reasoning(content: str) -> tuple[str, str]:
    """The reasoning with its tags, and the rest."""
    thought, tag, rest = content.rpartition(END_THINK)
    return thought + tag, rest


def _message(record: Record, where: str) -> Message:
    """Further fields, such as `name`, go to the template as they are."""
    row = Row(where, record)
    is_sharegpt = row.find("from") and not row.find("role")
    name = row.text("from" if is_sharegpt else "role").strip().lower()
    if (role := _OTHER_NAMES.get(name, name)) not in ROLES:
        raise InputError(f"{where}: the role {name!r} is none of {', '.join(ROLES)}")
    calls = _parsed(row.value("tool_calls"), list, where, "tool_calls")
    if old_call := row.value("function_call"):
        calls = [*calls, old_call]
    content_name = row.find("content", "value") or "content"
    content = row.value(content_name)
    if isinstance(content, list):
        content = "".join(_text_of_part(part, where) for part in content)
    elif role != "tool" or not isinstance(content, dict):
        content = row.optional_text(content_name) if calls else row.text(content_name)
    if name == "function_call":
        calls, content = _parsed(f"[{content.strip().strip('[]')}]", list, where, name), ""
    message = {name: record[name] for name in row.unused()} | {"role": role, "content": content}
    return message | ({"tool_calls": [_tool_call(x, where) for x in calls]} if calls else {})


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return whole_characters(part, where)
    if not isinstance(part, dict) or part.get("type", "text") not in (
        "text",
        "input_text",
        "output_text",
    ):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise InputError(f"{where}: a message has a part of the type {kind!r}, which is not text")
    return text_field(part, "text", where)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI gives the arguments as JSON text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call lacks its function's name")
    arguments = _parsed(function.get("arguments"), dict, where, "arguments")
    if isinstance(text := function.get("arguments"), str) and text:
        arguments = ParsedArguments(arguments)
        arguments.as_written = text
    outer = {} if function is call else call
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _parsed(value: Any, kind: type, where: str, name: str) -> Any:
    """Data sets often keep a nested value as JSON text."""
    try:
        value = json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f'{where}: "{name}" is not valid JSON') from None
    if value and not isinstance(value, kind):
        raise InputError(f'{where}: "{name}" should be {"a list" if kind is list else "an object"}')
    return value or kind()
