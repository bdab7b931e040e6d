"""Records from CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fleetx.common.errors import InputError, counted, either
from fleetx.common.text import MAX_LINE, limited, lines_of, without_binary
from fleetx.data.readers.fields import OnFault, Record, distinct
from fleetx.data.readers.formats import content_suffix

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_LOOKAHEAD = 1 << 22  # characters
_MAX_TABLE = 1 << 30  # MNLI, the largest of GLUE, has under half of that

Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[str]]]


class Columns(NamedTuple):
    """Those that a reader wants. A header names all of `required`, and one of `one_of`, if any."""

    required: Sequence[str] = ()
    one_of: Sequence[str] = ()
    optional: Sequence[str] = ()
    keeps_all: bool = True  # else Parquet's and Arrow's other columns are not read
    stand_in: Sequence[str] | None = None  # the names, for a file without a header
    is_table: bool = False  # and no corpus: an unquoted cell loses the spaces that start it
    hint: str = ""  # for a file that lacks them

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.one_of, *self.optional]


def names_a_column(line: str, fields: Sequence[str], delimiter: str | None, fewest: int) -> bool:
    """Whether a line of unknown kind is a header. Unlike a sentence, that has no spaces."""
    names = re.split(f"[{re.escape(delimiter or _DELIMITERS)}]", line.lower().replace('"', ""))
    is_sentence = any(name.startswith(" ") for name in names)
    return any(x.lower() in names for x in fields) and len(names) >= fewest and not is_sentence


def delimited_records(
    path: Path, blocks: Iterator[str], header: Columns, delimiter: str | None, on_fault: OnFault
) -> Iterator[tuple[str, Record]]:
    is_table = header.is_table
    blocks = limited(path, blocks, _MAX_TABLE, "a table") if is_table else blocks
    rest = lines_of(path, without_binary(path, blocks))
    top = list(islice(rest, _LINES_ABOVE_HEADER))
    names, delimiter, above = _find_header(path, [line for _, line in top], header, delimiter)
    for column in header.names:
        _has(f"{path}:{above}", names, column)
    title, lines = top[above - 1][1] if above else "", chain(top[above:], rest)
    trims = is_table or f"{delimiter} " in title
    if delimiter == "\t" and not title.startswith('"'):  # as the header, so the rows
        rows = _tabbed_rows(path, lines, is_table, trims, on_fault)
    else:
        rows = _quoted_rows(path, lines, delimiter, trims, on_fault)
    keys = distinct(names)
    for number, cells in rows:
        is_header_again = len(names) > 1 and cells == names  # in files that were joined
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        if len(cells) >= len(keys) and not any(cell.strip() for cell in cells[len(keys) :]):
            yield f"{path}:{number}", dict(zip(keys, cells, strict=False))
        else:
            breaks = sum(cell.count("\n") for cell in cells)
            found = f"has {counted(len(cells), 'cell')}"
            found = f"runs on to line {number + breaks} and {found}" if breaks else found
            on_fault(
                f"{path}:{number}: {found}, but the table has {len(keys)} columns; "
                f'put a cell that holds {delimiter!r} or a line break in "quotes"'
            )


def _find_header(
    path: Path, lines: list[str], header: Columns, given: str | None
) -> tuple[list[str], str, int]:
    """The columns' names, the delimiter, and the number of lines above the first row."""
    splits = [
        (_cells(line, delimiter), delimiter, number)
        for number, line in enumerate(lines, 1)
        for delimiter in sorted(given or _DELIMITERS, key=line.count, reverse=True)
    ]
    for names, delimiter, number in splits:
        where = f"{path}:{number}"
        has_one = not header.one_of or any(_has(where, names, x) for x in header.one_of)
        if has_one and all(_has(where, names, column) for column in header.required):
            names = _without_empty_end(names)
            if _follows_a_row(names, [_cells(x, delimiter) for x in lines[: number - 1]]):
                raise InputError(
                    f"{where} may be the header, but a line above it may be a row or a header too; "
                    f"remove a title, or put an empty line below it{header.hint}"
                )
            if len(names) == 1 and not given:  # it may hold any character but a tab
                delimiter = "," if content_suffix(path) in (".csv", "") else delimiter
            return names, delimiter, number
    for names, delimiter, number in splits:
        if header.stand_in and len(_without_empty_end(names)) == len(header.stand_in):
            # A line above with several cells is a faulty row, and no title.
            widths = (len(_without_empty_end(_cells(x, delimiter))) for x in lines)
            first_row = next((at for at, width in enumerate(widths) if width > 1), number)
            return list(header.stand_in), delimiter, min(first_row, number - 1)
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise InputError(f"{path} is empty")
    columns = "columns" if len(header.required) > 1 else "column"
    wanted = " and ".join(header.required) or either(header.one_of)
    raise InputError(
        f"{path}: no header names the {columns} {wanted}; "
        f"the file starts with {first[:80]!r}{header.hint}"
    )


def _follows_a_row(names: list[str], above: list[list[str]]) -> bool:
    """As when a column of types has the cell "text", or a file was sorted with its header."""
    if not above or not _without_empty_end(above[-1]):
        return False
    rows = (cells for cells in above if cells and not cells[0].startswith("#"))
    return any(len(_without_empty_end(cells)) == len(names) for cells in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _without_empty_end(names: list[str]) -> list[str]:
    return names[: max((n for n, name in enumerate(names, 1) if name.strip()), default=0)]


def _has(where: str, names: Sequence[str], column: str) -> bool:
    alike = [name for name in names if name.strip().lower() == column.strip().lower()]
    if (alike.count(column) or len(alike)) > 1:
        raise InputError(f"{where}: the header names the column {column} more than once")
    return bool(alike)


def _tabbed_rows(path: Path, lines: Lines, is_table: bool, trims: bool, on_fault: OnFault) -> Rows:
    """Whether quotes enclose cells shows from the first one on: in all of a table, or else in the
    next few megabytes, which the rest must bear out."""
    ahead: list[tuple[int, str]] = []
    size, is_cut = 0, False
    for number, line in lines:
        if not (is_table or ahead or '"' in line):
            yield number, line.split("\t")
            continue
        ahead.append((number, line))
        if is_cut := not is_table and (size := size + len(line) + 1) > _LOOKAHEAD:
            break
    if _has_plain_quotes([line for _, line in ahead], is_table, is_cut):
        yield from ((number, line.split("\t")) for number, line in chain(ahead, lines))
    else:
        yield from _quoted_rows(path, chain(ahead, lines), "\t", trims, on_fault, is_cut)


def _has_plain_quotes(lines: list[str], is_table: bool, is_cut: bool) -> bool:
    """GLUE's quotes are ordinary characters. A writer that quotes leaves none outside its cells."""
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    has_whole_rows = is_table and len(tab_counts - {0}) == len(tab_counts) == 1
    inner = '[^"\t\n]' if has_whole_rows else '[^"]'
    text = "\n".join(lines)
    if is_cut and text.count('"') % 2:  # it ends within a cell
        text += '"'
    return '"' in re.sub(f'(?<![^\t\n])"{inner}*(""{inner}*)*"(?![^\t\n])', "", text)


def _quoted_rows(
    path: Path, lines: Lines, delimiter: str, trims: bool, on_fault: OnFault, is_guess: bool = False
) -> Rows:
    """Each row's first line and its cells. After a stray quote it goes on with the next line.

    With `is_guess`, a row that shows quotes to be ordinary characters is an error.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    row: list[tuple[int, str]] = []  # the lines that the reader has taken for it
    again: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, None):
            size = (size if row else 0) + len(line[1]) + 64  # a short line costs more than that
            row.append(line)
            if size > 2 * MAX_LINE:
                raise csv.Error("it has no end")
            yield f"{line[1]}\n"

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=trims, strict=True
            ):
                if is_guess and _has_plain_quotes([line for _, line in row], False, False):
                    raise csv.Error("its quotes are ordinary characters, unlike those above")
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
