"""The passes without gradients: validation, the test pass, and predictions."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from fleetx.common.console import log, progress_bar
from fleetx.common.files import naming
from fleetx.common.hashing import key_of
from fleetx.common.heartbeat import heartbeat
from fleetx.config.data_section import Split
from fleetx.config.parallel import batch_sizes
from fleetx.config.schema import Config
from fleetx.data.samples import Part, Samples
from fleetx.engine.local_model import LocalModel, read_batches
from fleetx.engine.metrics import Metrics, module_metrics, reduce_ranks
from fleetx.engine.output import OutputFolder
from fleetx.engine.preemption import PreemptionHandler

_FILE = ".initial-pass-{}.jsonl"
_PHASE = "the pass with the initial weights"
_BATCHES_PER_LINE = 4  # about the time of a training step, which is what a stop may lose


class _Pass(NamedTuple):
    means: dict[str, Any]  # the loss, and the module's terms
    targets: float
    rows: list[Any]  # the predictions


def evaluated_count(config: Config, split: Split, samples: Samples) -> int:
    """An evaluation scores this many samples, each once. Every part has the limit for itself."""
    limit = config.engine.eval_iters if split == "eval" else config.engine.test_iters
    most = limit * batch_sizes(config, split).whole
    return sum(len(x) if limit < 0 else min(len(x), most) for x in samples.scored_sets())


def scored_data(config: Config, samples: Samples) -> dict[str, Any]:
    """What a validation is measured on."""
    data = samples.identity() | {"scored": evaluated_count(config, "eval", samples)}
    if not samples.source_parts:
        return data
    sources = {part.name: scored_data(config, part.samples) for part in samples.source_parts}
    if None in (weights := [part.weight for part in samples.source_parts]):
        return data | {"sources": sources}
    total = sum(filter(None, weights))
    return data | {"sources": sources, "weights": [round((x or 0) / total, 12) for x in weights]}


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
    place = folder or (lambda: config.output_folder)
    results: dict[str, Any] = {"loss": None}
    rows: list[Any] = []
    by_source: dict[str, Any] = {}
    if module.reports_loss:
        passes = _passes(model, split, samples, on_progress, phase)
        results, rows = (
            _overall(passes, samples.source_parts),
            [row for x in passes for row in x.rows],
        )
        for part, own in zip(samples.source_parts, passes, strict=False):
            scores = module.summarize(dict(own.means))
            scores |= module_metrics(module, split, np.array(own.rows)) if own.rows else {}
            by_source |= of_source(part.name, scores, module.best_metric)
    results = module.summarize(results) | module.score(split, place, on_progress)
    if not rows:
        return results | by_source
    predictions = np.array(rows)

    def write() -> None:
        if path := module.write_predictions(place(), predictions):
            log.info(f"wrote {len(predictions):,} predictions to {path}")

    if split == "test":
        control.on_first("the writing of the predictions", write)
    return results | module_metrics(module, split, predictions) | by_source


def of_source(name: str, scores: dict[str, Any], best_metric: str | None) -> dict[str, Any]:
    """The main scores, as a report names those of one source."""
    main = "loss", "bits_per_byte", best_metric
    return {f"{key}/{name}": x for key, x in scores.items() if key in main or "accuracy" in key}


def _passes(
    model: LocalModel,
    split: Split,
    samples: Samples,
    on_progress: Callable[[float], None],
    phase: str,
) -> list[_Pass]:
    config, passes, done = model.module.config, [], 0
    total = evaluated_count(config, split, samples)

    def show(before: int, count: int, fraction: float) -> None:
        on_progress((before + fraction * count) / total)

    for own in samples.scored_sets():
        count = evaluated_count(config, split, own)
        progress = partial(show, done, count)
        passes.append(_forward_only(model, split, own, range(count), progress, phase))
        done += count
    return passes


def _overall(passes: list[_Pass], parts: Sequence[Part]) -> dict[str, Any]:
    """The means of the parts, by their weights."""
    if len(passes) == 1:
        return dict(passes[0].means)
    means = {}
    for name in dict.fromkeys(name for own in passes for name in own.means):
        known = [
            (own.means[name], part.weight or own.targets)
            for part, own in zip(parts, passes, strict=True)
            if own.means.get(name) is not None
        ]
        total = sum(weight for _, weight in known)
        means[name] = sum(x * weight for x, weight in known) / total if total else None
    return means


def predict_initially(model: LocalModel, samples: Samples) -> np.ndarray:
    """For `Module.use_initial_weights`."""
    model.initialize()
    with progress_bar("scoring") as on_progress:
        found = _forward_only(model, "train", samples, range(len(samples)), on_progress, _PHASE)
    return np.array(found.rows)


def predict(model: LocalModel, samples: Samples, positions: range, phase: str) -> list[list[float]]:
    """The module's predictions for these samples, on all ranks."""
    return _forward_only(model, "train", samples, positions, lambda done: None, phase).rows


@paddle.no_grad()
def _forward_only(
    model: LocalModel,
    split: Split,
    samples: Samples,
    positions: range,
    on_progress: Callable[[float], None],
    phase: str,
) -> _Pass:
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
    return _Pass({"loss": loss / targets if targets else None, **terms}, targets, rows)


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
