"""Opens a data file of any format. Corpora, tables, chats and prompts all come through here."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from fleetx.common.errors import InputError
from fleetx.common.text import decoded, limited, lines_of, opened
from fleetx.data.readers import arrow
from fleetx.data.readers.delimited import Columns, delimited_records, names_a_column
from fleetx.data.readers.fields import OnFault, Record, refuse
from fleetx.data.readers.formats import FORMATS, GUESSED, Format, Reading, content_suffix
from fleetx.data.readers.streams import RemoteFile

Item = TypeVar("Item")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_ANY_TEXT = (".txt", ".text")  # what editors and spreadsheets also call JSON Lines and tables
_ONE_EACH = 'each line holds one JSON object, such as {"text": "..."}'
_MAX_ARRAY = 1 << 30  # characters of a JSON array, which is read whole
_DECODER = json.JSONDecoder(strict=False)  # allows a tab within a string


class DataFile:
    def __init__(
        self,
        path: Path,
        content: io.BufferedReader,
        file: io.BufferedReader,
        reading: Reading,
        columns: Columns,
        may_be_text: bool,
    ) -> None:
        self.path, self._content, self._file, self._reading = path, content, file, reading
        self._columns, self.blocks = columns, decoded(path, content, reading.encoding)
        suffix, self._start = content_suffix(path), ""
        named = "arrow" if content.peek().startswith(arrow.MAGIC) else FORMATS.get(suffix)
        if named != "arrow":
            self._start = next(self.blocks, "")
            self.blocks = chain([self._start], self.blocks)
        if named is None or suffix in _ANY_TEXT:
            named = self._format_of_content(may_be_text, suffix)
        self.format: Format = named

    def records(self, on_fault: OnFault = refuse) -> Iterator[tuple[str, Record | None]]:
        """Each with its place, as `file:line` or `file: row N`. A blank line gives None."""
        columns, reading = self._columns, self._reading
        if self.format == "arrow":
            names = None if columns.keeps_all else columns.names
            return arrow.arrow_records(self.path, self._content, names, reading.encoding)
        if self.format == "json" or _JSON_START.match(self._start):
            return self._json_records(on_fault)
        return delimited_records(self.path, self.blocks, columns, reading.delimiter, on_fault)

    def rows(self) -> Iterator[tuple[str, Record]]:
        """The records without blank lines, and with a table's lists of messages decoded."""
        for where, record in self.records():
            if record and self.format == "delimited":
                record = {name: _with_messages(cell) for name, cell in record.items()}
            if record is not None:
                yield where, record

    def with_progress(self, items: Iterable[Item], tell: Callable[[int], None]) -> Iterator[Item]:
        """`tell` gets the number of the file's bytes that have been read."""
        told = 0
        for item in items:
            if self._file.seekable() and (position := self._file.tell()) > told:
                tell(told := position)
            yield item

    def _json_records(self, on_fault: OnFault) -> Iterator[tuple[str, Record | None]]:
        """From JSON Lines, from one JSON array, or from the columns that pandas writes."""
        path, blocks = self.path, self.blocks
        if self._start.lstrip("\ufeff").lstrip().startswith("["):
            text = "".join(limited(path, blocks, _MAX_ARRAY, "a JSON array, unlike JSON Lines"))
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

    def _format_of_content(self, may_be_text: bool, suffix: str) -> Format:
        """For a pipe, or a name such as wiki_00 or export.txt."""
        fields, delimiter = self._columns.names, self._reading.delimiter
        if _JSON_START.match(self._start):
            start = self._start.lstrip().lower()
            first = start.partition("}" if start.startswith("[") else "\n")[0]
            has_field = any(f'"{field.lower()}"' in first for field in fields)
            return "json" if has_field or not may_be_text else "text"
        line = self._start.lstrip().partition("\n")[0]
        if suffix in _ANY_TEXT:  # a text's first line may be the word Text
            is_header = names_a_column(line, fields, delimiter, 2)
        elif may_be_text:
            is_header = not suffix and names_a_column(line, fields, delimiter, 1)
        else:
            is_header = bool(delimiter) or names_a_column(line, fields, None, 1)
        return "delimited" if is_header else "text"


@contextmanager
def open_data(
    path: Path, reading: Reading, columns: Columns, may_be_text: bool = False
) -> Iterator[DataFile]:
    """Where the name does not tell the format, the first line does, with one of `columns`.

    With `may_be_text`, JSON that lacks them there counts as text.
    """
    with (
        path.stream() if isinstance(path, RemoteFile) else nullcontext() as stream,
        opened(path, stream) as (content, file),
    ):
        yield DataFile(path, content, file, reading, columns, may_be_text)


def read_records(
    path: Path, one_of: Sequence[str], reading: Reading = GUESSED
) -> Iterator[tuple[str, Record]]:
    """Each with its place. A table's header is the line that names one of these fields."""
    with open_data(path, reading, Columns(one_of=one_of)) as file:
        yield from file.rows()


def _with_messages(cell: str) -> Any:
    """A table can hold a list of messages only as JSON text."""
    with suppress(ValueError, RecursionError):
        if _JSON_START.match(cell) and isinstance(items := json.loads(cell), list):
            return items if {"role", "from"} & items[0].keys() else cell
    return cell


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
