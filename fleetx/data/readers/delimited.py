"""Records from CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fleetx.common.console import log
from fleetx.common.errors import InputError, either
from fleetx.common.text import MAX_LINE, lines_of, without_binary
from fleetx.data.readers.fields import OnFault, Record, distinct
from fleetx.data.readers.formats import content_suffix

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_LOOKAHEAD = 1 << 22  # characters
_MAX_TABLE = 1 << 30  # MNLI, the largest of GLUE, has under half of that

Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[str]]]


class Header(NamedTuple):
    """How to know it. It names all of `required`, and one of `one_of` if there are any."""

    required: Sequence[str]
    one_of: Sequence[str]
    optional: Sequence[str]
    stand_in: Sequence[str] | None  # the names, for a file without a header
    delimiter: str | None
    hint: str


def names_a_column(line: str, field: str) -> bool:
    """Whether a line of unknown kind is a header. Unlike a sentence, that has no spaces."""
    names = re.split(f"[{_DELIMITERS}]", line.lower().replace('"', ""))
    return field.lower() in names and not any(name.startswith(" ") for name in names)


def delimited_records(
    path: Path, blocks: Iterator[str], header: Header, is_table: bool, on_fault: OnFault
) -> Iterator[tuple[str, Record]]:
    """`is_table` reads the whole file first, and drops the spaces that start an unquoted cell.

    Otherwise the start decides what quotes mean, and only a header with such spaces drops them.
    """
    rest = lines_of(path, without_binary(path, blocks))
    ahead, size = [], 0
    for _, line in rest:
        ahead.append(line)
        if (size := size + len(line) + 1) > (_MAX_TABLE if is_table else _LOOKAHEAD):
            if is_table:
                raise InputError(f"{path} is too long for a table: over {_MAX_TABLE:,} characters")
            break
    names, delimiter, above = _find_header(path, ahead[:_LINES_ABOVE_HEADER], header, is_table)
    for column in (*header.one_of, *header.optional):
        _has(f"{path}:{above}", names, column)
    title = ahead[above - 1] if above else ""
    lines = chain(enumerate(ahead[above:], above + 1), rest)
    is_cut = size > _LOOKAHEAD and not is_table
    may_be_plain = delimiter == "\t" and not title.startswith('"')  # as the header, so the rows
    if may_be_plain and _has_plain_quotes(ahead[above:], is_table, is_cut):
        rows: Rows = ((number, line.split("\t")) for number, line in lines)
    else:
        rows = _quoted_rows(path, lines, delimiter, is_table or f"{delimiter} " in title, on_fault)
    names = distinct(names)
    for number, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) >= len(names) and not any(cell.strip() for cell in cells[len(names) :]):
            yield f"{path}:{number}", dict(zip(names, cells, strict=False))
        else:
            breaks = sum(cell.count("\n") for cell in cells)
            found = f"has {len(cells)} cell{'s' * (len(cells) > 1)}"
            found = f"runs on to line {number + breaks} and {found}" if breaks else found
            on_fault(
                f"{path}:{number}: {found}, but the table has {len(names)} columns; "
                f'put a cell that holds {delimiter!r} or a line break in "quotes"'
            )


def _find_header(
    path: Path, lines: list[str], header: Header, is_table: bool
) -> tuple[list[str], str, int]:
    """The columns' names, the delimiter, and the number of lines above the first row."""
    splits = [
        (_cells(line, delimiter), delimiter, number)
        for number, line in enumerate(lines, 1)
        for delimiter in sorted(header.delimiter or _DELIMITERS, key=line.count, reverse=True)
    ]
    for names, delimiter, number in splits:
        where = f"{path}:{number}"
        has_one = not header.one_of or any(_has(where, names, x) for x in header.one_of)
        if has_one and all(_has(where, names, column) for column in header.required):
            if _may_be_a_row(names, [_cells(x, delimiter) for x in lines[: number - 1]], header):
                if not is_table and len(names) > 2:  # with two, a title may just hold a comma
                    break
                log.warning(f"{where} is taken for the header, and what is above it for a title")
            if len(names) == 1 and not header.delimiter:  # it may hold any character but a tab
                delimiter = "," if content_suffix(path) in (".csv", "") else delimiter
            return _without_empty_end(names), delimiter, number
    for names, delimiter, number in splits:
        if header.stand_in and len(_without_empty_end(names)) == len(header.stand_in):
            return list(header.stand_in), delimiter, number - 1
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise InputError(f"{path} is empty")
    wanted = " and ".join(header.required) or either(header.one_of)
    raise InputError(
        f"{path}: no header names the column{'s' * (len(header.required) > 1)} {wanted}; "
        f"the file starts with {first[:80]!r}{header.hint}"
    )


def _may_be_a_row(names: list[str], above: list[list[str]], header: Header) -> bool:
    """As when a column of types has the cell "text", and the true header lacks that name."""
    width = len(_without_empty_end(names))
    wanted = {x.lower() for x in (*header.required, *header.one_of, *header.optional)}
    is_lone = len(wanted & {x.strip().lower() for x in names}) == 1
    return width > 1 and is_lone and any(len(_without_empty_end(x)) == width for x in above)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _without_empty_end(names: list[str]) -> list[str]:
    return names[: max((n for n, name in enumerate(names, 1) if name.strip()), default=0)]


def _has(where: str, names: Sequence[str], column: str) -> bool:
    alike = [name for name in names if name.strip().lower() == column.strip().lower()]
    if (alike.count(column) or len(alike)) > 1:
        raise InputError(f"{where}: the header names the column {column} more than once")
    return bool(alike)


def _has_plain_quotes(lines: list[str], is_table: bool, is_cut: bool) -> bool:
    """GLUE's quotes are ordinary characters. A writer that quotes leaves none outside its cells."""
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    has_whole_rows = is_table and len(tab_counts - {0}) == len(tab_counts) == 1
    inner = '[^"\t\n]' if has_whole_rows else '[^"]'
    text = "\n".join(lines)
    text += '"' * (is_cut and text.count('"') % 2)  # it ends within a cell
    return '"' in re.sub(f'(?<![^\t\n])"{inner}*(""{inner}*)*"(?![^\t\n])', "", text)


def _quoted_rows(path: Path, lines: Lines, delimiter: str, trims: bool, on_fault: OnFault) -> Rows:
    """Each row's first line and its cells. After a stray quote it goes on with the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    row: list[tuple[int, str]] = []  # the lines that the reader has taken for it
    again: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, None):
            size = size * bool(row) + len(line[1]) + 64  # a short line costs more than its length
            row.append(line)
            if size > 2 * MAX_LINE:
                raise csv.Error("it has no end")
            yield f"{line[1]}\n"

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=trims, strict=True
            ):
                yield row[0][0], cells
                row.clear()
            return
        except csv.Error as error:
            on_fault(
                f"{path}:{row[0][0]}: a quoted cell is malformed ({error}); write a quote inside "
                'one as ""'
            )
            again.extendleft(reversed(row[1:]))
            row.clear()
