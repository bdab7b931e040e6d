"""Opens a data file of any format. Corpora, tables, chats and prompts all come through here."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from fleetx.common.text import decoded, opened
from fleetx.data.readers import arrow
from fleetx.data.readers.delimited import Header, delimited_records, names_a_column
from fleetx.data.readers.fields import OnFault, Record, refuse
from fleetx.data.readers.formats import FORMATS, GUESSED, Format, Reading, content_suffix
from fleetx.data.readers.json_lines import json_records

Item = TypeVar("Item")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_ANY_TEXT = (".txt", ".text")  # what editors and spreadsheets also call JSON Lines and tables


class DataFile:
    def __init__(
        self,
        path: Path,
        content: io.BufferedReader,
        file: io.BufferedReader,
        reading: Reading,
        fields: Sequence[str],
        may_be_text: bool,
    ) -> None:
        self.path, self._content, self._file, self._reading = path, content, file, reading
        self.blocks = decoded(path, content, reading.encoding)
        suffix, self._start = content_suffix(path), ""
        named = "arrow" if arrow.is_arrow(content.peek()) else FORMATS.get(suffix)
        if named != "arrow":
            self._start = next(self.blocks, "")
            self.blocks = chain([self._start], self.blocks)
        if named is None or suffix in _ANY_TEXT:
            named = self._format_of_content(fields, may_be_text, suffix)
        self.format: Format = named

    def records(
        self,
        required: Sequence[str] = (),
        one_of: Sequence[str] = (),
        *,
        columns: Sequence[str] | None = None,
        stand_in: Sequence[str] | None = None,
        is_table: bool = False,
        hint: str = "",
        on_fault: OnFault = refuse,
    ) -> Iterator[tuple[str, Record | None]]:
        """Each with its place, and None for a blank line. Only `columns` need to be read.

        The other arguments are for CSV and TSV; see `Header` and `delimited_records`.
        """
        if self.format == "arrow":
            return arrow.arrow_records(self.path, self._content, columns, self._reading.encoding)
        if self.format == "json" or _JSON_START.match(self._start):
            return json_records(self.path, self.blocks, on_fault)
        header = Header(required, one_of, columns or (), stand_in, self._reading.delimiter, hint)
        return delimited_records(self.path, self.blocks, header, is_table, on_fault)

    def rows(self, one_of: Sequence[str]) -> Iterator[tuple[str, Record]]:
        """The records without blank lines, and with a table's lists of messages decoded."""
        for where, record in self.records(one_of=one_of):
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

    def _format_of_content(self, fields: Sequence[str], may_be_text: bool, suffix: str) -> Format:
        """For a pipe, or a name such as wiki_00 or export.txt."""
        if _JSON_START.match(self._start):
            start = self._start.lstrip().lower()
            first = start.partition("}" if start.startswith("[") else "\n")[0]
            has_field = any(f'"{field.lower()}"' in first for field in fields)
            return "json" if has_field or not may_be_text else "text"
        line = self._start.lstrip().partition("\n")[0]
        if suffix in _ANY_TEXT:  # a text's first line may be the word Text
            is_header = any(names_a_column(line, x, self._reading.delimiter, 2) for x in fields)
        elif suffix and may_be_text:
            return "text"
        else:
            is_header = any(names_a_column(line, x, self._reading.delimiter, 1) for x in fields)
            is_header |= bool(self._reading.delimiter) and not may_be_text
        return "delimited" if is_header else "text"


@contextmanager
def open_data(
    path: Path, reading: Reading, fields: Sequence[str], may_be_text: bool = False
) -> Iterator[DataFile]:
    """Where the name does not tell the format, the first line does, with one of `fields`.

    With `may_be_text`, JSON that lacks them there counts as text.
    """
    with opened(path) as (content, file):
        yield DataFile(path, content, file, reading, fields, may_be_text)


def read_records(
    path: Path, one_of: Sequence[str], reading: Reading = GUESSED
) -> Iterator[tuple[str, Record]]:
    """Each with its place. A table's header is the line that names one of these fields."""
    with open_data(path, reading, one_of) as file:
        yield from file.rows(one_of)


def _with_messages(cell: str) -> Any:
    """A table can hold a list of messages only as JSON text."""
    with suppress(ValueError, RecursionError):
        if _JSON_START.match(cell) and isinstance(items := json.loads(cell), list):
            return items if {"role", "from"} & items[0].keys() else cell
    return cell
