"""Classification and regression, from each text's last token."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.checkpoint.source import TensorSource
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.model_section import LossName
from fleetx.config.schema import Config
from fleetx.data.finetuning import glue, labelled
from fleetx.data.finetuning.dataset import FinetuneData, RowReader
from fleetx.data.finetuning.labelled import Labelled, TextEncoder
from fleetx.data.finetuning.metrics import METRICS, asks_for_regression, choose_objectives
from fleetx.data.finetuning.packing import Examples, PackedBatch, PackedSamples
from fleetx.data.finetuning.predictions import as_lines, write_predictions
from fleetx.data.finetuning.store import Entry
from fleetx.data.readers.formats import Reading
from fleetx.distributed.mappings import context_parallel_slice
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses
from fleetx.models.setup import ModelSetup, set_up
from fleetx.modules.base import TransformerModule
from fleetx.nn.context import PackedContext
from fleetx.ops import to_device

# From outputs[examples, classes] and targets[examples] to each example's loss.
_LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
    "CrossEntropyLoss": lambda x, y: F.cross_entropy(x, y.astype("int64"), reduction="none"),
    "MSELoss": lambda x, y: (x.squeeze(1) - y).square(),
    "L1Loss": lambda x, y: (x.squeeze(1) - y).abs(),
}


class GPTFinetuneModule(TransformerModule):
    def __init__(self, config: Config, layout: Layout, trained: ModelSetup | None = None) -> None:
        """`trained` has the weights to evaluate."""
        setup = trained or set_up(config, layout.control, needs_tokenizer=True)
        self._trains, self._task = trained is None, glue.task_of(config.data.train.dataset)
        self._reader = RowReader(_read, lambda row, _: row.texts if row.label else ())
        self._test_lines = b""
        labels, model = self._find_labels(setup.config), setup.config.model
        # The checkpoints store these, so that later commands need not guess them.
        model = model.replace(
            labels=labels or None, num_classes=len(labels) or 1, lead_in=bool(model.lead_in)
        )
        super().__init__(replace(setup, config=setup.config.replace(model=model)), layout)
        self._losses, self._metrics = choose_objectives(model, self._task.metric)
        self.best_metric = METRICS[self._metrics["eval"]].headline

    def initial_weights(self) -> TensorSource | None:
        if not self.config.model.pretrained:
            log.warning("Model.pretrained is unset, so this classifier starts from random weights")
        return super().initial_weights()

    def build_data(self, split: Split) -> PackedSamples | None:
        data, model = FinetuneData(self.config, split, self._reader), self.config.model
        if not data.files:
            return None

        def make() -> tuple[Examples, dict[str, Any]]:
            rows: Iterable[Labelled] = (row for row in data if row.label or split == "test")
            if split != "train" and labelled.has_placeholders(data, model.labels or []):
                rows = labelled.without_placeholders(rows)
            return self.examples_of(rows, data.length), {}

        def repeated() -> Entry:
            return Entry({"lines": np.frombuffer(as_lines(data, columns), np.uint8)}, {})

        assert self.setup.tokenizer
        what = ["examples", self.setup.tokenizer.checksum, model.labels, model.lead_in]
        samples, _ = data.samples(PackedSamples, what, make)
        if split == "test" and data.dataset.name not in glue.TASKS:
            columns = glue.task_of(data.dataset)
            self._test_lines = data.derived("columns", repeated).arrays["lines"].tobytes()
        return samples

    def examples_of(self, rows: Iterable[Labelled], length: int) -> Examples:
        assert self.setup.tokenizer
        model = self.config.model
        encoder = TextEncoder(self.setup.tokenizer, length, bool(model.lead_in))
        return Examples.of([x] for x in labelled.to_examples(rows, model.labels or [], encoder))

    def step_chunk(self, batch: PackedBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens = context_parallel_slice(batch.tokens[None], self.layout)
        hidden = self.model(tokens, PackedContext.of_examples(batch), chunk, hidden)
        if not self.layout.is_last_chunk(chunk):
            return hidden
        logits, sep = self.model.classify(hidden, batch.scored), self.layout.sep
        mode, targets = "train" if self.model.training else "eval", batch.targets
        counts = ~np.isnan(targets) & (np.arange(len(targets)) % sep.size == sep.rank)
        losses = _LOSSES[self._losses[mode]](logits, to_device(np.nan_to_num(targets)))
        total = (losses * to_device(counts).astype(losses.dtype)).sum()
        rows = paddle.concat([logits.detach(), to_device(targets[:, None])], 1)
        return Losses(total, int(counts.sum()), rows if mode in self._metrics else None)

    def metrics(self, split: Split, predictions: np.ndarray) -> dict[str, float]:
        known = predictions[~np.isnan(predictions[:, -1])]
        metric = METRICS[self._metrics["train" if split == "train" else "eval"]]
        return metric.of(known[:, :-1], known[:, -1]) if len(known) else {}

    def write_predictions(self, folder: Path, predictions: np.ndarray) -> Path:
        dataset = self.config.data.section("test").dataset
        columns = None if dataset.name in glue.TASKS else glue.task_of(dataset)
        labels = self.config.model.labels or []
        lines, outputs = self._test_lines, predictions[:, :-1]
        return write_predictions(folder, outputs, labels, lines, columns, supersedes=self._trains)

    def describe(self) -> dict[str, str]:
        labels = self.config.model.labels or []
        shown = ", ".join(labels[:8]) + (", ..." if len(labels) > 8 else "")
        kind = f"{len(labels)} classes ({shown})" if labels else "regression"
        task = f"{kind}, {self._losses['train']}, best by {self.best_metric}"
        return super().describe() | {"task": task}

    def _find_labels(self, config: Config) -> list[str]:
        """From the keys, or else the task, or else the training set. Regression has none."""
        model, name = config.model, config.data.train.dataset.name
        if model.labels:
            labels = model.labels
        elif name in glue.TASKS:
            labels = list(self._task.labels)
        elif asks_for_regression(model):
            labels = []
        elif not self._trains and not config.data.train.dataset.input_dir:
            labels = [str(number) for number in range(model.num_classes or 0)]
        else:
            data = FinetuneData(config, "train", self._reader)
            found = data.derived("labels", lambda: Entry({}, {"all": labelled.find_labels(data)}))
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
    return labelled.read_labelled(path, glue.task_of(dataset), not is_test, Reading.of(dataset))
