"""Other programs' dashboards. Each start shows the run anew, so that no step appears twice."""

import math
import os
import shutil
import struct
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from visualdl.component.base_component import scalar

from fleetx.config import Config
from fleetx.engine.output import OutputFolder
from fleetx.engine.reporting.records import Record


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
