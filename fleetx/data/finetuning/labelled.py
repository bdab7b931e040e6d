"""Texts with labels, for classification and regression."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, either
from fleetx.common.heartbeat import heartbeat
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.packing import Example
from fleetx.data.readers.fields import Record, refuse
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.readers.tables import read_table
from fleetx.data.tokenizers.base import Ids, Tokenizer

_BATCH_ROWS, _BATCH_CHARACTERS = 1024, 1 << 18  # a tokenizer takes many times a batch's size
_FEW_LABELS = 20
_MISSING = {"nan", "na", "n/a", "#n/a", "null"}  # as pandas, R, spreadsheets and SQL write a gap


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

    def encode(self, items: Iterable[Sequence[str]]) -> list[Ids]:
        return list(self.inputs(items))

    def inputs(self, items: Iterable[Sequence[str]]) -> Iterator[Ids]:
        tokenizer, space = self.tokenizer, " " if self.lead_in else ""
        end = np.array([tokenizer.end_of_text], np.int32)
        start = np.array(tokenizer.prefix or (end if self.lead_in else ()), np.int32)
        suffix = np.array(tokenizer.suffix, np.int32)
        room = max(self.length - len(start) - len(suffix), 0)
        count = cut = 0
        for batch in _batches(items):
            encoded = iter(tokenizer.encode([space + text for texts in batch for text in texts]))
            for texts in batch:
                first, *rest = (next(encoded) for _ in texts)
                if tokenizer.prefix:  # a text that spells BOS out does not get it twice
                    first = tokenizer.with_prefix(first)[len(start) :]
                cut += len(first) + sum(len(part) + 1 for part in rest) > room
                if rest:
                    first = first[: max(room // 2, room - 1 - len(rest[0]))]
                    first = np.concatenate([first, end, rest[0]])
                whole = np.concatenate([start, first[:room], suffix])
                yield whole if len(whole) else end
            count += len(batch)
            heartbeat.beat()
        if cut:
            log.info(f"{cut:,} of {count:,} texts were cut to {self.length} tokens")


def _batches(items: Iterable[Sequence[str]]) -> Iterator[list[Sequence[str]]]:
    batch, characters = [], 0
    for texts in items:
        batch.append(texts)
        characters += sum(map(len, texts))
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def has_text(texts: Iterable[str]) -> bool:
    return bool("".join(texts).strip())


def read_labelled(
    path: Path, task: Task, needs_labels: bool, reading: Reading = GUESSED
) -> Iterator[Labelled]:
    """A row without text, such as a total, comes without its label.

    Rows that need no labels are there to be predicted. They keep their other columns, and none is
    skipped, since each prediction belongs to the row of its number.
    """
    columns, required = [*task.texts, task.label], len(task.texts) + needs_labels
    faults: Counter[str] = Counter()
    first: dict[str, str] = {}

    def note(kind: str, where: str) -> None:
        faults[kind] += 1
        first.setdefault(kind, where)

    on_fault = partial(note, "broken") if task.has_broken_rows and needs_labels else refuse
    table = read_table(path, columns, required, task.header, on_fault, reading, not needs_labels)
    count = 0
    for where, (*cells, label), record in table:
        count += 1
        texts, label = tuple(text or "" for text in cells), (label or "").strip()
        if needs_labels and not label:
            raise InputError(f"{where}: the {task.label} is blank")
        if label == task.no_label:
            note("disputed", where)
            if needs_labels:
                continue
            label = ""
        elif label and not has_text(texts):
            note("blank", where)
            label = ""
        yield Labelled(where, texts, label, None if needs_labels else record)

    if broken := faults["broken"]:
        log.warning(f"skipped {counted(broken, 'broken row')}; the first is {first['broken']}")
    if disputed := faults["disputed"]:
        log.info(f"{path}: not using {counted(disputed, 'row')} whose labellers did not agree")
    if blank := faults["blank"]:
        if needs_labels and 2 * blank > count:
            raise InputError(
                f"{path}: {blank:,} of {counted(count, 'row')} have no {either(task.texts)}; name "
                "the column of the texts in dataset.text_field"
            )
        log.warning(
            f"{first['blank']}: the row has a label but no text, so it is neither trained on nor "
            "scored" + (f"; likewise {blank - 1:,} more" if blank > 1 else "")
        )


def find_labels(rows: Iterable[Labelled]) -> list[str]:
    """The classes, in order. There are none if most labels are numbers and some have fractions.

    It may go through the rows twice.
    """
    counts: Counter[str | float] = Counter()
    spellings: dict[str | float, str] = {}
    for label in filter(None, (row.label for row in rows)):
        counts[meaning := _meaning(label)] += 1
        spellings.setdefault(meaning, label)
    numbers = [key for key in spellings if isinstance(key, float)]
    commas = [key for key in spellings if re.fullmatch(r"-?\d+,\d+", str(key))]
    has_fractions = commas or not all(number.is_integer() for number in numbers)
    if 2 * (len(numbers) + len(commas)) > len(spellings) and has_fractions:
        return []  # a stray "NA" or "2,5" is then an error, and does not make each value a class
    if lone_count := sum(count == 1 for count in counts.values()):
        lone = next(row for row in rows if counts[_meaning(row.label)] == 1)
        if lone_count > max(_FEW_LABELS, counts.total() / 2):
            raise InputError(
                f"{lone.where}: {lone_count:,} of {counts.total():,} rows have a label that no "
                f"other has, such as {lone.label!r}, so these are no classes; name another "
                "dataset.label_field, set Model.num_classes: 1 to predict a number, or list the "
                "classes in Model.labels"
            )
        log.warning(f"{lone.where}: no other row has the label {lone.label!r}; is it misspelt?")
    words = spellings.keys() - numbers
    if words and not (len(numbers) > 1 and words <= _MISSING):  # such a gap is then an error
        return [spellings[key] for key in sorted(spellings, key=str)]
    return [str(int(number)) for number in sorted(numbers)]


def has_placeholders(rows: Iterable[Labelled], labels: Sequence[str]) -> bool:
    """The hub's data sets give -1 to a row whose label is kept secret."""
    if labels:
        return -1 not in map(_meaning, labels)
    return all(_meaning(row.label) == -1 for row in rows if row.label)


def without_placeholders(rows: Iterable[Labelled]) -> Iterator[Labelled]:
    marks: Counter[bool] = Counter()
    for row in rows:
        marks[is_marked := _meaning(row.label) == -1] += 1
        yield row._replace(label="") if is_marked else row
    if marked := marks[True]:
        log.info(f"{marked:,} of {marks.total():,} rows have the label -1, and count as unlabelled")


def to_examples(
    rows: Iterable[Labelled], labels: Sequence[str], encoder: TextEncoder
) -> Iterator[Example]:
    """A target is a class's number, a value where there are no `labels`, or NaN for unknown."""
    classes = {_meaning(label): float(number) for number, label in enumerate(labels)}

    def target(row: Labelled) -> float:
        meaning = _meaning(row.label)
        value = classes.get(meaning) if labels else meaning
        if not row.label or isinstance(value, float):
            return value if isinstance(value, float) else math.nan
        wanted = either(labels[:_FEW_LABELS]) if labels else "a number, such as 2.5"
        raise InputError(f"{row.where}: the label is {row.label!r}, but should be {wanted}")

    ahead, behind = tee((row.texts, target(row)) for row in rows)
    inputs = encoder.inputs(texts for texts, _ in ahead)
    for tokens, (_, value) in zip(inputs, behind, strict=True):
        yield Example(tokens, np.array([len(tokens) - 1], np.int32), np.array([value], np.float32))


@lru_cache(4096)
def _meaning(label: str) -> str | float:
    """Equal for `1` and `1.0`, for `Yes` and `yes`, and for each way to write an accent."""
    label = unicodedata.normalize("NFKC", label)
    with suppress(ValueError):
        if "_" not in label and abs(number := float(label)) < 1e38:
            return number
    return label.strip().casefold()
