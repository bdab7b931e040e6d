"""Texts with labels, for classification and regression."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, either
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.packing import Example
from fleetx.data.readers.fields import Record, refuse
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.readers.tables import read_table
from fleetx.data.tokenizers.base import Ids, Tokenizer


class Labelled(NamedTuple):
    where: str
    texts: tuple[str, ...]
    label: str  # empty if there is none
    record: Record | None = None  # all of its columns, for the predictions


@dataclass(frozen=True)
class TextEncoder:
    """End-of-text joins a pair. What is too long loses the end of its longer text first."""

    tokenizer: Tokenizer
    length: int
    lead_in: bool  # GPT-2 makes little of its first position, or of a word without its space

    def encode(self, items: Sequence[Sequence[str]]) -> list[Ids]:
        tokenizer, space = self.tokenizer, " " * self.lead_in
        start = np.array(tokenizer.prefix or [tokenizer.end_of_text] * self.lead_in, np.int32)
        suffix = np.array(tokenizer.suffix, np.int32)
        room = max(self.length - len(start) - len(suffix), 0)
        encoded = iter(tokenizer.encode([space + text for texts in items for text in texts]))
        end, inputs, cut = np.array([tokenizer.end_of_text], np.int32), [], 0
        for texts in items:
            first, *rest = (next(encoded) for _ in texts)
            cut += len(first) + sum(len(part) + 1 for part in rest) > room
            if rest:
                first = first[: max(room // 2, room - 1 - len(rest[0]))]
                first = np.concatenate([first, end, rest[0]])
            whole = np.concatenate([start, first[:room], suffix])
            inputs.append(whole if len(whole) else end)
        if cut:
            log.info(f"{cut:,} of {len(items):,} texts were cut to {self.length} tokens")
        return inputs


def read_labelled(
    path: Path, task: Task, needs_labels: bool, reading: Reading = GUESSED
) -> list[Labelled]:
    """Rows that need no labels are there to be predicted, so they keep their other columns."""
    columns, rows = [*task.texts, task.label], []
    required = len(task.texts) + needs_labels
    broken: list[str] = []
    on_fault = broken.append if task.has_broken_rows else refuse
    table = read_table(path, columns, required, task.header, on_fault, reading, not needs_labels)
    for where, (*texts, label), record in table:
        label = (label or "").strip()
        if label == task.no_label:
            continue
        if needs_labels and not label:
            raise InputError(f"{where}: the {task.label} is blank")
        kept = None if needs_labels else record
        rows.append(Labelled(where, tuple(text or "" for text in texts), label, kept))
    if broken:
        log.warning(f"skipped {len(broken):,} broken rows; the first is {broken[0]}")
    if blank := [row.where for row in rows if row.label and not "".join(row.texts).strip()]:
        more = f", and so have {len(blank) - 1:,} more" * (len(blank) > 1)
        log.warning(f"{blank[0]}: the row has a label but no text{more}; is it a total?")
    return rows


def find_labels(rows: Sequence[Labelled]) -> list[str]:
    """The classes, in order. There are none if most labels are numbers and some have fractions."""
    meanings = [(_meaning(row.label), row) for row in rows]
    spellings = {meaning: row.label for meaning, row in reversed(meanings)}
    numbers = [key for key in spellings if isinstance(key, float)]
    commas = [key for key in spellings if re.fullmatch(r"-?\d+,\d+", str(key))]
    has_fractions = commas or not all(number.is_integer() for number in numbers)
    if 2 * (len(numbers) + len(commas)) > len(spellings) and has_fractions:
        return []  # a stray "NA" or "2,5" is then an error, and does not make each value a class
    counts = Counter(meaning for meaning, _ in meanings)
    if lone := next((row for meaning, row in meanings if counts[meaning] == 1), None):
        log.warning(f"{lone.where}: no other row has the label {lone.label!r}; is it misspelt?")
    if len(numbers) < len(spellings):
        return [spellings[key] for key in sorted(spellings, key=str)]
    return [str(int(number)) for number in sorted(numbers)]


def without_placeholders(rows: Sequence[Labelled], labels: Sequence[str]) -> list[Labelled]:
    """The hub's data sets give -1 to a row whose label is kept secret."""
    marked = [_meaning(row.label) == -1 for row in rows]
    means_none = -1 not in map(_meaning, labels) if labels else all(marked)
    if not means_none or not any(marked):
        return list(rows)
    log.info(f"{sum(marked):,} of {len(rows):,} rows have the label -1, and count as unlabelled")
    return [x._replace(label="") if mark else x for x, mark in zip(rows, marked, strict=True)]


def to_examples(
    rows: Sequence[Labelled], labels: Sequence[str], encoder: TextEncoder
) -> list[Example]:
    """A target is a class's number, a value where there are no `labels`, or NaN for unknown."""
    classes = {_meaning(label): float(number) for number, label in enumerate(labels)}

    def target(row: Labelled) -> float:
        meaning = _meaning(row.label)
        value = classes.get(meaning) if labels else meaning
        if not row.label or isinstance(value, float):
            return value if isinstance(value, float) else math.nan
        wanted = either(labels[:20]) if labels else "a number, such as 2.5"
        raise InputError(f"{row.where}: the label is {row.label!r}, but should be {wanted}")

    targets = np.array([[target(row)] for row in rows], np.float32)
    inputs = encoder.encode([row.texts for row in rows])
    return [
        Example(tokens, np.array([len(tokens) - 1], np.int32), value)
        for tokens, value in zip(inputs, targets, strict=True)
    ]


def _meaning(label: str) -> str | float:
    """Equal for `1` and `1.0`, for `Yes` and `yes`, and for each way to write an accent."""
    label = unicodedata.normalize("NFKC", label)
    with suppress(ValueError):
        if "_" not in label and abs(number := float(label)) < 1e38:
            return number
    return label.strip().casefold()
