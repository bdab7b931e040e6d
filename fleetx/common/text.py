"""Reads users' text files, however they are compressed and encoded."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import Any

from xopen import xopen

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.common.heartbeat import heartbeat

MAX_LINE = 1 << 26  # characters; a long book has a twentieth of that
MAX_JSON = 1 << 28
BLOCK_CHARACTERS = 1 << 16
_START_BYTES = 1 << 20  # from which the encoding is guessed
# Right guesses on a single line reach 0.03, and Russian or Chinese UTF-8 with a stray byte 0.01.
_LEAST_CONFIDENCE = 0.02
_BY_CHANCE = 8  # characters of UTF-8 that a block in another encoding may seem to have
_BEYOND_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")  # with UTF-16's zeros and ISO-2022's escapes
# xopen chooses among decompressors whose errors have no common base.
_DAMAGE = ("error", "IsalError", "LZMAError", "ZstdError")
_NAME_IT = "save it as UTF-8, or name a data file's encoding with dataset.encoding or --encoding"


@contextmanager
def opened(
    path: Path, stream: io.BufferedReader | None = None
) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
    """The file's content, decompressed, and the file itself, which for a remote one is `stream`."""
    # Nameless, so that the content decides: a browser may unpack a download and leave its .gz.
    with (
        _reading(path),
        nullcontext(stream) if stream else os.fdopen(os.open(path, os.O_RDONLY), "rb") as file,
    ):
        if file.peek().startswith(b"version https://git-lfs."):
            raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`")
        content: Any = xopen(file, "rb", threads=0, format={".zst": "zst"}.get(path.suffix))
        with io.BufferedReader(content, _START_BYTES + 1) as buffered:
            yield buffered, file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path}: {error.strerror}") from None
        if not isinstance(error, OSError | EOFError) and type(error).__name__ not in _DAMAGE:
            raise
        raise InputError(f"{path} is damaged or cut short ({first_line(error)})") from None


def decoded(path: Path, content: io.BufferedReader, encoding: str | None = None) -> Iterator[str]:
    """Yields text in blocks, without a byte order mark and with \\n line ends."""
    is_doubtful = False
    if encoding is None:
        encoding = _guess_encoding(path, start := content.peek())
        if is_doubtful := encoding is not None and not encoding.startswith("utf"):
            _refuse_utf_8(path, 1, start, 0)
            _name_guess(path, encoding, hash(start))
    characters = codecs.getincrementaldecoder(encoding or "utf-8")()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    line, mark, has_ended = 1, "\ufeff", False
    while not has_ended:
        with _reading(path):
            has_ended = not (data := content.read(BLOCK_CHARACTERS))
        if is_doubtful:
            _refuse_utf_8(path, line, data, _BY_CHANCE)
        try:
            block = decoder.decode(data, has_ended).removeprefix(mark)
        except UnicodeError as error:
            if encoding is None:
                raise InputError(f"{path} is not text") from None
            raise _invalid(path, line, data, error, encoding) from None
        line, mark = line + block.count("\n"), ""
        heartbeat.beat()
        if block:
            yield block


def _guess_encoding(path: Path, start: bytes) -> str | None:
    """None if it looks binary, as does UTF-8 with many control characters."""
    import chardet

    guess = chardet.detect(
        _evidence(start),
        max_bytes=2 * _START_BYTES,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["iso8859-15"],  # it is rare, and would turn the ½ of cp1252 into œ
    )
    if guess["encoding"] is None and guess["mime_type"] != "application/octet-stream":
        raise InputError(f"{path} is not text, but {guess['mime_type']}")
    # UTF-8 is strict, so a weak guess ends in an error that names the line.
    return guess["encoding"] if guess["confidence"] >= _LEAST_CONFIDENCE else "utf-8"


def _evidence(start: bytes) -> bytes:
    """chardet weighs only 16 KB, which plain ASCII would use up. A little tells the language."""
    if len(start) > _START_BYTES:  # it may end within a character
        start = start.rstrip(bytes(range(0x80, 0x100)))
    lines = start.splitlines(keepends=True)
    telling = b"".join(filter(_BEYOND_ASCII.search, lines))
    return telling and telling + b"".join(filterfalse(_BEYOND_ASCII.search, lines))[:300]


def _refuse_utf_8(path: Path, line: int, data: bytes, allowed: int) -> None:
    """chardet is sure of cp1252 for English or French in UTF-8 that has one stray byte."""
    text = data.decode(errors="ignore")
    characters = len(text) - len(text.encode("ascii", "ignore"))
    if characters >= max(len(data) - len(text.encode()), 1) + allowed:  # against the stray bytes
        try:
            data.decode()
        except UnicodeError as error:
            raise _invalid(path, line, data, error, "utf-8") from None
        raise InputError(f"{path}:{line}: UTF-8 follows another encoding; {_NAME_IT}")


def _invalid(path: Path, line: int, data: bytes, error: UnicodeError, encoding: str) -> InputError:
    line += data.count(b"\n", 0, getattr(error, "start", 0))
    name = encoding.removesuffix("-sig").upper()
    return InputError(f"{path}:{line}: a byte is not valid {name}; {_NAME_IT}")


@lru_cache(maxsize=1024)  # a run reads a file once for each split
def _name_guess(path: Path, encoding: str, content: int) -> None:
    log.warning(f"{path} is not Unicode, and is read as {encoding}; if that is wrong, {_NAME_IT}")


def lines_of(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yields each line's number, from 1, and its text without the line end."""
    number, length = 1, 0
    pending: list[str] = []
    for block in blocks:
        *ended, rest = parts = block.split("\n")
        if length + len(parts[0]) > MAX_LINE:
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE:,} characters")
        for part in ended:
            yield number, "".join([*pending, part])
            number, length, pending = number + 1, 0, []
        pending.append(rest)
        length += len(rest)
    if last := "".join(pending):
        yield number, last


def read_text(path: Path, limit: int, kind: str, encoding: str | None = None) -> str:
    """A whole file of at most `limit` characters. `kind` is what it should be, for messages."""
    with opened(path) as (content, _):
        blocks = without_binary(path, decoded(path, content, encoding))
        return "".join(limited(path, blocks, limit, kind))


def limited(path: Path, blocks: Iterator[str], limit: int, kind: str) -> Iterator[str]:
    size = 0
    for block in blocks:
        if (size := size + len(block)) > limit:
            raise InputError(f"{path} is too long for {kind}: over {limit:,} characters")
        yield block


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, MAX_JSON, "a JSON file"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def without_binary(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    line = 1
    for block in blocks:
        before, zero, _ = block.partition("\0")
        line += before.count("\n")
        if zero:
            raise InputError(f"{path}:{line}: holds a zero byte, so this is not text")
        yield block


def without_empty_end(blocks: Iterable[str]) -> Iterator[str]:
    """Drops the empty lines after the last line."""
    held = 0  # line feeds
    for block in blocks:
        if text := block.rstrip("\n"):
            for _ in range(held // BLOCK_CHARACTERS):
                yield "\n" * BLOCK_CHARACTERS
            yield "\n" * (held % BLOCK_CHARACTERS) + text
            held = 0
        held += len(block) - len(text)
    if held:
        yield "\n"
