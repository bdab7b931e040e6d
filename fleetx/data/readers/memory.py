"""Rows that a program holds: a list of dicts, a `datasets.Dataset`, or a pandas or Arrow table.

They become JSON Lines, so that every reader treats them as it does a file.
"""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np

from fleetx.common.errors import InputError, either, first_line
from fleetx.data.readers.arrow import batch_records
from fleetx.data.readers.fields import distinct

_KINDS = "a list of dicts, a datasets.Dataset, a pandas or Arrow table, or a path"
_FIELD_OF: dict[type, str] = {str: "text", list: "messages"}  # a row that lacks its dict
_ROWS_AT_ONCE = 256


class Rows:
    """`name` is that of the argument which held them. They are only read, and more than once."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self._given = name, given
        self._is_frame = _is(given, "pandas", "DataFrame")
        self._read = self._reader()

    def lines(self) -> Iterator[bytes]:
        """One for each row. They are ASCII, so no encoding has to be guessed."""
        number = 0
        for number, row in enumerate(self._read(), 1):
            yield self._line(row, number).encode() + b"\n"
        if not number:
            raise InputError(f"{self.name} has no rows")

    def place(self, number: int) -> str:
        """As files count their rows, and as Python does."""
        if self._is_frame:
            return f"row {number} ({self.name}.iloc[{number - 1}])"
        return f"row {number} ({self.name}[{number - 1}])"

    def in_place_of(self, file: Path, message: str) -> str:
        """The message names the rows where it named the file that holds their `lines`."""

        def named(match: re.Match[str]) -> str:
            return self.place(int(match[1])) if match[1] else self.name

        return re.sub(rf"{re.escape(str(file))}(?::(\d+))?", named, message)

    def _reader(self) -> Any:
        given = self._given
        if self._is_frame:
            return lambda: _of_frame(given)
        if _is(given, "datasets", "Dataset"):
            return lambda: _of_dataset(given)
        if isinstance(given, Sequence | np.ndarray) and not isinstance(given, bytes):
            return lambda: given
        if hasattr(given, "__arrow_c_stream__") and not _is(given, "pandas", "Series"):
            import pyarrow

            try:
                table = pyarrow.table(given)  # also of Polars, DuckDB and others
            except pyarrow.ArrowException:
                raise InputError(self._refusal()) from None
            return lambda: _of_arrow([table])
        raise InputError(self._refusal())

    def _refusal(self) -> str:
        name, given = self.name, self._given
        start = f"{name} is of the type {type(given).__name__}, but should be {_KINDS}"
        if _is(given, "datasets", "DatasetDict") or _is(given, "datasets", "IterableDatasetDict"):
            return (
                f"{start}; choose a split: {either(f'{name}[{str(x)!r}]' for x in given or [''])}"
            )
        if _is(given, "datasets", "IterableDataset"):
            return f"{start}; a stream may have no end, so pass list({name}.take(N))"
        if _is(given, "pandas", "Series"):
            return f"{start}; name its column, as in {name}.to_frame('text')"
        if isinstance(given, Mapping):
            return f"{start}; for columns pass pyarrow.table({name}), and for one row [{name}]"
        if isinstance(given, Iterator):
            return f"{start}; a resumed run needs the rows again, so pass list({name})"
        return start

    def _line(self, row: Any, number: int) -> str:
        if not isinstance(row, Mapping):
            field = _FIELD_OF.get(type(row))
            hint = f'; pass [{{"{field}": x}} for x in {self.name}]' if field else ""
            raise InputError(
                f"{self.place(number)} is of the type {type(row).__name__}, but should be a "
                f"dict{hint}"
            )
        fields = []
        for name, value in row.items():
            try:
                fields.append(_ENCODER.encode({name: None if _is_gap(value) else value})[1:-1])
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(
                    f"{self.place(number)}: the field {name!r} is no text, number, list or dict "
                    f"({first_line(error)}); convert it, or leave it out"
                ) from None
        return "{" + ", ".join(fields) + "}"


def _is(value: Any, library: str, kind: str) -> bool:
    """Without an import: a program that has such a value has made it."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _of_arrow(tables: Iterable[Any]) -> Iterator[Any]:
    for table in tables:
        for batch in table.to_batches(_ROWS_AT_ONCE):
            yield from batch_records(batch)


def _of_dataset(dataset: Any) -> Iterable[Any]:
    """The user's transform and choice of columns count, but no format such as "torch"."""
    if dataset.format["type"] == "custom":
        return dataset
    columns = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    return _of_arrow(dataset.with_format("arrow", columns).iter(_ROWS_AT_ONCE))


def _of_frame(frame: Any) -> Iterator[Any]:
    """An index is a column if it has a name."""
    if named := [x for x in frame.index.names if x is not None and x not in frame.columns]:
        frame = frame.reset_index(named)
    names = distinct(map(str, frame.columns))
    for row in zip(*(_cells(column) for _, column in frame.items()), strict=True):
        yield dict(zip(names, row, strict=True))


def _cells(column: Any) -> Iterable[Any]:
    if not _is(column.dtype, "pandas", "ArrowDtype"):
        return column
    import pyarrow

    return (row["cell"] for row in _of_arrow([pyarrow.table({"cell": column})]))


def _is_gap(value: Any) -> bool:
    """NaN is how pandas marks an empty cell, also in the dicts of `to_dict("records")`."""
    return isinstance(value, float | np.floating) and math.isnan(value)


def _as_json(value: Any) -> Any:
    """For what JSON has no type of its own."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' other gaps
        return None
    if isinstance(value, date | time | timedelta | np.datetime64 | Decimal | UUID | PurePath):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _without_added_keys(value)
    if hasattr(value, "tolist"):  # an array, a tensor or one of their numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError(f"it holds a {type(value).__name__}")


def _without_added_keys(value: Any, depth: int = 0) -> Any:
    """pandas has its arrays of messages from Arrow, whose added keys go as in a Parquet file."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_without_added_keys(item, depth) for item in value]
    if isinstance(value, dict):
        items = ((key, x) for key, x in value.items() if x is not None or not depth)
        return {key: _without_added_keys(x, depth + 1) for key, x in items}
    return value


_ENCODER = json.JSONEncoder(default=_as_json)
