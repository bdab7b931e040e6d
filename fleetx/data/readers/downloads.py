"""Copies of remote files in the cache. One process makes each, for all that share the cache."""

import filecmp
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from rich.progress import (
    BarColumn,
    DownloadColumn,
    ProgressColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from fleetx.common import hub
from fleetx.common.console import log, progress_bars
from fleetx.common.errors import InputError, counted
from fleetx.common.files import cache_folder, replacing
from fleetx.common.locks import locked
from fleetx.data.readers.listings import remembered, require_network
from fleetx.data.readers.stores import HubStore
from fleetx.data.readers.streams import RemoteFile

_BLOCK_BYTES = 1 << 20


def local_copies(
    files: Sequence[Path], beside: Mapping[Path, Path | None] | None = None
) -> list[Path]:
    """A local file is its own. `beside` gives a file another that must lie in the same folder."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if not remote:
        return list(files)
    others = {x: other for x, other in (beside or {}).items() if isinstance(other, RemoteFile)}
    if isinstance(store := remote[0].store, HubStore):
        return _from_hub(store, [*remote, *others.values()])[: len(remote)]
    targets: dict[RemoteFile, Path] = {}
    for file in remote:
        group = [file, others[file]] if file in others else [file]
        target = cache_folder("downloads").joinpath(_folder_name(group), *_safe_parts(file))
        targets |= {member: target.with_name(member.name) for member in group}
    missing = {file: target for file, target in targets.items() if not target.is_file()}
    _download(missing)
    for file in (x for x in targets if not x.entry.version):
        check = (lambda: True) if file in missing else partial(_renew, file, targets[file])
        remembered(f"whether {targets[file]} is up to date", check)
    return [targets[file] for file in remote]


def byte_columns() -> list[ProgressColumn]:
    return [BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()]


def _from_hub(store: HubStore, files: Sequence[RemoteFile]) -> list[Path]:
    """Into the hub's own cache, which `datasets` shares."""
    if missing := [file for file in files if not store.cached(file.entry)]:
        require_network()
        lock = cache_folder("downloads") / f"{store.commit}.lock"
        with locked(lock, f"to download {store.repository}"):
            names = [store.name_of(file.entry) for file in missing]
            hub.download_data(store.repository, store.commit, names)
    copies = [store.cached(file.entry) for file in files]
    if None in copies:
        raise InputError(f"{files[copies.index(None)]} is not in the cache, and the hub is silent")
    return [copy for copy in copies if copy]


def _download(targets: dict[RemoteFile, Path]) -> None:
    if not targets:
        return
    require_network()
    log.info(f"downloading {counted(len(targets), 'file')} of {next(iter(targets)).store.url}")
    with progress_bars("downloading", *byte_columns()) as bars:
        bar = bars.add_task("", total=sum(file.entry.size or 0 for file in targets) or None)
        for file, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            with _locked(file, target):
                if not target.is_file():
                    _copy(file, target, partial(bars.advance, bar))


def _renew(file: RemoteFile, target: Path) -> bool:
    """Where the server tells no version, only the content shows a change."""
    with _locked(file, target):
        _copy(file, new := target.with_name(f".{target.name}.new"), lambda _: None)
        if not filecmp.cmp(new, target, shallow=False):
            new.replace(target)
        new.unlink(missing_ok=True)
    return True


def _locked(file: RemoteFile, target: Path) -> AbstractContextManager[None]:
    return locked(target.with_name(f".{target.name}.lock"), f"to download {file}")


def _copy(file: RemoteFile, target: Path, on_bytes: Callable[[int], object]) -> None:
    with replacing(target) as new, new.open("wb") as copy, file.stream() as stream:
        while block := stream.read(_BLOCK_BYTES):
            on_bytes(copy.write(block))


def _folder_name(group: Sequence[RemoteFile]) -> str:
    """Each version has its own, so a run keeps the copy that it has opened."""
    stamps = [file.stamp for file in group]
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:16]


def _safe_parts(file: RemoteFile) -> list[str]:
    """Its folders stay, since `dataset.include` may name them."""
    return [part for part in file.parts[1:] if part != ".."]
