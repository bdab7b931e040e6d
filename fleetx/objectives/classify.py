"""Classification and regression, from each text's last token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.checkpoint.source import TensorSource
from fleetx.common.console import log
from fleetx.config.data_section import Split
from fleetx.config.objective_sections import LossName
from fleetx.data.finetuning import glue
from fleetx.data.finetuning.labelled import LabelledData
from fleetx.data.finetuning.metrics import METRICS, choose_losses_and_metrics
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.data.finetuning.predictions import write_predictions
from fleetx.engine.module import Losses
from fleetx.objectives.objective import Objective
from fleetx.ops import to_device

# From outputs[examples, classes] and targets[examples] to each example's loss.
_LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
    "CrossEntropyLoss": lambda x, y: F.cross_entropy(x, y.astype("int64"), reduction="none"),
    "MSELoss": lambda x, y: (x.squeeze(1) - y).square(),
    "L1Loss": lambda x, y: (x.squeeze(1) - y).abs(),
}


class Classify(Objective):
    rows = "labelled"
    reads_only_targets = True
    data: LabelledData

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._losses, self._metrics = choose_losses_and_metrics(
            self.config.model, self.data.task.metric
        )
        self.best_metric = METRICS[self._metrics["eval"]].headline

    def initial_weights(self) -> TensorSource | None:
        if not self.config.model.pretrained:
            log.warning("Model.pretrained is unset, so this classifier starts from random weights")
        return super().initial_weights()

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        logits, sep = self.class_logits(batch, hidden), self.layout.sep
        mode, targets = "train" if self.model.training else "eval", batch.targets
        # All context-parallel ranks have all logits, so they take the examples in turn.
        is_counted = ~np.isnan(targets) & (np.arange(len(targets)) % sep.size == sep.rank)
        losses = _LOSSES[self._losses[mode]](logits, to_device(np.nan_to_num(targets)))
        total = (losses * to_device(is_counted).astype(losses.dtype)).sum()
        rows = paddle.concat([logits.detach(), to_device(targets[:, None])], 1)
        return Losses(total, int(is_counted.sum()), rows if mode in self._metrics else None)

    def metrics(self, split: Split, predictions: np.ndarray) -> dict[str, float]:
        known = predictions[~np.isnan(predictions[:, -1])]
        metric = METRICS[self._metrics["train" if split == "train" else "eval"]]
        return metric.of(known[:, :-1], known[:, -1]) if len(known) else {}

    def write_predictions(self, folder: Path, predictions: np.ndarray) -> Path:
        dataset = self.config.data.section("test").dataset
        columns = None if self.data.task.is_glue else glue.task_of(dataset)
        labels = self.config.model.labels or []
        lines, outputs = self.data.test_lines, predictions[:, :-1]
        return write_predictions(folder, outputs, labels, lines, columns, supersedes=self.trains)

    def describe(self) -> dict[str, str]:
        labels = self.config.model.labels or []
        shown = ", ".join(labels[:8]) + (", ..." if len(labels) > 8 else "")
        kind = f"{len(labels)} classes ({shown})" if labels else "regression"
        task = f"{kind}, {self._losses['train']}, best by {self.best_metric}"
        return super().describe() | {"task": task}
