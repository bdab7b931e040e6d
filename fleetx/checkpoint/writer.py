"""Writes a checkpoint from all ranks. It appears under its name whole, or not at all."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fleetx.checkpoint.manifest import FILE_NAME, Manifest, Sizes, piece_key, write_manifest
from fleetx.checkpoint.reader import OPTIMIZER_FILES
from fleetx.common.errors import InputError, first_line
from fleetx.common.files import describe_file, naming, sync
from fleetx.common.hashing import key_of
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard

PARTIAL = ".partial"
_FILE_VALUES = 1 << 27  # bounds the host memory that a GPU's tensors take on their way

Stored = list[tuple[Shard, Callable[[], np.ndarray]]]  # each piece, and the function that reads it


@dataclass(frozen=True)
class Contents:
    """This rank's pieces, none of which another rank writes, and what rank 0 adds."""

    weights: Stored
    optimizer: Stored
    state: dict[str, Any]
    config: dict[str, Any]
    assets: Mapping[str, str | bytes]  # names and contents of further files


def write_checkpoint(
    folder: Path,
    contents: Contents,
    control: ControlPlane,
    before: Callable[[], None] = lambda: None,
) -> None:
    """Rank 0 calls `before` ahead of the first write, and again before the checkpoint counts."""
    save, name = _Save(folder, contents, control.rank, before), f"the save of {folder.name}"
    lane = f"save in {folder.parent.name}"  # another series may be written meanwhile
    try:
        save.scratch = folder.with_name(control.on_first(name, save.make_scratch, lane))
        tellers = control.decide(f"{name}'s files", save.write_pieces, save.collect_pieces, lane)
        control.decide(f"{name}'s manifest", lambda: save.tell_names(tellers), save.publish, lane)
    except InputError as error:
        raise InputError(
            f"could not save {folder}: {error}; the earlier checkpoints are intact"
        ) from None
    finally:
        if control.rank == 0:
            shutil.rmtree(save.scratch, ignore_errors=True)


def save_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        raise InputError(f"{path}: {first_line(error)}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private


class _Save:
    """The steps of one save, in order.

    Many ranks hold pieces of the same tensors. So each reports only a hash of their names, and
    rank 0 then asks one rank for each list of names.
    """

    def __init__(
        self, folder: Path, contents: Contents, rank: int, before: Callable[[], None]
    ) -> None:
        self._folder, self._contents, self._rank, self._before = folder, contents, rank, before
        # A rank of an earlier job may still be writing, so no two saves share a folder.
        self.scratch = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}{PARTIAL}")
        self._shapes: dict[str, Sizes] = {}
        self._names: dict[str, list[str]] = {}  # by their hash
        self._files: dict[str, Any] = {}  # on rank 0, of all ranks
        self._pieces: dict[str, list[Any]] = {}  # likewise, by the hash of their tensors' names

    def make_scratch(self) -> str:
        self._before()
        self.scratch.parent.mkdir(exist_ok=True)
        self.scratch.mkdir()
        return self.scratch.name

    def write_pieces(self) -> dict[str, Any]:
        files, contents = {}, self._contents
        pieces: list[tuple[str, dict[str, Any]]] = []
        for kind, stored in (("model", contents.weights), (OPTIMIZER_FILES, contents.optimizer)):
            for number, part in enumerate(_file_parts(stored)):
                path = self.scratch / f"{kind}-{self._rank:05}-{number:03}.safetensors"
                save_arrays({piece_key(x): np.asarray(read(), order="C") for x, read in part}, path)
                files[path.name] = _seal(path)
                pieces += self._describe(path.name, [shard for shard, _ in part])
        return {"files": files, "pieces": pieces}

    def _describe(self, file: str, shards: list[Shard]) -> Iterator[tuple[str, dict[str, Any]]]:
        alike: dict[tuple[Sizes, Sizes, Sizes], list[str]] = {}
        for shard in shards:
            self._shapes[shard.name] = shard.global_shape
            alike.setdefault((shard.global_shape, shard.offset, shard.shape), []).append(shard.name)
        for (_, offset, shape), names in alike.items():
            self._names[key := f"{key_of(*names):x}"] = names
            yield key, {"file": file, "offset": offset, "shape": shape}

    def collect_pieces(self, ranks: list[Any]) -> dict[str, int]:
        """Returns the rank that is to tell each list of names."""
        tellers: dict[str, int] = {}
        for rank, own in enumerate(ranks):
            self._files |= own["files"]
            for key, piece in own["pieces"]:
                tellers.setdefault(key, rank)
                self._pieces.setdefault(key, []).append(piece)
        return tellers

    def tell_names(self, tellers: dict[str, int]) -> dict[str, Any]:
        lists = {key: names for key, names in self._names.items() if tellers[key] == self._rank}
        told = {name for names in lists.values() for name in names}
        return {"names": lists, "shapes": {x: s for x, s in self._shapes.items() if x in told}}

    def publish(self, ranks: list[Any]) -> None:
        scratch, contents, files = self.scratch, self._contents, self._files
        self._before()
        if unseen := [name for name in files if not (scratch / name).exists()]:
            raise InputError(
                f"rank 0 cannot see {unseen[0]}; all hosts must share the output folder"
            )
        for name, content in contents.assets.items():
            with naming(path := scratch / name):
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            files[name] = _seal(path)
        names = {key: names for own in ranks for key, names in own["names"].items()}
        manifest = {
            "state": contents.state,
            "config": contents.config,
            "files": files,
            "shapes": {name: shape for own in ranks for name, shape in own["shapes"].items()},
            "groups": [{"names": names[key], "pieces": x} for key, x in self._pieces.items()],
        }
        write_manifest(scratch, Manifest.model_validate(manifest))
        sync(scratch / FILE_NAME)
        sync(scratch)
        scratch.rename(self._folder)
        sync(self._folder.parent)


def _file_parts(stored: Stored) -> Iterator[Stored]:
    part: Stored = []
    size = 0
    for shard, read in stored:
        if part and size + shard.size > _FILE_VALUES:
            yield part
            part, size = [], 0
        if shard.size:
            part.append((shard, read))
            size += shard.size
    if part:
        yield part


def _seal(path: Path) -> dict[str, int]:
    heartbeat.beat()
    sync(path)
    return describe_file(path).model_dump()
