"""Records from JSON Lines, or from one JSON array."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.common.text import joined, lines_of
from fleetx.data.readers.fields import OnFault, Record

_ONE_EACH = 'each line holds one JSON object, such as {"text": "..."}'
_MAX_ARRAY = 1 << 30  # characters of a JSON array, which is read whole
_BETWEEN_ITEMS = re.compile(r"\s*(,?)\s*")
_DECODER = json.JSONDecoder(strict=False)


def json_records(
    path: Path, rest: Iterator[str], on_fault: OnFault
) -> Iterator[tuple[str, Record | None]]:
    """Each with its `file:line`. A blank line gives None."""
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
