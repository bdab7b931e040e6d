"""Classification and regression."""

from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.config.schema import Config
from fleetx.data import glue, labelled
from fleetx.data.labelled import TextEncoder
from fleetx.data.packing import PackedBatch, PackedSamples
from fleetx.data.predictions import write_predictions
from fleetx.distributed.layout import Layout
from fleetx.engine.module import Losses
from fleetx.modules.finetune_data import FinetuneData
from fleetx.modules.gpt_setup import GPTSetup
from fleetx.modules.gpt_training import GPTTraining
from fleetx.modules.objectives import LOSSES, METRICS, asks_for_regression, choose_objectives
from fleetx.ops import to_device


class GPTFinetuneModule(GPTTraining):
    """Reads each text's last token."""

    def __init__(self, config: Config, layout: Layout, setup: GPTSetup | None = None) -> None:
        super().__init__(config, layout, setup)
        self._rows: dict[Split, list[labelled.Labelled]] = {}
        self._task = glue.task_of(config.data.train.dataset)
        self._settle_classes()
        config.model.lead_in = bool(config.model.lead_in)  # so that the checkpoints tell
        self._losses, self._metrics = choose_objectives(config.model, self._task.metric)
        self.best_metric = METRICS[self._metrics["eval"]].headline
        if not config.model.pretrained:
            log.warning("Model.pretrained is blank, so this classifier starts from random weights")

    def build_data(self, split: Split) -> PackedSamples | None:
        data, labels = FinetuneData(self.config, split), self.config.model.labels or []
        if not (rows := self._read(data)):
            return None
        encoder = TextEncoder(self.setup.tokenizer(), data.length, bool(self.config.model.lead_in))
        examples = labelled.to_examples(rows, labels, encoder)
        samples = data.samples([[example] for example in examples], self.layout)
        if split == "train":
            self.sample_length = self.sequence_length = samples.tokens_per_sample
        return samples

    def step_chunk(self, batch: PackedBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        hidden = self.model(self.model.embed_packed(batch) if chunk == 0 else hidden, chunk, batch)
        if chunk < self.layout.chunk_count - 1:
            return hidden
        logits, sep = self.model.classify(hidden, batch.scored), self.layout.sep
        mode, targets = "train" if self.model.training else "eval", batch.targets
        counts = ~np.isnan(targets) & (np.arange(len(targets)) % sep.size == sep.rank)
        losses = LOSSES[self._losses[mode]](logits, to_device(np.nan_to_num(targets)))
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
        rows, outputs = self._rows["test"], predictions[:, :-1]
        return write_predictions(folder, outputs, labels, rows, columns, supersedes=self.trains)

    def describe(self) -> dict[str, str]:
        labels = self.config.model.labels or []
        shown = ", ".join(labels[:8]) + ", ..." * (len(labels) > 8)
        kind = f"{len(labels)} classes ({shown})" if labels else "regression"
        task = f"{kind}, {self._losses['train']}, best by {self.best_metric}"
        return super().describe() | {"task": task}

    def _read(self, data: FinetuneData) -> list[labelled.Labelled]:
        def read(needs_labels: bool, path: Path, dataset: DatasetConfig) -> list[labelled.Labelled]:
            return labelled.read_labelled(path, glue.task_of(dataset), needs_labels)

        if data.split not in self._rows:
            self._rows[data.split] = data.rows(partial(read, data.split != "test"))
        return self._rows[data.split]

    def _settle_classes(self) -> None:
        """The keys come first, then the task, and then the labels of the training set."""
        model, name = self.config.model, self.config.data.train.dataset.name
        if model.labels:
            labels = model.labels
        elif name in glue.TASKS:
            labels = list(self._task.labels)
        elif asks_for_regression(model):
            labels = []
        else:
            data = FinetuneData(self.config, "train")
            labels = labelled.find_labels(self._read(data))
            numbers = [str(number) for number in range(min(model.num_classes or 0, 1 << 20))]
            labels = numbers if labels and set(labels) <= set(numbers) else labels
            if len(labels) == 1:
                raise InputError(f"{data.name}: every training label is {labels[0]!r}")
        if model.num_classes not in (None, len(labels) or 1):
            found = f"{len(labels)} classes" if labels else "one value to predict"
            raise InputError(
                f"Model.num_classes is {model.num_classes}, but {name} has {found}; leave it "
                "blank, or list the classes in Model.labels"
            )
        model.labels, model.num_classes = labels or None, len(labels) or 1
