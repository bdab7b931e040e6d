"""Documents from text and JSON Lines files."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fleetx.common.errors import InputError
from fleetx.common.text import read_blocks, read_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", *JSON_SUFFIXES)
_FIELD_HINT = "; name the right one with --text-field or dataset.text_field"

# A document comes in blocks, so that a text file of any size takes little memory.
Document = Iterable[str]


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
    """A text file is one document, and so is each JSON line. A blank line is an empty one."""
    if content_suffix(path) not in JSON_SUFFIXES:
        yield without_binary(path, read_blocks(path, on_bytes))
        return
    for number, line in read_lines(path, on_bytes):
        yield [json_text(line, field, f"{path}:{number}", _FIELD_HINT)] if line.strip() else []


def without_binary(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    line = 1
    for block in blocks:
        before, zero, _ = block.partition("\0")
        line += before.count("\n")
        if zero:
            raise InputError(f"{path}:{line}: holds a zero byte, so this is not a text file")
        yield block


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line that is not blank, as `file:line` and its object."""
    for number, line in read_lines(path):
        if line.strip():
            yield f"{path}:{number}", _json_object(line, f"{path}:{number}")


def json_text(line: str, field: str, where: str, hint: str = "") -> str:
    return text_field(_json_object(line, where), field, where, hint)


def find_name(record: dict[str, Any], field: str) -> str | None:
    """The record's name for a field, which may differ in case."""
    if field in record:
        return field
    alike = [name for name in record if name.strip().lower() == field.lower()]
    return alike[0] if len(alike) == 1 else None


def text_field(record: dict[str, Any], field: str, where: str, hint: str = "") -> str:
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


def _json_object(line: str, where: str) -> dict[str, Any]:
    try:
        # Files joined with `cat` keep their byte order marks.
        record = json.loads(line.lstrip("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{where}: invalid JSON ({cause}); each line holds one object") from None
    if not isinstance(record, dict):
        raise InputError(f'{where}: each line holds one JSON object, such as {{"text": "..."}}')
    return record
