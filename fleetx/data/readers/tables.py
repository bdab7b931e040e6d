"""Named columns from CSV, TSV, JSON Lines and Parquet, as people and spreadsheets save them."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fleetx.common.errors import InputError
from fleetx.common.text import MAX_LINE, read_text
from fleetx.data.readers import parquet
from fleetx.data.readers.documents import (
    JSON_SUFFIXES,
    OnFault,
    Record,
    content_suffix,
    find_name,
    json_records,
    refuse,
    text_files,
    whole_characters,
)

TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, parquet.SUFFIX)
_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_MAX_TABLE = 1 << 30  # characters; MNLI, the largest of GLUE, has under half of that


class Row(NamedTuple):
    where: str  # "file:line"
    cells: list[str | None]  # as asked for; None where the file lacks that column


def table_files(path: str | os.PathLike[str]) -> list[Path]:
    """A file itself, or the tables under a folder, in the order of their names."""
    return text_files(Path(path).expanduser(), TABLE_SUFFIXES)


def read_rows(
    path: str | os.PathLike[str], columns: Sequence[str], on_bad_row: OnFault = refuse
) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, such as `file:line`, and its cells in these columns, as text.

    `on_bad_row` is given the message for a row that cannot be read, which is then skipped. By
    default that raises InputError.
    """
    for where, cells in read_table(Path(path), columns, len(columns), on_fault=on_bad_row):
        yield where, [cell or "" for cell in cells]


def read_table(
    path: Path,
    columns: Sequence[str],
    required: int,
    header: Sequence[str] | None = None,
    on_fault: OnFault = refuse,
) -> Iterator[Row]:
    """The first `required` columns must exist. `header` stands in where the file has none."""
    if (suffix := content_suffix(path)) in (*JSON_SUFFIXES, parquet.SUFFIX):
        is_json = suffix in JSON_SUFFIXES
        for where, record in (
            json_records(path, on_fault) if is_json else parquet.parquet_records(path)
        ):
            try:
                row = Row(where, _record_cells(record, columns, required, where))
            except InputError as error:
                on_fault(str(error))
                continue
            yield row
        return
    text = read_text(path, _MAX_TABLE, "a table", has_lines=True)
    names, delimiter, above = _find_header(path, text, columns[:required], header)
    places = [_place(f"{path}:{above}", names, column) for column in columns]
    lines = text.split("\n")
    is_quoted = above > 0 and lines[above - 1].startswith('"')  # as the header, so the rows
    if delimiter == "\t" and not is_quoted and _has_plain_quotes(lines[above:]):
        rows: Iterator[tuple[int, list[str]]] = enumerate(
            (x.split("\t") for x in lines[above:]), above + 1
        )
    else:
        rows = _quoted_rows(path, lines, above, delimiter, on_fault)
    for line, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) >= len(names) and not any(cell.strip() for cell in cells[len(names) :]):
            yield Row(f"{path}:{line}", [None if at is None else cells[at] for at in places])
        else:
            breaks = sum(cell.count("\n") for cell in cells)
            found = f"has {len(cells)} cell{'s' * (len(cells) > 1)}"
            found = f"runs on to line {line + breaks} and {found}" if breaks else found
            on_fault(
                f"{path}:{line}: {found}, but the table has {len(names)} columns; "
                f'put a cell that holds {delimiter!r} or a line break in "quotes"'
            )


def _record_cells(
    record: Record, columns: Sequence[str], required: int, where: str
) -> list[str | None]:
    cells: list[str | None] = []
    for number, column in enumerate(columns):
        name = find_name(record, column)
        if name is None and number < required:
            raise InputError(f'{where}: no field "{column}" among {", ".join(record)}')
        value = None if name is None else record[name]
        if isinstance(value, list | dict):
            raise InputError(f'{where}: the field "{name}" holds more than one value')
        text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
        cells.append(None if name is None else whole_characters(text, where))
    return cells


def _find_header(
    path: Path, text: str, wanted: Sequence[str], stand_in: Sequence[str] | None
) -> tuple[list[str], str, int]:
    """The columns' names, the delimiter, and the number of lines above the first row."""
    lines = text[: 1 << 22].split("\n")[:_LINES_ABOVE_HEADER]
    splits = [
        (_cells(line, delimiter), delimiter, number)
        for number, line in enumerate(lines, 1)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    for names, delimiter, number in splits:
        if all(_place(f"{path}:{number}", names, column) is not None for column in wanted):
            # A single column may hold any character but a tab.
            is_csv = len(names) == 1 and content_suffix(path) == ".csv"
            return _without_empty_end(names), "," if is_csv else delimiter, number
    for names, delimiter, number in splits:
        if stand_in and len(_without_empty_end(names)) == len(stand_in):
            return list(stand_in), delimiter, number - 1
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise InputError(f"{path} is empty")
    raise InputError(
        f"{path}: no header names the column{'s' * (len(wanted) > 1)} {' and '.join(wanted)}; "
        f"the file starts with {first[:80]!r}"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _without_empty_end(names: list[str]) -> list[str]:
    return names[: max((n for n, name in enumerate(names, 1) if name.strip()), default=0)]


def _place(where: str, names: Sequence[str], column: str) -> int | None:
    alike = [n for n, name in enumerate(names) if name.strip().lower() == column.strip().lower()]
    exact = [n for n in alike if names[n] == column]
    if len(exact or alike) > 1:
        raise InputError(f"{where}: the header names the column {column} more than once")
    return next(iter(exact or alike), None)


def _has_plain_quotes(lines: list[str]) -> bool:
    """GLUE's quotes are ordinary characters. A writer that quotes leaves none outside its cells."""
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    inner = '[^"\t\n]' if len(tab_counts - {0}) == len(tab_counts) == 1 else '[^"]'  # whole rows
    return '"' in re.sub(f'(?<![^\t\n])"{inner}*(""{inner}*)*"(?![^\t\n])', "", "\n".join(lines))


def _quoted_rows(
    path: Path, lines: list[str], start: int, delimiter: str, on_fault: OnFault
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. After a stray quote it goes on with the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    while start < len(lines):
        rest, first = (f"{lines[n]}\n" for n in range(start, len(lines))), start
        rows = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                yield start + 1, cells
                start = first + rows.line_num
        except csv.Error as error:
            start += 1
            on_fault(
                f"{path}:{start}: a quoted cell is malformed ({error}); write a quote inside "
                'one as ""'
            )
