"""The checkpoints of one run, in `<output_dir>/checkpoints`, and which to resume and to prune.

Only rank 0 looks into the folder. It leaves alone whatever fleetx did not write there.
"""

import os
import re
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from fleetx.checkpoint.manifest import FILE_NAME, DamagedError, Manifest, is_manifest, read_manifest
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.writer import PARTIAL
from fleetx.common.console import log
from fleetx.common.errors import InputError, explain_os_error
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control.plane import ControlPlane

_BEST = ":best"
_NAME = re.compile(r"step_([0-9]+)")
_TENSOR_FILE = re.compile(r"(model|optimizer)-\d{5,}-\d{3,}\.safetensors")
_LEFTOVER = re.compile(rf"\.(step_\d{{8,}}(\.[0-9a-f]{{8}})?|old_\d+){re.escape(PARTIAL)}")


class CheckpointManager:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: list[Path] = []  # that `newest` passed over
        self._spared: set[Path] = set()  # by `prune`, which warns of each only once

    @classmethod
    def of_output(cls, output_dir: Path) -> "CheckpointManager":
        return cls(output_dir / "checkpoints")

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08}"

    def paths(self) -> dict[int, Path]:
        """By step, oldest first."""
        return {step: path for step, path in self._numbered() if _is_checkpoint(path)}

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Those that can be read, newest first. The other files are unchecked."""
        for path in reversed(self.paths().values()):
            with suppress(DamagedError):
                yield path, read_manifest(path)

    def newest(self, control: ControlPlane, with_optimizer: bool = True) -> Checkpoint | None:
        """The newest whole checkpoint, on all ranks. It is an error if all are damaged.

        A resume makes up for the steps of a damaged one. A reader of weights alone cannot.
        """
        names = control.on_first(
            "the search for checkpoints", lambda: [path.name for path in self.paths().values()]
        )
        faults = []
        for name in reversed(names):
            try:
                checkpoint = Checkpoint(self.folder / name, control, with_optimizer)
            except DamagedError as error:
                faults.append(error)
                self._damaged.append(self.folder / name)
                continue
            if faults and not with_optimizer:
                raise InputError(f"{faults[0]}. To take older weights, name {checkpoint.folder}")
            for fault in faults:
                log.warning(f"{fault}; falling back to {name}")
            return checkpoint
        if faults:
            raise InputError(
                f"{faults[0]}, and there is no whole checkpoint before it. Restore a copy, or "
                "train anew in another Engine.save_load.output_dir"
            )
        return None

    def obstacles(self, first_step: int) -> list[Path]:
        """What fleetx did not write, but has the name of a checkpoint that is still to come."""
        return [
            path
            for step, path in self._numbered()
            if step >= first_step and path == self.path(step) and not _is_checkpoint(path)
            if not path.is_dir() or any(path.iterdir())
        ]

    def tidy(self) -> None:
        """Removes what a killed save left, and sets aside the checkpoints found damaged."""
        for path in self._entries():
            if _LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        for path in self._damaged:
            names = (path.with_name(f"damaged_{n}_{path.name}") for n in count(1))
            path.rename(next(name for name in names if not name.exists()))

    def prune(
        self, keep_last: int, kept: Container[int | None], is_own: Callable[[Manifest], bool]
    ) -> None:
        """Deletes all but the newest and those of the `kept` steps, or warns that it cannot."""
        for step, path in list(self.paths().items())[:-keep_last] if keep_last > 0 else ():
            if step in kept or path in self._spared:
                continue
            try:
                if reason := _reason_to_spare(path, is_own):
                    log.warning(f"{path} is not pruned, since {reason}")
                    self._spared.add(path)
                    continue
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                shutil.rmtree(path.rename(path.with_name(f".old_{step}{PARTIAL}")))
            except OSError as error:
                log.warning(f"could not prune {path}: {explain_os_error(error)}")
            heartbeat.beat()

    def _entries(self) -> list[Path]:
        """Unlike glob, it does not take a folder that cannot be read for an empty one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return list(self.folder.iterdir())
        return []

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self._entries())
        return sorted((int(match[1]), path) for match, path in matches if match)


def find_checkpoint(
    path: Path, control: ControlPlane, with_optimizer: bool = True
) -> Checkpoint | None:
    """The checkpoint that `path` is, or the newest of the run that it holds, or `RUN:best`.

    The weights of a run that stopped early are its best.
    """
    if run := run_of_best(path):
        path = run / control.on_first("the search for the best", lambda: _best_within(run))

    def checkpoints_folder() -> str | None:
        if (path / FILE_NAME).exists():
            return None
        return "." if CheckpointManager(path).paths() else "checkpoints"

    if place := control.on_first("the search for a run", checkpoints_folder):
        newest = CheckpointManager(path / place).newest(control, with_optimizer)
        if with_optimizer or not (newest and _has_stopped_early(newest.manifest)):
            return newest
        path /= control.on_first("the search for the best", lambda: _best_within(path))
    return Checkpoint(path, control, with_optimizer)


def is_run(path: Path) -> bool:
    """Whether the weights that `path` stands for may change as training goes on."""
    runs = CheckpointManager(path), CheckpointManager.of_output(path)
    return bool(run_of_best(path)) or any(run.paths() for run in runs)


def run_of_best(path: Path) -> Path | None:
    is_best = path.name.lower().endswith(_BEST) and not path.exists()
    return path.parent / path.name[: -len(_BEST)] if is_best else None


def _has_stopped_early(manifest: Manifest) -> bool:
    patience = manifest.setting("Engine.early_stopping.patience")
    return bool(patience and manifest.state.get("validations_since_best", 0) >= patience)


def _best_within(run: Path) -> str:
    """As the newest readable manifest has it."""
    checkpoints = own if (own := CheckpointManager(run)).paths() else own.of_output(run)
    for _, manifest in checkpoints.manifests():
        if not (best := manifest.state.get("best")):
            raise InputError(f"{run} has had no validation after a step, and so no best checkpoint")
        if not (folder := checkpoints.paths().get(best["step"])):
            raise InputError(f"the best checkpoint of {run}, of step {best['step']}, is gone")
        return str(folder.relative_to(run))
    raise InputError(f"{run} is no run with a checkpoint")


def _reason_to_spare(path: Path, is_own: Callable[[Manifest], bool]) -> str | None:
    if path.is_symlink():
        return "it is a link"
    try:
        manifest = read_manifest(path)
    except InputError as error:
        return str(error)
    if not is_own(manifest):
        return "another run wrote it"
    added = {entry.name for entry in path.iterdir()} - {FILE_NAME, *manifest.files}
    return f"it holds {min(added)}, which fleetx did not write" if added else None


def _is_checkpoint(path: Path) -> bool:
    """Whether fleetx wrote this folder. It may be damaged."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        return any(_TENSOR_FILE.fullmatch(x.name) for x in entries) or is_manifest(path / FILE_NAME)
    return False
