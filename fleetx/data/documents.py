"""Documents from text and JSON Lines files."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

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


def text_files(path: Path) -> list[Path]:
    """A file itself, whatever its name, or a folder's text and JSON Lines files."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = [file for file in files_in(path) if content_suffix(file) in TEXT_SUFFIXES]
    if not found:
        raise InputError(f"{path} holds no text files ({', '.join(TEXT_SUFFIXES)}, or gzipped)")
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


def json_text(line: str, field: str, where: str, hint: str = "") -> str:
    try:
        # Files joined with `cat` keep their byte order marks.
        record = json.loads(line.lstrip("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{where}: invalid JSON ({cause}); each line holds one object") from None
    if not isinstance(record, dict):
        raise InputError(f'{where}: each line holds one JSON object, such as {{"{field}": "..."}}')
    if field not in record:
        alike = [name for name in record if name.strip().lower() == field.lower()]
        if len(alike) != 1:
            raise InputError(
                f'{where}: no field "{field}" among {", ".join(record) or "none"}{hint}'
            )
        field = alike[0]
    text = record[field]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f'{where}: the field "{field}" holds {type(text).__name__}, not text')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: a \\u escape is half of a character") from None
    return text
