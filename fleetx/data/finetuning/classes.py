"""A classifier's samples, and the classes that its rows have."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.dataset import FinetuneData, RowReader
from fleetx.data.finetuning.labelled import (
    Labelled,
    TextEncoder,
    find_labels,
    has_placeholders,
    read_labelled,
    to_examples,
    without_placeholders,
)
from fleetx.data.finetuning.metrics import asks_for_regression
from fleetx.data.finetuning.packing import Examples, PackedSamples
from fleetx.data.finetuning.predictions import as_lines
from fleetx.data.finetuning.store import Entry
from fleetx.data.readers.formats import Reading
from fleetx.data.samples import Dataset
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.plane import ControlPlane


class LabelledData(Dataset):
    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        self.task = glue.task_of(config.data.train.dataset)
        self.test_lines = b""  # the test split's columns, to stand beside its predictions
        self._reader = RowReader(_read, lambda row, _: row.texts if row.label else ())
        labels, model = self._find_labels(config), config.model
        # The checkpoints store these, so that later commands need not guess them.
        model = model.replace(
            labels=labels or None, num_classes=len(labels) or 1, lead_in=bool(model.lead_in)
        )
        super().__init__(config.replace(model=model), tokenizer, control)

    def samples(self, split: Split) -> PackedSamples | None:
        data, model = FinetuneData(self.config, split, self._reader), self.config.model
        if not data.files:
            return None

        def make() -> tuple[Examples, dict[str, Any]]:
            rows: Iterable[Labelled] = (row for row in data if row.label or split == "test")
            if split != "train" and has_placeholders(data, model.labels or []):
                rows = without_placeholders(rows)
            return self.examples_of(rows, data.length), {}

        def repeated() -> Entry:
            return Entry({"lines": np.frombuffer(as_lines(data, columns), np.uint8)}, {})

        assert self._tokenizer
        what = ["examples", self._tokenizer.checksum, model.labels, model.lead_in]
        samples, _ = data.samples(PackedSamples, what, make)
        if split == "test" and data.dataset.name not in glue.TASKS:
            columns = glue.task_of(data.dataset)
            self.test_lines = data.derived("columns", repeated).arrays["lines"].tobytes()
        return samples

    def examples_of(self, rows: Iterable[Labelled], length: int) -> Examples:
        assert self._tokenizer
        model = self.config.model
        encoder = TextEncoder(self._tokenizer, length, bool(model.lead_in))
        return Examples.of([x] for x in to_examples(rows, model.labels or [], encoder))

    def _find_labels(self, config: Config) -> list[str]:
        """From the keys, or else the task, or else the training set. Regression has none."""
        model, name = config.model, config.data.train.dataset.name
        if model.labels:
            labels = model.labels
        elif name in glue.TASKS:
            labels = list(self.task.labels)
        elif asks_for_regression(model):
            labels = []
        elif model.num_classes and not config.data.train.dataset.input_dir:
            labels = [str(number) for number in range(model.num_classes)]
        else:
            data = FinetuneData(config, "train", self._reader)
            found = data.derived("labels", lambda: Entry({}, {"all": find_labels(data)}))
            labels = found.facts["all"]
            numbers = [str(number) for number in range(min(model.num_classes or 0, 1 << 20))]
            labels = numbers if labels and set(labels) <= set(numbers) else labels
            if len(labels) == 1:
                raise InputError(f"{data.name}: every training label is {labels[0]!r}")
        if model.num_classes not in (None, len(labels) or 1):
            kind = f"{len(labels)} classes" if labels else "one value to predict"
            raise InputError(
                f"Model.num_classes is {model.num_classes}, but {name} has {kind}; leave it "
                "unset, or list the classes in Model.labels"
            )
        return labels


def _read(path: Path, dataset: DatasetConfig, is_test: bool) -> Iterator[Labelled]:
    return read_labelled(path, glue.task_of(dataset), not is_test, Reading.of(dataset))
