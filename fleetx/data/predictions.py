"""A classifier's outputs under the names of its labels."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fleetx.common.files import replacing
from fleetx.data.glue import Task
from fleetx.data.labelled import Labelled
from fleetx.data.tables import as_spreadsheet_text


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
) -> Path:
    """With `columns` it repeats the rows. Without, it is the file that GLUE's leaderboard takes."""
    path = folder / ("predictions.csv" if columns else "predictions.tsv")
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="," if columns else "\t", lineterminator="\n")
        extra = [*["probability"] * bool(labels), *columns.texts, columns.label] if columns else []
        writer.writerow(["index", "prediction", *map(as_spreadsheet_text, extra)])
        for index, (row, own) in enumerate(zip(rows, outputs, strict=True)):
            prediction = Prediction.of("", own, labels)
            cells = [prediction.label]
            if columns:
                cells += [f"{max(prediction.probabilities.values()):.4f}"] if labels else []
                cells += [*row.texts, row.label]
            writer.writerow([index, *(as_spreadsheet_text(str(cell)) for cell in cells)])
    return path
