"""Rows, checked and encoded once, so that a bad one is gone before batches are made."""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

import fleetx
from projects.chessformer.encoding import COLUMNS, ROW, encode_row

log = logging.getLogger("fleetx")

_FORMAT = 2  # of the cached rows
_NAMED_FAULTS = 100
LOCK_SECONDS = 6 * 3600  # another process may be making the same file
_LARGE_SCORE = 10  # its squared error would drown the other terms


class Positions(fleetx.Samples):
    def __init__(self, rows: np.ndarray, source: str, seed: int | None) -> None:
        self._rows, self._source, self._seed = rows, source, seed

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, positions: range) -> np.ndarray:
        return self._rows[fleetx.sample_order(positions, len(self), self._seed)]

    def identity(self) -> dict[str, object]:
        sample = self._rows[:: len(self) // 1000 + 1].tobytes()
        content = f"{len(self)} rows #{hashlib.sha256(sample).hexdigest()[:12]}"
        return {"content": content, "checksum": self._checksum, "shuffle": self._seed is not None}

    @cached_property
    def _checksum(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self._rows).data).hexdigest()[:12]

    def describe(self) -> str:
        return f"{len(self):,} positions from {self._source}"


def load_rows(paths: Sequence[Path]) -> np.ndarray:
    """The good rows of files and folders, mapped from the cache. The log names the others."""
    files = [file for path in paths for file in fleetx.table_files(path)]
    states = [(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in files]
    key = hashlib.sha256(json.dumps([_FORMAT, states]).encode()).hexdigest()[:24]
    encoded = fleetx.cache_folder("chessformer") / f"{key}.rows"
    notes = encoded.with_suffix(".json")
    with FileLock(encoded.with_suffix(".lock"), timeout=LOCK_SECONDS):
        if not (encoded.exists() and notes.exists()):
            partial = encoded.with_suffix(".partial")
            notes.write_text(json.dumps(_encode(files, partial)))
            partial.replace(encoded)
    for warning in json.loads(notes.read_text()):
        log.warning(warning)
    if not encoded.stat().st_size:
        raise fleetx.InputError(f"no usable row is in {', '.join(map(str, paths))}")
    return np.memmap(encoded, ROW, "r")


def _encode(files: Sequence[Path], target: Path) -> list[str]:
    """Returns the warnings."""
    warnings: list[str] = []
    count, large_at = 0, None

    def note(fault: str) -> None:
        nonlocal count
        count += 1
        if count <= _NAMED_FAULTS:
            warnings.append(f"{fault}; the row is skipped")

    with target.open("wb") as encoded:
        for file in files:
            for where, cells in fleetx.read_rows(file, COLUMNS, on_bad_row=note):
                try:
                    encoded.write(encode_row(*cells))
                except ValueError as error:
                    note(f"{where}: {error}")
                    continue
                if not large_at and abs(float(cells[COLUMNS.index("score")])) > _LARGE_SCORE:
                    large_at = where
    if count > _NAMED_FAULTS:
        warnings.append(f"{count - _NAMED_FAULTS:,} more bad rows are skipped")
    if large_at:
        warnings.append(f"{large_at}: the score is far beyond -1 to 1; scale centipawns down")
    return warnings
