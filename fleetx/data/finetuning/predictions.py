"""A classifier's outputs under the names of its labels."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, either, first_line
from fleetx.common.files import write_keeping
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.labelled import Labelled, has_text
from fleetx.data.readers.fields import Record, distinct, find_name
from fleetx.data.readers.tables import as_cell

Table = Callable[[], Iterable[Sequence[Any]]]  # gives the rows anew, so that none is held

_PARQUET_ROWS = 8192  # at a time
_OUTPUTS = (".csv", ".tsv", ".jsonl", ".parquet")
_FORMULA = re.compile(r"\s*[=+@-]|[\t\n]")
_HEADER = re.compile(rb"(\xef\xbb\xbf)?index[,\t]prediction[,\n]")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?")
_VALUE = re.compile(r"\s*(true|false|[\W_]*\d[\d\W_e]*)\s*", re.IGNORECASE)  # 007, 1/2, 1e5, 5%


@dataclass(frozen=True)
class Prediction:
    prompt: str
    label: str | float  # a class's name, or the value of a regression
    probabilities: dict[str, float]  # by class

    @classmethod
    def of(cls, prompt: str, outputs: np.ndarray, labels: Sequence[str]) -> "Prediction":
        if not np.isfinite(outputs).all():
            raise InputError("the classifier's outputs are not finite; take an earlier checkpoint")
        if not labels:
            return cls(prompt, float(f"{outputs[0]:.7g}"), {})
        weights = np.exp(outputs.astype(np.float64) - outputs.max())
        shares = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
        return cls(prompt, labels[int(outputs.argmax())], shares)


def write_predictions(
    folder: Path,
    outputs: np.ndarray,
    labels: Sequence[str],
    lines: bytes,
    columns: Task | None,
    supersedes: bool,
) -> Path:
    """With `columns` it repeats the `lines`. Without, it is the file that GLUE's leaderboard takes.

    Earlier predictions keep their name unless this `supersedes` them. Then they get a number.
    """

    def records() -> Iterator[Record]:
        return map(json.loads, io.BytesIO(lines))

    def table() -> Iterator[list[Any]]:
        rows = chain(records(), repeat({}))
        for index, (own, record) in enumerate(zip(outputs, rows, strict=False)):
            yield [index, *_result(own, labels)[: len(added)], *map(record.get, given)]

    path = folder / ("predictions.csv" if columns else "predictions.tsv")
    added, given = _result_names(labels if columns else ()), _names(records())
    names = distinct(["index", *added, *given])
    content = _delimited(names, table, "," if columns else "\t", columns or Task(()))
    return write_keeping(path, content, lambda head: supersedes and _HEADER.match(head))


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in _OUTPUTS:
        raise InputError(f"{path}: the name of the output ends in {either(_OUTPUTS)}")


def table_with_results(
    path: Path,
    outputs: np.ndarray,
    labels: Sequence[str],
    rows: Callable[[], Iterable[Labelled]],
    columns: Task,
) -> bytes:
    """The content for `path`: the rows as they came, and then the results."""

    def table() -> Iterator[list[Any]]:
        for row, own in zip(rows(), outputs, strict=False):
            result = _result(own, labels) if has_text(row.texts) else [None] * len(added)
            yield [*map((row.record or {}).get, given), *result]

    added, given = _result_names(labels), _names(row.record or {} for row in rows())
    names, suffix = distinct([*given, *added]), path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, names, table)
    if suffix == ".jsonl":
        return _json_lines(names, table)
    return _delimited(names, table, "," if suffix == ".csv" else "\t", columns)


def _names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _result_names(labels: Sequence[str]) -> list[str]:
    return ["prediction", "probability"] if labels else ["prediction"]


def _result(outputs: np.ndarray, labels: Sequence[str]) -> list[Any]:
    found = Prediction.of("", outputs, labels)
    return [found.label, round(max(found.probabilities.values()), 4)] if labels else [found.label]


def _delimited(names: list[str], table: Table, delimiter: str, columns: Task) -> bytes:
    special = dict.fromkeys(["prediction", columns.label], _as_label)
    special |= dict.fromkeys(columns.texts, _as_text)
    by_name = {find_name(names, name): style for name, style in special.items()}
    styles = [by_name.get(name, _as_value) for name in names]
    file = codecs.getwriter("utf-8")(buffer := io.BytesIO(), "backslashreplace")
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(_as_value, names))
    for row in table():
        writer.writerow(style(as_cell(x)) for style, x in zip(styles, row, strict=True))
    # Without a byte order mark, Excel takes the file to be in the system's code page.
    content = buffer.getvalue()
    return content if content.isascii() else codecs.BOM_UTF8 + content


def _json_lines(names: list[str], table: Table) -> bytes:
    file = io.BytesIO()
    for row in table():
        record = {name: x if x == x else None for name, x in zip(names, row, strict=True)}  # NaN
        file.write(f"{as_cell(record)}\n".encode(errors="backslashreplace"))
    return file.getvalue()


def _parquet(path: Path, names: list[str], table: Table) -> bytes:
    import pyarrow
    from pyarrow import parquet

    def batches() -> Iterator[Iterable[Sequence[Any]]]:
        """Each as its columns."""
        rows = iter(table())
        while batch := list(islice(rows, _PARQUET_ROWS)):
            yield zip(*batch, strict=True)

    # A column's type must suit all batches, so one pass finds the types and the next one writes.
    types = dict.fromkeys(names, pyarrow.null())
    for columns in batches():
        for name, values in zip(names, columns, strict=True):
            if name not in types:
                continue
            try:
                found = pyarrow.array(values).type
                both = [pyarrow.schema({name: kind}) for kind in (types[name], found)]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                log.warning(
                    f"{path}: no one type holds the column {name}, so it is written as text"
                )
                del types[name]

    schema = pyarrow.schema({name: types.get(name, pyarrow.string()) for name in names})
    try:
        with parquet.ParquetWriter(file := io.BytesIO(), schema) as writer:
            for columns in batches():
                typed = [
                    values if name in types else [x if x is None else as_cell(x) for x in values]
                    for name, values in zip(names, columns, strict=True)
                ]
                writer.write_table(pyarrow.table(dict(zip(names, typed, strict=True)), schema))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path}: {first_line(error)}; write .jsonl instead") from None
    return file.getvalue()


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from making a formula, a number or a date of a text."""
    cell = re.sub("\r\n?", "\n", cell)  # the writer would not quote a lone \r
    return f"'{cell}" if _FORMULA.match(cell) or _VALUE.fullmatch(cell[:100]) else cell


def _as_label(cell: str) -> str:
    return cell if _NUMBER.fullmatch(cell) or cell.isalpha() else _as_text(cell)


def _as_value(cell: str) -> str:
    """Numbers and dates stay what they were, but nothing becomes a formula."""
    is_formula = _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return _as_text(cell) if is_formula or "\r" in cell else cell
