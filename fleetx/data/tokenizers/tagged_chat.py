"""Finds what a template does with each part of a chat, from one rendering of a tagged copy."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from fleetx.data.readers.chats import Chat, Message, reasoning_field, split_at_reasoning

_LETTER = re.compile(r"\w")


class Part(NamedTuple):
    name: str  # for messages
    number: int  # of its message, or -1
    tag: str  # at its end
    opening: str = ""  # a text also has a tag at its start
    text: str = ""


class TaggedChat:
    """Tags are only added to texts, so a rendering without them is that of the chat itself."""

    def __init__(self, chat: Chat, stem: str = "fLxq") -> None:
        """A tag is a number between two of `stem`: letters, which no template escapes."""
        self.parts: list[Part] = []
        self._stem, self._numbers = stem, count()
        self._pattern = re.compile(rf"{stem}\d+{stem}")
        variables = {
            name: [tagged(item, number) for number, item in enumerate(chat.variables[name], 1)]
            for name, tagged in (("tools", self._tool), ("documents", self._document))
            if isinstance(chat.variables.get(name), list)
        }
        messages = [self._message(x, number) for number, x in enumerate(chat.messages)]
        self.chat = chat.with_messages(messages).with_variables(variables)

    def tags_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def without_tags(self, text: str) -> str:
        return self._pattern.sub("", text)

    def missing_from_prompt(self, text: str) -> Iterator[Part]:
        """An earlier answer may lose its reasoning, which can be all the text beside its calls."""
        found = set(self.tags_in(text))
        for part in self.parts:
            message = self.chat.messages[part.number] if part.opening else {}
            if message.get("role") == "assistant":
                is_kept = part.tag in found or "tool_calls" in message
            else:
                is_kept = {part.tag, part.opening or part.tag} <= found
            if not is_kept:
                yield part

    def missing_from_answer(self, text: str, first: int) -> Iterator[Part]:
        """The messages from number `first` on must be whole."""
        found = {match[0]: match for match in self._pattern.finditer(text)}
        for part in (x for x in self.parts if x.number >= first):
            start, end = found.get(part.opening or part.tag), found.get(part.tag)
            if not (start and end):
                yield part
            elif _letters(text[start.end() : end.start()]) < _letters(part.text):
                yield part._replace(name=f"a part of {part.name}")

    def _tag(self) -> str:
        return f"{self._stem}{next(self._numbers)}{self._stem}"

    def _part(self, name: str, number: int = -1) -> str:
        self.parts.append(Part(name, number, tag := self._tag()))
        return tag

    def _message(self, message: Message, number: int) -> Message:
        tagged, content = dict(message), message["content"]
        name = f"message {number + 1} ({message['role']})"
        if field := reasoning_field(message):
            tagged[field] = _inserted(message[field], self._tag(), "")
        if isinstance(content, str):
            is_answer = message["role"] == "assistant"
            thought, rest = split_at_reasoning(content) if is_answer else ("", content)
            if rest.strip():
                self.parts.append(part := Part(name, number, self._tag(), self._tag(), rest))
                tagged["content"] = thought + _inserted(rest, part.opening, part.tag)
        elif content:
            tagged["content"] = _with_tagged_keys(content, self._part(name, number))
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = dict(call["function"])
        what = f"the tool calls of message {number + 1} ({function['name']!r})"
        tag = self._part(what, number)
        if function["arguments"]:
            function["arguments"] = _with_tagged_keys(function["arguments"], tag)
            return call | {"function": function}
        function["name"] += tag  # some templates write the id in its place
        return _with_tagged_values(call, ["id"], tag) | {"function": function}

    def _tool(self, tool: Any, number: int) -> Any:
        tag = self._part(f"the tools (number {number})")
        if not isinstance(tool, dict):
            return f"{tool}{tag}"
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        names = [x for x in ("name", "description") if x in function] or [*function]
        tagged = _with_tagged_values(function, names, tag)
        return tagged if function is tool else tool | {"function": tagged}

    def _document(self, document: Any, number: int) -> Any:
        tag = self._part(f"the documents (number {number})")
        if not isinstance(document, dict):
            return f"{document}{tag}"
        texts = [name for name, value in document.items() if isinstance(value, str)]
        if not texts:
            return _with_tagged_keys(document, tag)
        return _with_tagged_values(document, [max(texts, key=lambda x: len(document[x]))], tag)


def _inserted(text: str, opening: str, closing: str) -> str:
    """Within the spaces around it, which a template may strip."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    return text[:start] + opening + text[start:end] + closing + text[end:]


def _with_tagged_keys(values: dict[str, Any], tag: str) -> dict[str, Any]:
    """With texts tagged too, for a template that writes no keys."""
    return {f"{key}{tag}": x + tag if isinstance(x, str) else x for key, x in values.items()}


def _with_tagged_values(values: dict[str, Any], names: list[str], tag: str) -> dict[str, Any]:
    return values | {x: values[x] + tag for x in names if isinstance(values.get(x), str)}


def _letters(text: str) -> int:
    return len(_LETTER.findall(text))
