"""Reads users' text files in any of the ways that editors and Windows save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat

MAX_LINE = 1 << 26  # characters; a long book has a twentieth of that
MAX_JSON = 1 << 28
BLOCK_CHARACTERS = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# Decoders work ahead of the text they return, so an exception would not tell the line. A lone
# surrogate, which no valid file decodes to, marks the place instead.
_INVALID = "\udcff"
codecs.register_error("fleetx.mark", lambda error: (_INVALID, error.end))


def read_blocks(path: Path, on_bytes: Callable[[int], None] | None = None) -> Iterator[str]:
    """Yields a file's text in blocks, unzipped, without a byte order mark and with \\n line ends.

    `on_bytes` is told how many more bytes of the file have been read.
    """
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2).startswith(_GZIP_MAGIC)
            binary = gzip.GzipFile(fileobj=raw) if zipped else raw
            encoding = _detect_encoding(binary.peek(64)[:64])
            line, position = 1, 0
            with io.TextIOWrapper(binary, encoding, errors="fleetx.mark") as text:
                while block := text.read(BLOCK_CHARACTERS):
                    if (invalid := block.find(_INVALID)) >= 0:
                        line += block.count("\n", 0, invalid)
                        name = encoding.removesuffix("-sig").upper()
                        raise InputError(
                            f"{path}:{line}: a byte is not valid {name}; save the file as UTF-8"
                        )
                    line += block.count("\n")
                    heartbeat.beat()
                    if on_bytes and raw.seekable():
                        on_bytes(raw.tell() - position)
                        position = raw.tell()
                    yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line's number, from 1, and its text without the line end."""
    return lines_of(path, read_blocks(path))


def lines_of(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    number = 0
    pending: list[str] = []
    for block in _with_short_lines(path, blocks):
        *ended, rest = block.split("\n")
        for part in ended:
            number += 1
            yield number, "".join([*pending, part])
            pending = []
        pending.append(rest)
    if last := "".join(pending):
        yield number + 1, last


def read_text(path: Path, limit: int, kind: str, has_lines: bool = False) -> str:
    """A whole file of at most `limit` characters. `kind` is what it should be, for messages."""
    blocks = without_binary(path, read_blocks(path))
    return joined(path, _with_short_lines(path, blocks) if has_lines else blocks, limit, kind)


def joined(path: Path, blocks: Iterator[str], limit: int, kind: str) -> str:
    kept, size = [], 0
    for block in blocks:
        kept.append(block)
        size += len(block)
        if size > limit:
            raise InputError(f"{path} is too long for {kind}: over {limit:,} characters")
    return "".join(kept)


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
            raise InputError(f"{path}:{line}: holds a zero byte, so this is not a text file")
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


def _with_short_lines(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    line, length = 1, 0
    for block in blocks:
        first, ended, _ = block.partition("\n")
        if length + len(first) > MAX_LINE:
            raise InputError(f"{path}:{line}: the line is longer than {MAX_LINE:,} characters")
        length = len(block.rpartition("\n")[2]) + (0 if ended else length)
        line += block.count("\n")
        yield block


def _detect_encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark shows as a zero in every other byte of its Latin letters.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return "utf-8"
