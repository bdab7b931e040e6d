"""Documents from text files, and records from JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fleetx.common.errors import InputError
from fleetx.common.text import (
    BLOCK_CHARACTERS,
    joined,
    lines_of,
    read_blocks,
    without_binary,
    without_empty_end,
)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *JSON_SUFFIXES)
_FIELD_HINT = "; name the right one with --text-field or dataset.text_field"
_ONE_EACH = 'each line holds one JSON object, such as {"text": "..."}'
_MAX_ARRAY = 1 << 30  # characters of a JSON array, which is read whole
_BETWEEN_ITEMS = re.compile(r"\s*(,?)\s*")
_DECODER = json.JSONDecoder(strict=False)

Record = dict[str, Any]
OnFault = Callable[[str], None]  # is told what is wrong with a row, which is then skipped


class Document(NamedTuple):
    where: str
    blocks: Iterable[str]  # so that a text of any size takes little memory


def refuse(fault: str) -> None:
    raise InputError(fault)


def content_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_in(folder: Path) -> list[Path]:
    """Every file under a folder but the hidden ones, in an order that no locale changes."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    visible = (p for p in paths if not any(x.startswith(".") for x in p.relative_to(folder).parts))
    return sorted(visible, key=lambda path: path.parts)


def text_files(path: Path, suffixes: Sequence[str] = TEXT_SUFFIXES) -> list[Path]:
    """A file itself, whatever its name, or a folder's files with these suffixes."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = [file for file in files_in(path) if content_suffix(file) in suffixes]
    if not found:
        raise InputError(f"{path} holds no text files ({', '.join(suffixes)}, or gzipped)")
    return found


def read_documents(
    path: Path, field: str, on_bytes: Callable[[int], None] | None = None
) -> Iterator[Document]:
    """A text file is one document, and so is each JSON record. A blank line is an empty one."""
    if content_suffix(path) not in JSON_SUFFIXES:
        blocks = without_binary(path, read_blocks(path, on_bytes))
        yield Document(str(path), without_empty_end(blocks))
        return
    for where, record in _records_and_blanks(path, on_bytes):
        text = "" if record is None else text_field(record, field, where, _FIELD_HINT)
        starts = range(0, len(text), BLOCK_CHARACTERS)
        yield Document(where, [text[start : start + BLOCK_CHARACTERS] for start in starts])


def json_records(path: Path, on_fault: OnFault = refuse) -> Iterator[tuple[str, Record]]:
    """The objects of JSON Lines or of a JSON array, each with its `file:line`."""
    records = _records_and_blanks(path, None, on_fault)
    return ((where, record) for where, record in records if record is not None)


def find_name(record: Record, field: str) -> str | None:
    """The record's name for a field, which may differ in case."""
    if field in record:
        return field
    alike = [name for name in record if name.strip().lower() == field.lower()]
    return alike[0] if len(alike) == 1 else None


def text_field(record: Record, field: str, where: str, hint: str = "") -> str:
    if (name := find_name(record, field)) is None:
        raise InputError(f'{where}: no field "{field}" among {", ".join(record) or "none"}{hint}')
    text = "" if record[name] is None else record[name]
    if not isinstance(text, str):
        raise InputError(f'{where}: the field "{name}" holds {type(text).__name__}, not text')
    return whole_characters(text, where)


def whole_characters(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: a \\u escape is half of a character") from None
    return text


def _records_and_blanks(
    path: Path, on_bytes: Callable[[int], None] | None, on_fault: OnFault = refuse
) -> Iterator[tuple[str, Record | None]]:
    rest = read_blocks(path, on_bytes)
    start = next(rest, "")
    blocks = chain([start], rest)
    if start.lstrip("\ufeff").lstrip().startswith("["):
        yield from _array_items(path, blocks)
        return
    for number, line in lines_of(path, blocks):
        where, line = f"{path}:{number}", line.lstrip("\ufeff")  # `cat` keeps byte order marks
        if not line.strip():
            yield where, None
            continue
        try:
            record = _object_of(line, where)
        except InputError as error:
            on_fault(str(error))
        else:
            yield where, record


def _object_of(line: str, where: str) -> Record:
    record, end = _object_at(line, len(line) - len(line.lstrip()), where)
    if line[end:].strip():
        raise InputError(f"{where}: invalid JSON (more follows the object); {_ONE_EACH}")
    return record


def _array_items(path: Path, blocks: Iterator[str]) -> Iterator[tuple[str, Record]]:
    text = joined(path, blocks, _MAX_ARRAY, "a JSON array, unlike JSON Lines")
    line, start, at, is_first = 1, 0, text.index("[") + 1, True
    while gap := _BETWEEN_ITEMS.match(text, at):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        if bool(gap[1]) == is_first:
            raise InputError(
                f"{path}:{line}: invalid JSON (the array has no end, or lacks a comma)"
            )
        record, at = _object_at(text, start, f"{path}:{line}")
        is_first = False
        yield f"{path}:{line}", record


def _object_at(text: str, start: int, where: str) -> tuple[Record, int]:
    try:
        record, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{where}: invalid JSON ({cause}); {_ONE_EACH}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: {_ONE_EACH}")
    return record, end
