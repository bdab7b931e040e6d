"""Named columns as text, from any format that has records."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fleetx.common.errors import InputError
from fleetx.common.urls import is_url
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.fields import OnFault, Record, find_name, refuse, whole_characters
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import GUESSED, RECORD_SUFFIXES, Reading
from fleetx.data.readers.records import open_data


class TableRow(NamedTuple):
    where: str  # "file:line"
    cells: list[str | None]  # as asked for; None where the file lacks that column
    record: Record


def table_files(path: str | os.PathLike[str]) -> list[Path]:
    """A file itself, or the tables under a folder or of a pattern, in the order of their names."""
    found = find_files(path, RECORD_SUFFIXES)
    found.warn()
    return found.files


def read_rows(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    on_bad_row: OnFault = refuse,
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, such as `file:line`, and its cells in these columns, as text.

    `on_bad_row` is given the message for a row that cannot be read, which is then skipped. By
    default that raises InputError.
    """
    reading = Reading(encoding=encoding, delimiter=delimiter)
    for file in table_files(path) if is_url(os.fspath(path)) else [Path(path)]:
        for row in read_table(file, Columns(columns, keeps_all=False), reading, on_bad_row):
            yield row.where, [cell or "" for cell in row.cells]


def read_table(
    path: Path, columns: Columns, reading: Reading = GUESSED, on_fault: OnFault = refuse
) -> Iterator[TableRow]:
    names, required = columns.names, columns.required
    with open_data(path, reading, columns._replace(is_table=True)) as file:
        for where, record in file.records(on_fault):
            if record is None:
                continue
            try:
                cells = [_cell(record, x, x in required, where) for x in names]
            except InputError as error:
                on_fault(str(error))
            else:
                yield TableRow(where, cells, record)


def as_cell(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _cell(record: Record, column: str, is_required: bool, where: str) -> str | None:
    if (name := find_name(record, column)) is None:
        if is_required:
            raise InputError(f'{where}: no field "{column}" among {", ".join(record)}')
        return None
    if isinstance(record[name], list | dict):
        raise InputError(f'{where}: the field "{name}" holds more than one value')
    if isinstance(record[name], bytes):
        raise InputError(f'{where}: the field "{name}" holds bytes, not text')
    return whole_characters(as_cell(record[name]), where)
