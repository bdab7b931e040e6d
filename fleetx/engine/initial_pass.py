"""The pass before the first step, for `Module.use_initial_weights`.

It may take longer than a job may run, and there is no checkpoint yet. So its predictions go to a
file as they come, from which the next start goes on.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from fleetx.common.console import log, progress_bar
from fleetx.common.files import naming
from fleetx.common.hashing import key_of
from fleetx.config.batches import batch_sizes
from fleetx.data.samples import Samples
from fleetx.engine.evaluation import predict
from fleetx.engine.local_model import LocalModel
from fleetx.engine.output import OutputFolder
from fleetx.engine.preemption import PreemptionHandler

_FILE = ".initial-pass-{}.jsonl"
_PHASE = "the pass with the initial weights"
_BATCHES_PER_LINE = 4  # about the time of a training step, which is what a stop may lose


class InitialPassStoppedError(Exception):
    def __init__(self, signal: int) -> None:
        self.signal = signal


class InitialPass:
    def __init__(
        self,
        model: LocalModel,
        folder: OutputFolder,
        time_limit: Callable[[PreemptionHandler], AbstractContextManager[None]],
    ) -> None:
        self._model, self._folder, self._time_limit = model, folder, time_limit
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
            with PreemptionHandler(self._control) as preemption, self._time_limit(preemption):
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
