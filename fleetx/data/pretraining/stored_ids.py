"""The ids of a token file: reading them, and one pass over all of them, which is cached."""

import os
import time
import zipfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.common.files import naming, replacing
from fleetx.common.heartbeat import heartbeat
from fleetx.data.cache import cached

NO_DOCUMENTS = np.zeros(0, np.int64)  # the ends, for a format without an index
_BLOCK_IDS = 1 << 20
_SETTLED_SECONDS = 2  # within a tick of its clock, a file can change and keep its times


class StoredIds:
    """A file's ids. It is opened for each read, and refused once it has changed.

    A memory map would hold a descriptor for each of 10,000 files, follow a file that is
    overwritten, and end the process with SIGBUS if it is cut short.
    """

    def __init__(self, path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> None:
        self.path, self.dtype, self._offset = path, np.dtype(dtype), offset
        self._stamp = _stamp(path.stat())
        self._count = (self._stamp[0] - offset) // self.dtype.itemsize if count is None else count

    def __len__(self) -> int:
        return self._count

    def read(self, spans: Iterable[tuple[int, int]]) -> list[NDArray[Any]]:
        """The ids from each start to its stop."""
        width = self.dtype.itemsize
        with naming(self.path), self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            parts = [
                os.pread(descriptor, (stop - start) * width, self._offset + start * width)
                for start, stop in spans
            ]
            if _stamp(os.fstat(descriptor)) != self._stamp:  # afterwards, so that it covers them
                raise InputError(
                    f"{self.path} has changed since the run opened it; restore it, and resume"
                )
        heartbeat.beat()
        return [np.frombuffer(part, self.dtype) for part in parts]

    def blocks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """All ids, each block with its start."""
        for start in range(0, len(self), _BLOCK_IDS):
            yield start, self.read([(start, min(start + _BLOCK_IDS, len(self)))])[0]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def spread_sample(ids: StoredIds, runs: int = 64, length: int = 1024) -> NDArray[Any]:
    """Runs of ids from all over a file, at a cost that does not grow with it."""
    if len(ids) <= runs * length:
        return ids.read([(0, len(ids))])[0]
    starts = (run * (len(ids) - length) // (runs - 1) for run in range(runs))
    return np.concatenate(ids.read((start, start + length) for start in starts))


class Survey(NamedTuple):
    """Its hashes are of the ids as int32, so they do not depend on the stored type."""

    checksum: int
    extremes: NDArray[np.int64]  # the lowest and the highest id, with 0 among them
    documents: NDArray[np.uint64]  # a hash of each
    last_ids: NDArray[np.int64]  # with which documents end


def survey_of(ids: StoredIds, ends: NDArray[np.int64]) -> Survey:
    """`ends` are the documents'. A large file is read again only once it has been written to."""
    status = ids.path.stat()
    if len(ids) <= _BLOCK_IDS or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return scan(ids, ends)

    def find(path: Path) -> Survey | None:
        with (
            suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile),
            np.load(path) as stored,
        ):
            checksum, *others = (stored[name] for name in Survey._fields)
            return Survey(int(checksum), *others)
        return None

    def write(path: Path) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **scan(ids, ends)._asdict())

    # Unlike the time of the last write, that of the last change cannot be set back.
    key = [str(ids.path.resolve()), *_stamp(status), status.st_ctime_ns, ids.dtype.str]
    key.append(xxhash.xxh3_64_hexdigest(ends.data))
    return cached("surveys", key, f"to check {ids.path}", find, write)


def scan(ids: StoredIds, ends: NDArray[np.int64] = NO_DOCUMENTS) -> Survey:
    whole, document, documents = xxhash.xxh3_64(), xxhash.xxh3_64(), array("Q")
    lowest = highest = 0
    last_ids = np.zeros(0, np.int64)
    for start, block in ids.blocks():
        lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
        whole.update(content := block.astype("<i4").data)
        first, last = np.searchsorted(ends, [start, start + len(block)], side="right")
        cuts, at = ends[first:last] - start, 0
        last_ids = np.union1d(last_ids, block[cuts - 1])
        for cut in cuts.tolist():
            document.update(content[at:cut])
            documents.append(document.intdigest())
            document.reset()
            at = cut
        document.update(content[at:])
    hashes = np.frombuffer(documents, np.uint64)
    return Survey(whole.intdigest(), np.array([lowest, highest]), hashes, last_ids)
