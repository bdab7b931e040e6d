"""Feeds whatever shows a run's reports: first the run so far, and then each new one."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from fleetx.common.console import log
from fleetx.common.errors import RankLostError, first_line
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.engine.output import OutputFolder
from fleetx.engine.reporting import trackers
from fleetx.engine.reporting.curves import Curves
from fleetx.engine.reporting.records import Record

_CLOSING_SECONDS = 120


class Dashboard(Protocol):
    def show(self, record: Record) -> None: ...

    def close(self) -> None: ...


class Dashboards:
    """Feeds them from a thread, so that none can delay a run, or end it with an error."""

    def __init__(
        self,
        config: Config,
        folder: OutputFolder,
        history: Callable[[], Iterable[Record]],
        is_resumed: bool,
    ) -> None:
        kinds: dict[str, Callable[[OutputFolder], Dashboard]] = {"VisualDL": trackers.VisualDL}
        if config.engine.tensorboard.enable:
            kinds["TensorBoard"] = trackers.TensorBoard
        if config.engine.wandb.enable:
            kinds["Weights & Biases"] = partial(trackers.WeightsAndBiases, config, is_resumed)
        if config.engine.swanlab.enable:
            kinds["SwanLab"] = partial(trackers.SwanLab, config)
        kinds["curves.png"] = Curves
        self._failed: set[str] = set()
        opened = {name: self._guarded(name, kind, folder) for name, kind in kinds.items()}
        self._boards: dict[str, Dashboard] = {name: x for name, x in opened.items() if x}
        self._queue: SimpleQueue[Record | None] = SimpleQueue()
        self._closed = threading.Event()  # unlike a join, a wait for it survives an interruption
        threading.Thread(target=self._feed, args=[history], name="dashboards", daemon=True).start()

    def show(self, record: Record) -> None:
        self._queue.put(record)

    def close(self) -> None:
        self._queue.put(None)
        for _ in range(_CLOSING_SECONDS):
            with suppress(RankLostError):  # a thread left within Matplotlib aborts the exit
                if self._closed.wait(1):
                    return
            heartbeat.beat()  # this wait has its own bound
        log.warning(f"the dashboards did not close within {_CLOSING_SECONDS} seconds")

    def _feed(self, history: Callable[[], Iterable[Record]]) -> None:
        for records in self._guarded("the run's history", history), iter(self._queue.get, None):
            for record in records or ():
                for name, board in self._boards.items():
                    self._guarded(name, board.show, record)
        for name, board in self._boards.items():
            self._guarded(name, board.close)
        self._closed.set()

    def _guarded(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:  # the libraries have no common base for their errors
            if name not in self._failed:
                log.warning(f"{name} failed: {first_line(error)}; metrics.jsonl has every report")
            self._failed.add(name)
            return None
