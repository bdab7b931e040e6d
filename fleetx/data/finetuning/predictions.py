"""A classifier's outputs under the names of its labels."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, either, first_line
from fleetx.common.files import write_keeping
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.labelled import Labelled
from fleetx.data.readers.fields import Record, distinct, find_name
from fleetx.data.readers.tables import as_cell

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
        if not labels:
            return cls(prompt, float(f"{outputs[0]:.7g}"), {})
        weights = np.exp(outputs.astype(np.float64) - outputs.max())
        shares = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
        return cls(prompt, labels[int(outputs.argmax())], shares)


def write_predictions(
    folder: Path,
    outputs: np.ndarray,
    labels: Sequence[str],
    rows: Sequence[Labelled],
    columns: Task | None,
    supersedes: bool,
) -> Path:
    """With `columns` it repeats the rows. Without, it is the file that GLUE's leaderboard takes.

    Earlier predictions keep their name unless this `supersedes` them. Then they get a number.
    """
    path = folder / ("predictions.csv" if columns else "predictions.tsv")
    table = [{"index": n} | x for n, x in enumerate(_results(outputs, labels, bool(columns)))]
    if columns:
        table = _joined(table, [_in_order(row, columns) for row in rows])
    content = _delimited(table, "," if columns else "\t", columns or Task(()))
    return write_keeping(path, content, lambda head: supersedes and _HEADER.match(head))


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in _OUTPUTS:
        raise InputError(f"{path}: the name of the output ends in {either(_OUTPUTS)}")


def write_table(
    path: Path,
    outputs: np.ndarray,
    labels: Sequence[str],
    rows: Sequence[Labelled],
    columns: Task,
) -> Path:
    """The rows as they came, and then the results. An earlier file gets a numbered name."""
    results = _results(outputs, labels, True)
    for row, result in zip(rows, results, strict=True):
        if not "".join(row.texts).strip():
            result.update(dict.fromkeys(result))
    table, suffix = _joined([row.record or {} for row in rows], results), path.suffix.lower()
    if suffix == ".parquet":
        content = _parquet(path, table)
    elif suffix == ".jsonl":
        table = [{name: x if x == x else None for name, x in row.items()} for row in table]  # NaN
        content = "".join(as_cell(row) + "\n" for row in table).encode(errors="backslashreplace")
    else:
        content = _delimited(table, "," if suffix == ".csv" else "\t", columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_keeping(path, content, lambda head: True)


def _results(outputs: np.ndarray, labels: Sequence[str], with_probability: bool) -> list[Record]:
    results: list[Record] = []
    for prediction in (Prediction.of("", own, labels) for own in outputs):
        results.append({"prediction": prediction.label})
        if labels and with_probability:
            results[-1]["probability"] = round(max(prediction.probabilities.values()), 4)
    return results


def _in_order(row: Labelled, columns: Task) -> Record:
    """The texts, the label, and then the other columns."""
    own = dict(zip([*columns.texts, columns.label], [*row.texts, row.label], strict=True))
    record = row.record or {}
    taken = {find_name(record, name) for name in own}
    return own | {name: value for name, value in record.items() if name not in taken}


def _joined(left: list[Record], right: list[Record]) -> list[Record]:
    """Side by side. A name on the right that the left has too gets a number."""
    first, second = (list(dict.fromkeys(chain(*side))) for side in (left, right))
    names = distinct([*first, *second])
    rows = ([*map(a.get, first), *map(b.get, second)] for a, b in zip(left, right, strict=True))
    return [dict(zip(names, values, strict=True)) for values in rows]


def _delimited(table: list[Record], delimiter: str, columns: Task) -> bytes:
    names = list(table[0])
    special = dict.fromkeys(["prediction", columns.label], _as_label)
    special |= dict.fromkeys(columns.texts, _as_text)
    by_name = {find_name(names, name): style for name, style in special.items()}
    styles = [by_name.get(name, _as_value) for name in names]
    file = io.StringIO(newline="")
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(_as_value, names))
    for row in table:
        writer.writerow(style(as_cell(x)) for style, x in zip(styles, row.values(), strict=True))
    # Without a byte order mark, Excel takes the file to be in the system's code page.
    encoding = "ascii" if file.getvalue().isascii() else "utf-8-sig"
    return file.getvalue().encode(encoding, "backslashreplace")


def _parquet(path: Path, table: list[Record]) -> bytes:
    import pyarrow
    from pyarrow import parquet

    def column(name: str) -> pyarrow.Array:
        values = [row[name] for row in table]
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):
            log.warning(f"{path}: no one type holds the column {name}, so it is written as text")
            return pyarrow.array([None if x is None else as_cell(x) for x in values])

    try:
        parquet.write_table(pyarrow.table({x: column(x) for x in table[0]}), file := io.BytesIO())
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
