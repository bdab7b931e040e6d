"""Saves a run's checkpoints, in the background where training has more to do."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fleetx.checkpoint.manifest import Manifest
from fleetx.checkpoint.writer import Contents, Stored, write_checkpoint
from fleetx.common.console import log
from fleetx.common.files import sync
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import in_units, rank_memory, thread_count
from fleetx.engine.evaluation import discard_initial_passes
from fleetx.engine.output import METRICS, OutputFolder
from fleetx.engine.resume import RunState, without_data
from fleetx.engine.schedule import TrainingSchedule
from fleetx.engine.train_step import TrainStep

_ROOM = 1.25  # a snapshot must leave some memory free
_SLOW_DISK = 200e6  # bytes per second


class Saver:
    def __init__(
        self,
        train_step: TrainStep,
        folder: OutputFolder,
        schedule: TrainingSchedule,
        on_failure: Callable[[], None],
        on_saved: Callable[[int, Path], None],
    ) -> None:
        """`on_failure` is called when a background save fails. `wait` then raises the error."""
        self._train_step, self._control = train_step, train_step.layout.control
        self._folder, self._checkpoints = folder, schedule.checkpoints
        self._config = train_step.module.config.engine.save_load
        self._on_failure, self._on_saved, self._longest = on_failure, on_saved, 0.0
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        # Of the newest checkpoint, which may still be on its way.
        self._step = schedule.start.step if schedule.start_is_saved else None

    def save(self, state: RunState, training_goes_on: bool) -> None:
        """All ranks call this. It uses no collective, so any thread may make the last save."""
        started = time.perf_counter()
        self.wait()
        if self._step == state.step:
            return
        self._step, train_step, module = state.step, self._train_step, self._train_step.module
        heartbeat.begin(f"the save of step {state.step}")
        train_step.record_in(state)
        state = state.model_copy(deep=True)
        contents = Contents(
            *train_step.own_tensors(), state.model_dump(), module.config.as_dict(), module.assets()
        )
        if training_goes_on and self._config.background and self._has_room:
            weights, optimizer = _snapshot(contents.weights), _snapshot(contents.optimizer)
            contents = replace(contents, weights=weights, optimizer=optimizer)
            note = f"; training waited {time.perf_counter() - started:.2f} s"
            write = partial(self._write_in_background, state, contents, started, note)
            self._thread = threading.Thread(target=write, name="save", daemon=True)
            self._thread.start()
        else:
            self._write(state, contents, started)

    def last_before(self, step: int) -> Path | None:
        """The newest checkpoint from before that step. All ranks call this."""
        self.wait()
        saved = self._control.on_first("the stop", lambda: list(self._checkpoints.paths()))
        return next((self._checkpoints.path(n) for n in reversed(saved) if n < step), None)

    def expected_seconds(self) -> float:
        """Of the next save: the longest so far, or else what a slow disk would take."""
        return self._longest or self._train_step.checkpoint_bytes / _SLOW_DISK

    def wait(self) -> None:
        if self._thread:
            heartbeat.activity = f"the save of step {self._step}"
            self._thread.join()
        if self._error:
            raise self._error

    @cached_property
    def _has_room(self) -> bool:
        """On all ranks. Asked once, since the allocator keeps the first snapshot's memory."""
        own = [self._train_step.own_checkpoint_bytes, rank_memory()]
        needed, free = self._control.decide(
            "the check of the room for a snapshot",
            lambda: own,
            lambda ranks: max(ranks, key=lambda rank: _ROOM * rank[0] - rank[1]),
        )
        if _ROOM * needed > free:
            log.warning(
                f"a snapshot of {in_units(needed)} would crowd the {in_units(free)} of free "
                "memory, so training waits for each save"
            )
        return bool(_ROOM * needed <= free)

    def _write_in_background(
        self, state: RunState, contents: Contents, started: float, note: str
    ) -> None:
        try:
            self._write(state, contents, started, note)
        except Exception as error:
            self._error = error
            self._on_failure()

    def _write(self, state: RunState, contents: Contents, started: float, note: str = "") -> None:
        path = self._checkpoints.path(state.step)
        write_checkpoint(path, contents, self._control, self._before_writing)
        # While updates fail, the way back may be an older checkpoint.
        if self._control.rank == 0 and not state.skipped_in_a_row:
            self._prune(state)
        self._longest = max(self._longest, seconds := time.perf_counter() - started)
        log.info(f"saved {path} in {seconds:.2f} s{note}")
        self._on_saved(state.step, path)

    def _before_writing(self) -> None:
        """A checkpoint must not reach the disk before the reports of its steps."""
        sync(self._folder.require_own() / METRICS)

    def _prune(self, state: RunState) -> None:
        def is_own(manifest: Manifest) -> bool:
            self._folder.require_own()
            return without_data(manifest.state.get("identity", {})) == without_data(state.identity)

        discard_initial_passes(self._folder)
        best = state.best.step if state.best else None
        kept = [best, state.last_stable_step, *state.earlier_stable_steps]
        self._checkpoints.prune(self._config.keep_last, kept, is_own)


def _snapshot(stored: Stored) -> Stored:
    """Paddle's tensors are read on this thread, and their memory is copied on all."""
    with ThreadPoolExecutor(thread_count()) as pool:
        copies = [(shard, pool.submit(_own_copy, read())) for shard, read in stored]
    return [(shard, copy.result) for shard, copy in copies]


def _own_copy(values: np.ndarray) -> np.ndarray:
    """A GPU's values have been copied already."""
    heartbeat.beat()
    is_copy = isinstance(values.base, np.ndarray) and values.base.flags.owndata
    return values if is_copy else values.copy()
