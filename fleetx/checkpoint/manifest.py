"""manifest.json: which file holds which piece of which tensor, and the state of the run."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, NonNegativeInt

from fleetx.common.errors import InputError
from fleetx.common.files import (
    FileEntry,
    FileName,
    head_of,
    naming,
    refuse_newer,
    require_checksum,
    size_of,
    validated,
    with_checksum,
)
from fleetx.config.data_section import with_joined_lists
from fleetx.config.fields import value_at
from fleetx.config.paddlefleetx import translated
from fleetx.distributed.parameters.shard import Shard

FILE_NAME = "manifest.json"
FORMAT = "fleetx-checkpoint"
VERSION = 2
MAX_BYTES = 1 << 30  # version 1 took a quarter of that for 175B on 1,024 ranks

Sizes = tuple[NonNegativeInt, ...]


class DamagedError(InputError):
    """A checkpoint is not as it was written. An older one may serve instead."""


class Piece(BaseModel):
    file: FileName
    offset: Sizes
    shape: Sizes

    def of(self, name: str, global_shape: Sizes) -> Shard:
        return Shard(name, global_shape, self.offset, self.shape)


class TensorGroup(BaseModel):
    """Tensors of one shape, each of which has a piece at these places.

    A rank divides every block's weights alike, so the manifest does not grow with blocks x ranks.
    """

    names: list[str]
    pieces: list[Piece]


def piece_key(shard: Shard) -> str:
    """Its name within a file."""
    if shard.shape == shard.global_shape:
        return shard.name
    return f"{shard.name}@{','.join(map(str, shard.offset))}"


class Manifest(BaseModel):
    state: dict[str, Any]
    config: Annotated[dict[str, Any], AfterValidator(translated), AfterValidator(with_joined_lists)]
    files: dict[FileName, FileEntry]
    shapes: dict[str, Sizes]
    groups: list[TensorGroup]
    crc32: int = 0  # of the file that it was read from

    def setting(self, dotted_key: str) -> Any:
        return value_at(self.config, dotted_key)

    def fault(self) -> str | None:
        """What keeps the pieces from making up whole tensors, if anything."""
        covered: Counter[str] = Counter()
        for group in self.groups:
            shapes = {self.shapes.get(name) for name in group.names}
            if len(shapes) != 1 or (shape := shapes.pop()) is None:
                return f"the tensors {group.names[:3]} have no common shape"
            name = group.names[0]
            for piece in group.pieces:
                ends = zip(piece.offset, piece.shape, shape, strict=False)
                same_rank = len(piece.offset) == len(piece.shape) == len(shape)
                if not same_rank or any(start + size > limit for start, size, limit in ends):
                    return f"a piece of {name} lies outside it"
                if piece.file not in self.files:
                    return f"a piece of {name} is in {piece.file}, which is not listed"
            size = sum(math.prod(piece.shape) for piece in group.pieces)
            covered.update(dict.fromkeys(group.names, size))
        stored_bytes = sum(entry.size for entry in self.files.values())
        for name, shape in self.shapes.items():
            if covered[name] != math.prod(shape):
                return f"the pieces of {name} do not add up to it"
            if covered[name] > stored_bytes:
                return f"{name} is larger than the files"
        return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Refuses one that could not be read back."""
    body = {"format": FORMAT, "version": VERSION, **manifest.model_dump(exclude={"crc32"})}
    text = with_checksum(body)
    if fault := manifest.fault() or _excess(len(text)):
        raise InputError(fault)
    with naming(folder / FILE_NAME):
        (folder / FILE_NAME).write_text(text)


def is_manifest(path: Path) -> bool:
    """Whether fleetx wrote this file, which may have been damaged since."""
    return path.is_file() and f'"{FORMAT}"'.encode() in head_of(path, 256)


def read_manifest(folder: Path) -> Manifest:
    """Raises DamagedError for what the file holds, and OSError if it cannot be read."""
    path = folder / FILE_NAME
    body = _read_json(path)
    version = body.get("version")
    if body.get("format") != FORMAT or not isinstance(version, int):
        raise DamagedError(f"{path} is not the manifest of a fleetx checkpoint")
    refuse_newer(folder, version, VERSION)
    try:
        require_checksum(body, path)
        manifest = validated(Manifest, _from_version_1(body, path) if version < 2 else body, path)
    except InputError as error:
        raise DamagedError(str(error)) from None
    if fault := manifest.fault():
        raise DamagedError(f"{path}: {fault}")
    return manifest


def setting_of(location: str, dotted_key: str) -> Any:
    """None unless `location` is a checkpoint."""
    is_checkpoint = is_manifest(Path(location, FILE_NAME))
    return read_manifest(Path(location)).setting(dotted_key) if is_checkpoint else None


def _excess(size: int) -> str | None:
    return f"{FILE_NAME} has over {MAX_BYTES:,} bytes" if size > MAX_BYTES else None


def _read_json(path: Path) -> dict[str, Any]:
    if (size := size_of(path)) is None:
        raise DamagedError(f"{path} is missing")
    if fault := _excess(size):
        raise DamagedError(f"{path.parent}: {fault}")
    try:
        body = json.loads(head_of(path, size))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is not valid JSON: {error}") from None
    return body if isinstance(body, dict) else {}


class _TensorOfVersion1(BaseModel):
    shape: Sizes
    pieces: list[Piece]  # each also has its `key`, which follows from the rest


class _Version1(BaseModel):
    tensors: dict[str, _TensorOfVersion1]


def _from_version_1(body: dict[str, Any], path: Path) -> dict[str, Any]:
    """It lists the pieces of each tensor, which becomes a group of one."""
    tensors = validated(_Version1, body, path).tensors
    return body | {
        "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        "groups": [TensorGroup(names=[name], pieces=x.pieces) for name, x in tensors.items()],
    }
