"""A classifier's outputs under the names of its labels."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fleetx.common.files import write_keeping
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.labelled import Labelled

_FORMULA = re.compile(r"\s*[=+@-]|[\t\n]")
_HEADER = re.compile(rb"(\xef\xbb\xbf)?index[,\t]prediction[,\n]")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?")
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
    extra = [*["probability"] * bool(labels), *columns.texts, columns.label] if columns else []
    table = [["index", "prediction", *map(_as_text, extra)]]
    for index, (row, own) in enumerate(zip(rows, outputs, strict=True)):
        prediction = Prediction.of("", own, labels)
        cells = [str(index), _as_label(str(prediction.label))]
        if columns:
            cells += [f"{max(prediction.probabilities.values()):.4f}"] if labels else []
            cells += [*map(_as_text, row.texts), _as_label(row.label)]
        table.append(cells)
    file = io.StringIO(newline="")
    csv.writer(file, delimiter="," if columns else "\t", lineterminator="\n").writerows(table)
    # Without a byte order mark, Excel takes the file to be in the system's code page.
    content = file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig")
    return write_keeping(path, content, lambda head: supersedes and _HEADER.match(head))


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from making a formula, a number or a date of a text."""
    cell = re.sub("\r\n?", "\n", cell)  # the writer would not quote a lone \r
    return f"'{cell}" if _FORMULA.match(cell) or _VALUE.fullmatch(cell[:100]) else cell


def _as_label(label: str) -> str:
    return label if _NUMBER.fullmatch(label) or label.isalpha() else _as_text(label)
