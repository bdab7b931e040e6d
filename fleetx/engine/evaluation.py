"""The passes without gradients: validation, the test pass, and predictions."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from fleetx.common.console import log, progress_bar
from fleetx.common.files import naming
from fleetx.common.hashing import key_of
from fleetx.common.heartbeat import heartbeat
from fleetx.config.data_section import Split
from fleetx.config.parallel import batch_sizes
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.engine.local_model import LocalModel, read_batches
from fleetx.engine.metrics import Metrics, module_metrics, reduce_ranks
from fleetx.engine.output import OutputFolder
from fleetx.engine.preemption import PreemptionHandler

_FILE = ".initial-pass-{}.jsonl"
_PHASE = "the pass with the initial weights"
_BATCHES_PER_LINE = 4  # about the time of a training step, which is what a stop may lose


def evaluated_count(config: Config, split: Split, samples: Samples) -> int:
    """An evaluation scores this many samples from the start, each once."""
    limit = config.engine.eval_iters if split == "eval" else config.engine.test_iters
    most = limit * batch_sizes(config, split).whole
    return len(samples) if limit < 0 else min(len(samples), most)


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
    place = folder or (lambda: config.output_folder)
    results: dict[str, Any] = {"loss": None}
    rows: list[Any] = []
    if module.reports_loss:
        results, rows = _forward_only(model, split, samples, range(count), on_progress, phase)
    results = module.summarize(results) | module.score(split, place, on_progress)
    if not rows:
        return results
    predictions = np.array(rows)

    def write() -> None:
        if path := module.write_predictions(place(), predictions):
            log.info(f"wrote {len(predictions):,} predictions to {path}")

    if split == "test":
        control.on_first("the writing of the predictions", write)
    return results | module_metrics(module, split, predictions)


def predict_initially(model: LocalModel, samples: Samples) -> np.ndarray:
    """For `Module.use_initial_weights`."""
    model.initialize()
    with progress_bar("scoring") as on_progress:
        _, rows = _forward_only(model, "train", samples, range(len(samples)), on_progress, _PHASE)
    return np.array(rows)


def predict(model: LocalModel, samples: Samples, positions: range, phase: str) -> list[list[float]]:
    """The module's predictions for these samples, on all ranks."""
    return _forward_only(model, "train", samples, positions, lambda done: None, phase)[1]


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
            of_batch = model.run_passes(micro_batches, None, lambda done: None)
            sums += of_batch.loss_and_count()
            metrics.merge(of_batch)
            metrics.take_reports(module)
    finally:
        module.model.train()
    loss, targets = model.layout.world.all_reduce(sums).tolist()
    terms, rows = control.decide(f"the end of {phase}", metrics.as_json, reduce_ranks)
    return {"loss": loss / targets if targets else None, **terms}, rows


class InitialPassStoppedError(Exception):
    def __init__(self, signal: int) -> None:
        self.signal = signal


class InitialPass:
    """The pass before the first step, for `Module.use_initial_weights`.

    It may take longer than a job may run, and there is no checkpoint yet. So its predictions go to
    a file as they come, from which the next start goes on.
    """

    def __init__(self, model: LocalModel, folder: OutputFolder, deadline: float | None) -> None:
        self._model, self._folder, self._deadline = model, folder, deadline
        module, self._control = model.module, model.layout.control
        # What decides the initial weights. The assets say which pretrained ones those are.
        self._key = key_of(module.config.model, module.config.global_.seed, dict(module.assets()))

    def __call__(self, samples: Samples) -> np.ndarray:
        """Raises InitialPassStoppedError on all ranks after a signal, or when time is up."""
        path = self._folder.path / _FILE.format(f"{key_of(self._key, samples.identity()):016x}")
        done, rows = self._control.on_first(f"the start of {_PHASE}", partial(_read, path))
        if done:
            log.info(f"an earlier start has scored {done:,} of {len(samples):,}")
        size = _BATCHES_PER_LINE * batch_sizes(self._model.module.config, "train").whole

        def work() -> None:
            self._model.initialize()
            with progress_bar("scoring") as on_progress:
                for start in range(done, len(samples), size):
                    on_progress(start / len(samples))
                    positions = range(start, min(start + size, len(samples)))
                    found = predict(self._model, samples, positions, _PHASE)
                    with preemption.critical_section():
                        rows.extend(found)
                        self._append(path, positions.stop, found)

        if done < len(samples):
            with PreemptionHandler(self._control, self._deadline) as preemption:
                preemption.run(work, save=lambda: None)
            if preemption.signal:
                raise InitialPassStoppedError(preemption.signal)
        return np.array(rows)

    def _append(self, path: Path, done: int, rows: list[list[float]]) -> None:
        if self._control.rank == 0:
            self._folder.require_own()
            with naming(path), path.open("a") as file:
                file.write(json.dumps([done, rows]) + "\n")


def discard_initial_passes(folder: OutputFolder) -> None:
    """For once a checkpoint holds what the module made of them."""
    for path in folder.path.glob(_FILE.format("[0-9a-f]" * 16)):
        path.unlink()


def _read(path: Path) -> tuple[int, list[list[float]]]:
    """The number of samples that are done, and their predictions. A torn end is cut off."""
    done, rows, size = 0, [], 0
    with suppress(FileNotFoundError), path.open("r+b") as file:
        with suppress(ValueError):
            for line in file:
                done, more = json.loads(line[: line.index(b"\n")])
                rows += more
                size += len(line)
        file.truncate(size)
    return done, rows
