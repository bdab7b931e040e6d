"""The header of a GGUF file: its keys, and where its tensors lie.

The `gguf` library makes a NumPy array of each token and merge, which takes it many seconds.
"""

import mmap
import reprlib
import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fleetx.common.errors import InputError, first_line

MAGIC = b"GGUF"
# By the number of a value's type.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_AXES, _MOST_ITEMS, _LONGEST_STRING = 4, 1 << 24, 1 << 26
_NEEDED: Any = object()


class TensorEntry(NamedTuple):
    path: Path
    start: int
    shape: tuple[int, ...]  # as NumPy has it, so a matrix is [outputs, inputs]
    type_number: int


class Header(NamedTuple):
    path: Path
    values: Mapping[str, Any]
    tensors: Mapping[str, TensorEntry]

    def keys(self, prefix: str = "") -> "Keys":
        return Keys(self.path, self.values, prefix)


class Keys:
    """Those with one prefix. It checks their types, and remembers which were asked for."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str) -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._asked: set[str] = set()

    def get(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        """A list of equal values counts as one, since many keys may have one for each block."""
        if (value := self.raw(key)) is None:
            if default is _NEEDED:
                raise InputError(f"{self.path} lacks the key {self._prefix}{key}")
            return default
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if type(value) is not kind:
            raise self.refusal(key, f"it must be one {kind.__name__}")
        return value

    def listed(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        if (value := self.raw(key)) is None:
            return self.get(key, kind, default)
        if not isinstance(value, list) or any(type(item) is not kind for item in value[:1]):
            raise self.refusal(key, f"it must be a list of {kind.__name__}")
        return value

    def each(self, key: str, default: int) -> list[int]:
        """A count for each block, or one for all."""
        is_listed = isinstance(value := self.raw(key), list) and value
        return list(self.listed(key, int) if is_listed else [self.get(key, int, default)])

    def raw(self, key: str) -> Any:
        self._asked.add(key)
        return self._values.get(self._prefix + key)

    def unasked(self) -> Iterator[str]:
        own = (x.removeprefix(self._prefix) for x in self._values if x.startswith(self._prefix))
        return (key for key in own if key not in self._asked)

    def refusal(self, key: str, advice: str = "") -> InputError:
        shown = f"{self._prefix}{key} {reprlib.repr(self.raw(key))}"
        return InputError(f"{self.path}: {shown} is not supported{advice and f'; {advice}'}")


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        return _header(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"could not read {path}: {error.strerror or first_line(error)}") from None


@lru_cache(4)  # the model and its tokenizer are read one after the other
def _header(path: Path, *version: int) -> Header:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise InputError(f"{path} is no GGUF file, or its start is damaged")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            try:
                return _Parser(path, content).header()
            except struct.error:
                raise InputError(f"{path} is cut short, or its GGUF header is damaged") from None


class _Parser:
    """Whatever does not fit into the file raises a `struct.error`."""

    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._at = path, content, len(MAGIC)

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = f"has version {version} of GGUF" if version % 65536 else "is big-endian"
            raise InputError(f"{self._path} {kind}; fleetx reads little-endian versions 2 and 3")
        tensor_count, key_count = self._count(), self._count()
        values, listed = {}, {}
        for _ in range(key_count):
            key = self._name()
            values[key] = self._value(self._number("I"))
        for _ in range(tensor_count):
            name, axes = self._name(), self._number("I")
            if name in listed or not 0 < axes <= _MOST_AXES:
                raise struct.error
            listed[name] = self._numbers("Q", axes)[::-1], self._number("I"), self._number("Q")
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise struct.error
        start = self._at + -self._at % alignment
        tensors = {
            name: TensorEntry(self._path, start + offset, shape, kind)
            for name, (shape, kind, offset) in listed.items()
        }
        return Header(self._path, values, tensors)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(self._number("I"), self._count())
        (value,) = self._values(kind, 1)
        return float(str(np.float32(value))) if kind == _FLOAT32 else value  # so 1e-05 stays that

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise struct.error
        return list(self._numbers(_NUMBERS[kind], count))

    def _name(self) -> str:
        (name,) = self._strings(1)
        if not name or not name.isprintable():
            raise struct.error
        return name

    def _strings(self, count: int) -> list[str]:
        content, at, strings = self._content, self._at, []
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(content, at)
            if length > _LONGEST_STRING:
                raise struct.error
            at += _LENGTH.size + length
            strings.append(content[at - length : at].decode(errors="replace"))
        if at > len(content):
            raise struct.error
        self._at = at
        return strings

    def _count(self) -> int:
        if (count := self._number("Q")) > _MOST_ITEMS:
            raise struct.error
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        numbers = struct.unpack_from(layout, self._content, self._at)
        self._at += struct.calcsize(layout)
        return numbers
