"""Reads any slice of any tensor from a checkpoint, whichever layout wrote it."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fleetx.checkpoint.manifest import (
    FILE_NAME,
    DamagedError,
    Piece,
    Sizes,
    piece_key,
    read_manifest,
)
from fleetx.checkpoint.safetensors_file import read_slice
from fleetx.checkpoint.source import NONE_QUANTIZED
from fleetx.common.errors import InputError
from fleetx.common.files import fault_of
from fleetx.distributed.control.agreement import agree, find_copies, share_of_copy
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard

OPTIMIZER_FILES = "optimizer"


class Checkpoint:
    quantized = NONE_QUANTIZED

    def __init__(self, folder: Path, control: ControlPlane, with_optimizer: bool = True) -> None:
        """All ranks open it together, and all raise the same error.

        That is DamagedError only if they agree that a file has a wrong size or checksum. A failed
        read is an InputError, since the checkpoint may well be whole.
        """
        self.folder, self.location, self.control = folder, str(folder), control
        self._require_whole("the reading of a manifest", self._read_manifest)
        agree(control, "the checkpoint to load", {f"its {FILE_NAME}": self.manifest.crc32})
        names = [x for x in self.manifest.files if with_optimizer or OPTIMIZER_FILES not in x]
        self._verify(names)

        verified, unverified = set(names), set()
        self._groups: dict[str, list[int]] = {}  # by tensor
        for number, group in enumerate(self.manifest.groups):
            if any(piece.file not in verified for piece in group.pieces):
                unverified.update(group.names)
            for name in group.names:
                self._groups.setdefault(name, []).append(number)
        self.shapes = {
            name: x for name, x in self.manifest.shapes.items() if name not in unverified
        }
        self._overlaps: dict[tuple[int, Sizes, Sizes], list[Piece]] = {}

    def read(self, shard: Shard) -> np.ndarray:
        values, is_filled = None, np.zeros(shard.shape, bool)
        for piece in self._pieces_within(shard):
            stored = piece.of(shard.name, self.manifest.shapes[shard.name])
            shared, path = stored.overlap(shard), self.folder / piece.file
            part = read_slice(path, piece_key(stored), piece.shape, shared.within(stored))
            if shared.size == shard.size:
                return part
            values = np.empty(shard.shape, part.dtype) if values is None else values
            values[shared.within(shard)], is_filled[shared.within(shard)] = part, True
        if values is None or not is_filled.all():
            raise DamagedError(f"{self.folder}: the pieces of {shard.name} leave a hole in it")
        return values

    def _pieces_within(self, shard: Shard) -> Iterator[Piece]:
        """A group is searched once, since a rank wants the same slice of each of its tensors."""
        for number in self._groups.get(shard.name, ()):
            if (key := (number, shard.offset, shard.shape)) not in self._overlaps:
                self._overlaps[key] = [
                    piece
                    for piece in self.manifest.groups[number].pieces
                    if piece.of(shard.name, shard.global_shape).overlap(shard).size
                ]
            yield from self._overlaps[key]

    def _read_manifest(self) -> str | None:
        try:
            self.manifest = read_manifest(self.folder)
        except DamagedError as error:
            return str(error)
        return None

    def _verify(self, names: list[str]) -> None:
        """Each file is checksummed by one rank, and a damaged one again by the first and last."""
        control = self.control
        copies = find_copies(control, "a checkpoint", [self.folder / FILE_NAME])
        own = names[share_of_copy(copies, control.rank)]

        def fault(name: str) -> str | None:
            return fault_of(self.folder / name, self.manifest.files[name])

        found = control.decide(
            "the check of a checkpoint's files",
            lambda: next(([control.rank, name, x] for name in own if (x := fault(name))), None),
            lambda ranks: next(filter(None, ranks), None),
        )
        if not found:
            return
        rank, name, message = found
        checks_again = control.rank in (0, control.size - 1)
        self._require_whole(
            "the check of a damaged file", lambda: fault(name) if checks_again else message
        )
        raise _disagreement(message, rank, rank)

    def _require_whole(self, phase: str, find_fault: Callable[[], str | None]) -> None:
        def conclude(faults: list[str | None]) -> str | None:
            if any(faults) and not all(faults):
                rank, fault = next((rank, x) for rank, x in enumerate(faults) if x)
                raise _disagreement(fault, rank, faults.index(None))
            return faults[0]

        if fault := self.control.decide(phase, find_fault, conclude):
            raise DamagedError(fault)


def _disagreement(fault: str, rank: int, other: int) -> InputError:
    witness = "a second reading" if rank == other else f"rank {other}"
    return InputError(
        f"rank {rank} finds that {fault}, but {witness} finds it whole; check the file system of "
        "that host, and start again"
    )
