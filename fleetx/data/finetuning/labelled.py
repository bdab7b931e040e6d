"""Texts with labels, for classification and regression."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, either
from fleetx.config import Config
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.data.cache import Values
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.dataset import FinetuningDataset
from fleetx.data.finetuning.glue import Task
from fleetx.data.finetuning.metrics import asks_for_regression
from fleetx.data.finetuning.packing import Example, Examples
from fleetx.data.finetuning.split_rows import SplitRows
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.fields import Record, find_name, refuse
from fleetx.data.readers.finding import Found
from fleetx.data.readers.formats import GUESSED, Reading
from fleetx.data.readers.tables import as_cell, read_table
from fleetx.data.tokenizers.base import Ids, Tokenizer, in_batches
from fleetx.distributed.control.plane import ControlPlane

_LEAST_SIZE = 256  # characters; a shorter row costs a tokenizer's batch as much
_FEW_LABELS = 20
_MISSING = {"nan", "na", "n/a", "#n/a", "null"}  # as pandas, R, spreadsheets and SQL write a gap


class Labelled(NamedTuple):
    where: str
    texts: tuple[str, ...]
    label: str  # empty if there is none
    record: Record | None = None  # all of its columns, for the predictions


class LabelledData(FinetuningDataset[Labelled]):
    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        super().__init__(config, tokenizer, control)
        self.task = glue.task_of(config.data.train.dataset)
        self.is_benchmark = self.task.is_glue
        self.test_lines = b""  # the test split's columns, to stand beside its predictions
        labels, model = self._find_labels(), config.model
        # The checkpoints store these, so that later commands need not guess them.
        model = model.replace(
            labels=labels or None, num_classes=len(labels) or 1, lead_in=bool(model.lead_in)
        )
        self.config = config.replace(model=model)

    def sources(self, split: Split) -> list[Found]:
        if self.task.is_glue:
            return glue.find_sources(self.config.data, split)
        return super().sources(split)

    def read(self, file: Path, dataset: DatasetConfig, split: Split) -> Iterator[Labelled]:
        return read_labelled(file, glue.task_of(dataset), split != "test", Reading.of(dataset))

    def texts_of(self, row: Labelled, dataset: DatasetConfig) -> Iterable[str]:
        return row.texts if row.label else ()

    @property
    def cache_key(self) -> list[Any]:
        return [self.tokenizer.checksum, self.config.model.labels, self.config.model.lead_in]

    def encode(self, rows: SplitRows[Labelled]) -> tuple[Examples, Values]:
        kept: Iterable[Labelled] = (row for row in rows if row.label or rows.split == "test")
        is_training_data = rows.split == "train" or rows.is_held_out
        if not is_training_data and _has_placeholders(rows, self.config.model.labels or []):
            kept = _without_placeholders(kept)
        examples = self.examples_of(kept, rows.length)
        if rows.split != "test" or self.task.is_glue:
            return examples, {}
        lines = _as_lines(rows, glue.task_of(rows.dataset))
        return examples, {"lines": np.frombuffer(lines, np.uint8)}

    def take(self, split: Split, facts: Values) -> None:
        if "lines" in facts:
            self.test_lines = facts["lines"].tobytes()

    def joined_facts(self, each: list[Values]) -> Values:
        return {name: np.concatenate([facts[name] for facts in each]) for name in each[0]}

    def examples_of(self, rows: Iterable[Labelled], length: int) -> Examples:
        model = self.config.model
        encoder = TextEncoder(self.tokenizer, length, bool(model.lead_in))
        return Examples.of([x] for x in to_examples(rows, model.labels or [], encoder))

    def _find_labels(self) -> list[str]:
        """From the keys, or else the task, or else the training set. Regression has none."""
        model, dataset = self.config.model, self.config.data.train.dataset
        if model.labels:
            labels = model.labels
        elif self.task.is_glue:
            labels = list(self.task.labels)
        elif asks_for_regression(model):
            labels = []
        elif model.num_classes and not dataset.input_dir:
            labels = [str(number) for number in range(model.num_classes)]
        else:
            rows = SplitRows(self, "train", with_held_out=True)  # one may be alone in its class
            labels = rows.derived("labels", lambda: {"labels": find_labels(rows)})["labels"]
            numbers = [str(number) for number in range(min(model.num_classes or 0, 1 << 20))]
            labels = numbers if labels and set(labels) <= set(numbers) else labels
            if len(labels) == 1:
                raise InputError(f"{rows.name}: every training label is {labels[0]!r}")
        if model.num_classes not in (None, len(labels) or 1):
            kind = f"{len(labels)} classes" if labels else "one value to predict"
            raise InputError(
                f"Model.num_classes is {model.num_classes}, but {dataset.name} has {kind}; leave "
                "it unset, or list the classes in Model.labels"
            )
        return labels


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
        for batch in in_batches(items, lambda texts: max(sum(map(len, texts)), _LEAST_SIZE)):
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
        if cut:
            log.info(f"{cut:,} of {count:,} texts were cut to {self.length} tokens")


def has_text(texts: Iterable[str]) -> bool:
    return bool("".join(texts).strip())


def read_labelled(
    path: Path, task: Task, needs_labels: bool, reading: Reading = GUESSED
) -> Iterator[Labelled]:
    """A row without text, such as a total, comes without its label.

    Rows that need no labels are there to be predicted. They keep their other columns, and none is
    skipped, since each prediction belongs to the row of its number.
    """
    if needs_labels:
        columns = Columns([*task.texts, task.label], keeps_all=False, stand_in=task.header)
    else:
        columns = Columns(task.texts, optional=[task.label], stand_in=task.header)
    broken: list[str] = []  # the faults
    blank: list[str] = []  # the places
    on_fault = broken.append if task.has_broken_rows and needs_labels else refuse
    count = disputed = 0
    for where, (*cells, label), record in read_table(path, columns, reading, on_fault):
        count += 1
        texts, label = tuple(text or "" for text in cells), (label or "").strip()
        if needs_labels and not label:
            raise InputError(f"{where}: the {task.label} is blank")
        if label == task.no_label:
            disputed += 1
            if needs_labels:
                continue
            label = ""
        elif label and not has_text(texts):
            blank.append(where)
            label = ""
        yield Labelled(where, texts, label, None if needs_labels else record)

    if broken:
        log.warning(f"skipped {counted(len(broken), 'broken row')}; the first is {broken[0]}")
    if disputed:
        log.info(f"{path}: not using {counted(disputed, 'row')} whose labellers did not agree")
    if needs_labels and 2 * len(blank) > count:
        raise InputError(
            f"{path}: {len(blank):,} of {counted(count, 'row')} have no {either(task.texts)}; name "
            "the column of the texts in dataset.text_field"
        )
    if blank:
        log.warning(
            f"{blank[0]}: the row has a label but no text, so it is neither trained on nor "
            "scored" + (f"; likewise {len(blank) - 1:,} more" if len(blank) > 1 else "")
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


def _has_placeholders(rows: Iterable[Labelled], labels: Sequence[str]) -> bool:
    """The hub's data sets give -1 to a row whose label is kept secret."""
    if labels:
        return -1 not in map(_meaning, labels)
    return all(_meaning(row.label) == -1 for row in rows if row.label)


def _without_placeholders(rows: Iterable[Labelled]) -> Iterator[Labelled]:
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


def _as_lines(rows: Iterable[Labelled], columns: Task) -> bytearray:
    """What the test pass repeats of each row, as JSON: the texts, the label, and then the rest."""
    lines = bytearray()
    for row in rows:
        rest = {name: as_cell(value) for name, value in (row.record or {}).items()}
        own = {x: rest.pop(find_name(rest, x) or "", "") for x in (*columns.texts, columns.label)}
        lines += json.dumps(own | rest).encode() + b"\n"
    return lines


@lru_cache(4096)
def _meaning(label: str) -> str | float:
    """Equal for `1` and `1.0`, for `Yes` and `yes`, and for each way to write an accent."""
    label = unicodedata.normalize("NFKC", label)
    with suppress(ValueError):
        if "_" not in label and abs(number := float(label)) < 1e38:
            return number
    return label.strip().casefold()
