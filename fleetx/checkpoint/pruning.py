"""Deletes a run's older checkpoints, and keeps the newest `keep_last` and those of marked steps."""

import shutil
from collections.abc import Callable, Container
from pathlib import Path

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import FILE_NAME, Manifest, read_manifest
from fleetx.checkpoint.writer import PARTIAL
from fleetx.common.console import log
from fleetx.common.errors import InputError, explain_os_error
from fleetx.common.heartbeat import heartbeat


class Pruner:
    def __init__(self, checkpoints: CheckpointManager, keep_last: int) -> None:
        self._checkpoints, self._keep_last = checkpoints, keep_last
        self._spared: set[Path] = set()  # each gets only one warning

    def prune(self, kept: Container[int | None], is_own: Callable[[Manifest], bool]) -> None:
        """A checkpoint that cannot be pruned gets a warning, and stays."""
        if self._keep_last <= 0:
            return
        older = list(self._checkpoints.paths().items())[: -self._keep_last]
        for step, path in older:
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
