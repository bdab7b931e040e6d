"""Records from JSON Lines, from one JSON array, or from the columns that pandas writes."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from fleetx.common.errors import InputError
from fleetx.common.text import joined, lines_of
from fleetx.data.readers.fields import OnFault, Record

_ONE_EACH = 'each line holds one JSON object, such as {"text": "..."}'
_MAX_ARRAY = 1 << 30  # characters of a JSON array, which is read whole
_DECODER = json.JSONDecoder(strict=False)  # allows a tab within a string


def json_records(
    path: Path, rest: Iterator[str], on_fault: OnFault
) -> Iterator[tuple[str, Record | None]]:
    """Each with its `file:line`, or `file: row N`. A blank line gives None."""
    start = next(rest, "")
    blocks = chain([start], rest)
    if start.lstrip("\ufeff").lstrip().startswith("["):
        text = joined(path, blocks, _MAX_ARRAY, "a JSON array, unlike JSON Lines")
        yield from _numbered(path, _parsed(path, 1, text), on_fault)
        return
    for number, line in lines_of(path, blocks):
        where = f"{path}:{number}"
        if not line.lstrip("\ufeff").strip():
            yield where, None
            continue
        try:
            record = _parsed(path, number, line, f"; {_ONE_EACH}")
        except InputError as error:
            on_fault(str(error))
            continue
        if not isinstance(record, dict):
            on_fault(f"{where}: {_ONE_EACH}")
        elif number == 1 and (rows := _rows_of_columns(record)):
            yield from _numbered(path, rows, on_fault)
        else:
            yield where, record


def _parsed(path: Path, line: int, text: str, hint: str = "") -> Any:
    try:
        return _DECODER.decode(text.lstrip("\ufeff"))  # `cat` keeps byte order marks
    except (ValueError, RecursionError) as error:
        line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(f"{path}:{line}: invalid JSON ({cause}){hint}") from None


def _numbered(path: Path, items: list[Any], on_fault: OnFault) -> Iterator[tuple[str, Record]]:
    for number, item in enumerate(items, 1):
        if isinstance(item, dict):
            yield f"{path}: row {number}", item
        else:
            on_fault(f'{path}: row {number} is no JSON object, such as {{"text": "..."}}')


def _rows_of_columns(columns: Record) -> list[Record]:
    """By default, pandas writes {"text": {"0": "a", "1": "b"}}. Another object has no rows."""
    index = next(iter(columns.values()), None)
    if not isinstance(index, dict) or not all(map(str.isdecimal, index)):
        return []
    if not all(isinstance(x, dict) and x.keys() == index.keys() for x in columns.values()):
        return []
    return [{name: cells[row] for name, cells in columns.items()} for row in index]
