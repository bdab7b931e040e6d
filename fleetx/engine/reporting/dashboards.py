"""Feeds whatever shows a run's reports: first the run so far, and then each new one.

Each start shows the run anew, so that no step appears twice.
"""

import math
import os
import shutil
import struct
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from visualdl.component.base_component import scalar

from fleetx.common.console import log
from fleetx.common.errors import RankLostError, first_line
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.engine.output import OutputFolder
from fleetx.engine.reporting.curves import Curves
from fleetx.engine.reporting.records import Record
from fleetx.engine.resume import RunState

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
        state: RunState,
        history: Callable[[], Iterable[Record]],
        is_resumed: bool,
    ) -> None:
        kinds: dict[str, Callable[[OutputFolder], Dashboard]] = {"VisualDL": VisualDL}
        if config.engine.tensorboard.enable:
            kinds["TensorBoard"] = TensorBoard
        if config.engine.wandb.enable:
            kinds["Weights & Biases"] = partial(WeightsAndBiases, config, is_resumed)
        if config.engine.swanlab.enable:
            kinds["SwanLab"] = partial(SwanLab, config)
        kinds["curves.png"] = partial(Curves, state)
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


class VisualDL:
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


class TensorBoard:
    def __init__(self, folder: OutputFolder) -> None:
        from tensorboardX import SummaryWriter

        # A new name each time, since a running TensorBoard reads on from where it was in a file.
        for path in folder.path.glob("tensorboard/events.out.tfevents.*.fleetx"):
            path.unlink()
        place, suffix = str(folder.path / "tensorboard"), f".{uuid.uuid4().hex[:8]}.fleetx"
        self._writer = SummaryWriter(place, flush_secs=5, filename_suffix=suffix)

    def show(self, record: Record) -> None:
        for name, value in _scalars(record).items():
            self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, config: Config, is_resumed: bool, folder: OutputFolder) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # else it calls home, also offline
        import wandb

        keys, note = config.engine.wandb, folder.path / "wandb/fleetx-run-id"
        if not (is_resumed and note.exists()):
            note.parent.mkdir(exist_ok=True)
            note.write_text(uuid.uuid4().hex[:12])
        run_id = note.read_text().strip()
        earlier = [x for x in note.parent.glob("offline-run-*") if x.name.endswith(f"-{run_id}")]
        for path in earlier if keys.mode == "offline" else ():  # the new one repeats them
            shutil.rmtree(path)
        start = partial(
            wandb.init,
            project=keys.project,
            name=folder.path.resolve().name,
            id=run_id,
            config=config.as_dict(),
            dir=folder.path,
            mode=keys.mode,
            resume="allow" if keys.mode == "online" else None,
            reinit="create_new",  # the user's program may have a run of its own
            settings=wandb.Settings(console="off", silent=keys.mode == "offline"),
        )
        self._run = _off_the_main_thread(start)
        self._first_step = self._run.step  # the server takes no earlier one again

    def show(self, record: Record) -> None:
        if record["step"] >= self._first_step:
            self._run.log(_scalars(record), step=record["step"])

    def close(self) -> None:
        self._run.finish()


class SwanLab:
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
        self._run = _off_the_main_thread(start)

    def show(self, record: Record) -> None:
        self._run.log(_scalars(record), step=record["step"])

    def close(self) -> None:
        with redirect_stdout(sys.stderr):
            self._run.finish()


def _off_the_main_thread(start: Callable[[], Any]) -> Any:
    """There a library would take Ctrl-C for itself, and no checkpoint would be saved."""
    with redirect_stdout(sys.stderr), ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(start).result()
