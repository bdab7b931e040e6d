"""Reads values as models write them: as JSON, as Python's literals, or with Gemma's quotes."""

import ast
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

GEMMA_QUOTE = '<|"|>'
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_WORD = re.compile(r"\s*([\w.$@+-]+)")
_STRING = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')""", re.DOTALL)
# Python would warn of an escape that it does not know, and refuse a line break.
_ESCAPE = re.compile(r"""(\\[\\'"abfnrtvxuU0-7])|[\\\n\r]""")


class Cursor:
    """A place in a text. Each method moves past what it reads, or raises a ValueError."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, literal: str) -> bool:
        """Whether this came next, with any spacing."""
        if found := _spaced(literal).match(self.text, self.at):
            self.at = found.end()
        return bool(found)

    def expect(self, literal: str) -> None:
        self.match(_spaced(literal))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.at)):
            raise ValueError(f"{pattern.pattern} is missing")
        self.at = found.end()
        return found

    def until(self, end: str) -> str:
        start, stop = self.at, self.text.index(end, self.at)
        self.at = stop + len(end)
        return self.text[start:stop]

    def items(self, separator: str, end: str) -> Iterator[None]:
        """Pauses before each item of a list."""
        while not self.take(end):
            yield
            if not self.take(separator):
                return self.expect(end)

    def word(self) -> str:
        return self.match(_WORD)[1]

    def value(self) -> Any:
        if self.take("{"):
            return {self._key(): self.value() for _ in self.items(",", "}")}
        for start, end in ("[]", "()"):
            if self.take(start):
                return [self.value() for _ in self.items(",", end)]
        if (text := self._string()) is not None:
            return text
        return _CONSTANTS[word] if (word := self.word()) in _CONSTANTS else _number(word)

    def _key(self) -> str:
        key = self.word() if (text := self._string()) is None else text
        self.expect(":")
        return key

    def _string(self) -> str | None:
        if self.take(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if not (found := _STRING.match(self.text, self.at)):
            return None
        self.at = found.end()
        try:
            return json.loads(found[1], strict=False)
        except ValueError:
            escaped = _ESCAPE.sub(lambda x: x[1] or repr(x[0])[1:-1], found[1])
        try:
            return ast.literal_eval(escaped)
        except SyntaxError as error:
            raise ValueError(error.msg) from None


def value_of(text: str) -> Any:
    value = (cursor := Cursor(text)).value()
    if text[cursor.at :].strip():
        raise ValueError("something follows the value")
    return value


def as_json(value: Any) -> str:
    """Raises a ValueError for infinity and for half a character, which a reply cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _number(word: str) -> int | float:
    return int(word) if word.lstrip("+-").isdigit() else float(word)


@cache
def _spaced(literal: str) -> re.Pattern[str]:
    return re.compile("".join(rf"\s*{re.escape(part)}" for part in literal.split()))
