"""The output folder. It belongs to one job at a time, which changes only what its run wrote."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.common.console import log, logging_to
from fleetx.common.errors import InputError, explain_os_error
from fleetx.common.files import head_of, replacing, set_aside, write_keeping
from fleetx.common.locks import stale_lock_advice
from fleetx.common.machine import in_units
from fleetx.config import Config
from fleetx.distributed.control.failures import first_cause
from fleetx.distributed.control.plane import ControlPlane

CONFIG, LOG, METRICS, CURVES = "config.yaml", "train.log", "metrics.jsonl", "curves.png"
_LOCK, _OWNER = ".lock", ".fleetx-job"
_ELSEWHERE = "choose another Engine.save_load.output_dir"

# A file is known as fleetx's by its first bytes. A list of names would outlive the files, and
# the first release kept none.
_LOG_LINE = re.compile(rb"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d] ")
_SETTINGS_TABLE = re.compile(rb"^seed +\d+\noutput +.+\n-{20}", re.MULTILINE)
_FIRST_RECORD = b'{"split": "'
_CONFIG_SECTIONS = re.compile(
    rb"Global:\n( .*\n)+Engine:\n( .*\n)+Model:\n(.*\n)+Profiler:\n( .*\n)+"
)
_COMMENT = re.compile(rb"^ *#", re.MULTILINE)


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    job: str  # its mark in the folder

    def is_own(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return head_of(self.path / _OWNER, 64) == self.job.encode()
        return False

    def require_own(self) -> Path:
        """Call before writing or deleting, since the path may lead to another folder by now."""
        if not self.is_own():
            raise InputError(
                f"{self.path} is no longer this job's folder: it was moved, deleted or taken by "
                "another job. To resume a run that was moved, give its new place as "
                "Engine.save_load.output_dir"
            )
        return self.path

    def record_config(self, config: Config, is_resumed: bool) -> None:
        """Other settings stay under a numbered name, as do the metrics of an abandoned run."""
        text = config.as_yaml().encode()
        path, metrics = self.path / CONFIG, self.path / METRICS
        is_new = not is_resumed and not (path.is_file() and head_of(path) == text)
        if is_new and metrics.is_file() and metrics.stat().st_size:
            log.info(f"an earlier run's metrics are now in {set_aside(metrics)}")
        if (written := write_keeping(path, text, _is_written_config)) != path:
            log.info(f"{path} was edited, so it stays; the settings in use are in {written}")


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"cannot write to Engine.save_load.output_dir ({explain_os_error(error)})"
        ) from None


@contextmanager
def claimed(path: Path, control: ControlPlane) -> Iterator[OutputFolder]:
    """Locks the folder, marks it as this job's, and logs to its train.log."""
    with ExitStack() as stack:

        def claim() -> str:
            require_writable(path)
            refuse_foreign(_foreign_files(path))
            try:
                stack.enter_context(FileLock(path / _LOCK).acquire(timeout=0))
            except Timeout:
                raise InputError(
                    f"another job is using {path}; stop it, or {_ELSEWHERE}. "
                    + stale_lock_advice(path / _LOCK)
                ) from None
            with replacing(path / _OWNER) as mark:
                mark.write_text(job := uuid.uuid4().hex)
            stack.enter_context(logging_to(path / LOG, partial(first_cause, control)))
            return job

        folder = OutputFolder(path, control.on_first("the claim of the output folder", claim))
        control.decide("the check of the output folder", folder.is_own, _require_shared)
        yield folder


def refuse_foreign(paths: list[Path]) -> None:
    if paths:
        names, one = ", ".join(map(str, paths[:4])), len(paths) == 1
        raise InputError(
            f"the run would overwrite {names}, which {'is' if one else 'are'} not from a fleetx "
            f"run in that folder; move {'it' if one else 'them'}, or {_ELSEWHERE}"
        )


def require_space(folder: Path, checkpoint_bytes: int, keep_last: int) -> None:
    free = shutil.disk_usage(folder).free
    sizes = (
        f"{folder} has {in_units(free)} free, and a checkpoint takes {in_units(checkpoint_bytes)}"
    )
    if free < checkpoint_bytes:
        raise InputError(f"{sizes}; make room, or {_ELSEWHERE}")
    most = max(keep_last, 1) + 2  # with the best, and the one being written
    if free < most * checkpoint_bytes:
        log.warning(f"{sizes}, so the disk may fill up; lower Engine.save_load.keep_last")


def _require_shared(sees_the_mark: list[bool]) -> None:
    if not all(sees_the_mark):
        raise InputError(
            f"rank {sees_the_mark.index(False)} does not see the files that rank 0 writes; put "
            "Engine.save_load.output_dir on a file system that all hosts share"
        )


def _foreign_files(folder: Path) -> list[Path]:
    """Those that have the names of a run's files, but are something else."""
    paths = (folder / name for name in (CONFIG, LOG, METRICS, CURVES))
    heads = {x.name: head_of(x) if x.is_file() else b"?" for x in paths if x.exists()}
    holds_a_run = bool(
        _SETTINGS_TABLE.search(heads.get(LOG, b"")) or CheckpointManager.of_output(folder).paths()
    )

    def is_ours(name: str, head: bytes) -> bool:
        if not holds_a_run:  # a start that failed early has left only log lines
            return name == LOG and bool(_LOG_LINE.match(head))
        if name == METRICS:  # a kill may have cut the line, and a crashed host zeroed it
            return _FIRST_RECORD.startswith(head[: len(_FIRST_RECORD)].rstrip(b"\0"))
        # The log is only added to, and an edited configuration is not replaced.
        return name != CURVES or is_picture(head)

    return [folder / name for name, head in heads.items() if head and not is_ours(name, head)]


def is_picture(head: bytes) -> bool:
    """Whether these first bytes may be those of curves that fleetx drew."""
    return b"Matplotlib" in head[:256]


def _is_written_config(head: bytes) -> bool:
    return bool(_CONFIG_SECTIONS.fullmatch(head)) and not _COMMENT.search(head)
