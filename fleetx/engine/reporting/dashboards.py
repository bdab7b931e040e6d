"""What shows a run's reports. Each start shows the run anew, so that no step appears twice."""

import math
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any, Protocol

from visualdl.component.base_component import scalar

from fleetx.common.console import log
from fleetx.common.errors import InputError, RankLostError, first_line
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.engine.output import OutputFolder
from fleetx.engine.reporting.curves import Curves
from fleetx.engine.reporting.records import Record

_CLOSING_SECONDS = 120


class Dashboard(Protocol):
    def show(self, record: Record) -> None: ...

    def close(self) -> None: ...


class Dashboards:
    """Feeds them from a thread, so that none can delay a run, or end it with an error."""

    def __init__(
        self, config: Config, folder: OutputFolder, history: Callable[[], Iterable[Record]]
    ) -> None:
        kinds: dict[str, Callable[[OutputFolder], Dashboard]] = {"VisualDL": _VisualDL}
        if config.engine.swanlab.enable:
            if not find_spec("swanlab"):
                raise InputError('Engine.swanlab.enable takes `pip install ".[swanlab]"`')
            kinds["SwanLab"] = partial(_SwanLab, config)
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


def _scalars(record: Record) -> dict[str, float]:
    return {
        f"{record['split']}/{name}": value
        for name, value in record.items()
        if name != "step" and isinstance(value, int | float) and math.isfinite(value)
    }


class _VisualDL:
    """LogWriter reopens its file by name, and would write into a folder that took this one's."""

    def __init__(self, folder: OutputFolder) -> None:
        # Of a folder's logs VisualDL shows the last by name, and its own have a number there.
        (path := folder.path / "visualdl/vdlrecords.fleetx.log").parent.mkdir(exist_ok=True)
        self._file = path.open("wb", buffering=0)

    def show(self, record: Record) -> None:
        milliseconds, frames = round(time.time() * 1000), []
        for name, value in _scalars(record).items():
            tag = name.replace("%", "_percent")  # VisualDL reads % as /
            message = scalar(tag, value, record["step"], milliseconds).SerializeToString()
            frames += [struct.pack("<Q", len(message)), message]
        self._file.write(b"".join(frames))

    def close(self) -> None:
        self._file.close()


class _SwanLab:
    def __init__(self, config: Config, folder: OutputFolder) -> None:
        import swanlab

        keys = config.engine.swanlab
        start = partial(
            swanlab.init,
            project=keys.project,
            name=folder.path.resolve().name,
            config=config.as_dict(),
            log_dir=str(folder.path / "swanlab"),
            mode=keys.mode,
            settings=swanlab.Settings(terminal={"proxy_type": "none"}),
        )
        # On the main thread it would take Ctrl-C for itself, and no checkpoint would be saved.
        with redirect_stdout(sys.stderr), ThreadPoolExecutor(1) as other_thread:
            self._run = other_thread.submit(start).result()

    def show(self, record: Record) -> None:
        self._run.log(_scalars(record), step=record["step"])

    def close(self) -> None:
        with redirect_stdout(sys.stderr):
            self._run.finish()
