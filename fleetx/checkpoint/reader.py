"""Reads any box of any tensor from a checkpoint, whichever layout wrote it."""

from pathlib import Path

import numpy as np

from fleetx.checkpoint.manifest import DamagedError, read_manifest
from fleetx.checkpoint.source import read_box
from fleetx.common.files import describe_file
from fleetx.distributed.group import Group
from fleetx.distributed.shard import Shard

OPTIMIZER_FILES = "optimizer"


class Checkpoint:
    def __init__(self, folder: Path, world: Group, with_optimizer: bool = True) -> None:
        """Verifies the files, each on one rank. All ranks raise DamagedError if one is wrong."""
        self.folder, self.location = folder, str(folder)
        self.manifest = read_manifest(folder)
        names = [n for n in self.manifest.files if with_optimizer or OPTIMIZER_FILES not in n]
        fault = next(filter(None, map(self._fault, names[world.rank :: world.size])), None)
        if fault := next(filter(None, world.gather_json(fault)), None):
            raise DamagedError(fault)
        verified = set(names)
        self.shapes = {
            name: tensor.shape
            for name, tensor in self.manifest.tensors.items()
            if all(piece.file in verified for piece in tensor.pieces)
        }

    def read(self, shard: Shard) -> np.ndarray:
        tensor, values = self.manifest.tensors[shard.name], None
        for piece in tensor.pieces:
            stored = tensor.shard_of(piece)
            shared = stored.overlap(shard)
            if not shared.size:
                continue
            box = read_box(self.folder / piece.file, piece.key, shared.within(stored))
            if shared.size == shard.size:
                return box
            values = np.empty(shard.shape, box.dtype) if values is None else values
            values[shared.within(shard)] = box
        assert values is not None
        return values

    def _fault(self, name: str) -> str | None:
        path, expected = self.folder / name, self.manifest.files[name]
        try:
            found = describe_file(path)
        except OSError as error:
            return f"{path}: {error.strerror}"
        if found.size != expected.size:
            return f"{path} has {found.size:,} bytes instead of {expected.size:,}"
        return None if found == expected else f"{path} was altered: its checksum does not match"
