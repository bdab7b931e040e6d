"""Validation and the test pass."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from fleetx.common.console import log, progress_bar
from fleetx.common.heartbeat import heartbeat
from fleetx.config.batches import batch_sizes
from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.engine.forward_backward import read_batches
from fleetx.engine.local_model import LocalModel
from fleetx.engine.metrics import Metrics, module_metrics, reduce_ranks


def evaluated_count(config: Config, split: Split, samples: Samples) -> int:
    """An evaluation scores this many samples from the start, each once."""
    limit = config.engine.eval_iters if split == "eval" else config.engine.test_iters
    return (
        len(samples) if limit < 0 else min(len(samples), limit * batch_sizes(config, split).whole)
    )


def evaluate(
    model: LocalModel,
    split: Split,
    samples: Samples,
    on_progress: Callable[[float], None],
    phase: str,
    folder: Callable[[], Path] | None = None,
) -> dict[str, Any]:
    """The loss and the module's metrics. The test pass also writes its predictions in `folder`."""
    module, config, control = model.module, model.module.config, model.layout.control
    count = evaluated_count(config, split, samples)
    results, rows = _forward_only(model, split, samples, range(count), on_progress, phase)
    results = module.summarize(results)
    if not rows:
        return results
    predictions = np.array(rows)

    def write() -> None:
        if path := module.write_predictions(
            folder() if folder else config.output_folder, predictions
        ):
            log.info(f"wrote {len(predictions):,} predictions to {path}")

    if split == "test":
        control.on_first("the writing of the predictions", write)
    return results | module_metrics(module, split, predictions)


def predict_initially(model: LocalModel, samples: Samples) -> np.ndarray:
    """For `Module.use_initial_weights`."""
    model.initialize()
    with progress_bar("scoring") as on_progress:
        phase = "the pass with the initial weights"
        return np.array(
            _forward_only(model, "train", samples, range(len(samples)), on_progress, phase)[1]
        )


def predict(model: LocalModel, samples: Samples, positions: range, phase: str) -> list[list[float]]:
    """The module's predictions for these samples, on all ranks."""
    return _forward_only(model, "train", samples, positions, lambda _: None, phase)[1]


@paddle.no_grad()
def _forward_only(
    model: LocalModel,
    split: Split,
    samples: Samples,
    positions: range,
    on_progress: Callable[[float], None],
    phase: str,
) -> tuple[dict[str, Any], list[Any]]:
    """The mean loss with the module's terms, and the predictions."""
    module, control = model.module, model.layout.control
    size = batch_sizes(module.config, split).whole
    batches = (positions[first : first + size] for first in range(0, len(positions), size))
    heartbeat.begin(phase)
    control.barrier(phase)  # so that no collective below pairs up with another phase's

    prepares = split != "train"  # predictions are of the samples as they are
    sums, metrics = paddle.zeros([2], "float64"), Metrics()
    module.model.eval()
    try:
        for batch, micro_batches in read_batches(module, split, samples, batches, prepares):
            on_progress((batch.start - positions.start) / len(positions))
            of_batch = model.forward_backward.run(micro_batches, None, lambda done: None)
            sums += of_batch.loss_and_count()
            metrics.merge(of_batch)
    finally:
        module.model.train()
    loss, targets = model.layout.world.all_reduce(sums).tolist()
    terms, rows = control.decide(f"the end of {phase}", metrics.as_json, reduce_ranks)
    return {"loss": loss / targets if targets else None, **terms}, rows
