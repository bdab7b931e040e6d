"""Reads the token files of PaddleFleetX, Megatron, llm.c, nanoGPT and gpt.c."""

import io
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError, first_line
from fleetx.common.files import head_of, naming, partial_of
from fleetx.common.heartbeat import heartbeat
from fleetx.common.versioned import refuse_newer

FORMAT_VERSION = 1
IDS_ENDING, INDEX_ENDING = "_ids.npy", "_idx.npz"

_LLMC_HEADER_BYTES = 1024
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, type
MEGATRON_INDEX = ".idx"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document borders
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BARE_TYPES = {"uint16": "<u2", "int32": "<i4"}
_LARGEST_VOCABULARY = 1 << 20
_OTHER_PREFIX = "remove it, or choose another --output"
_INDEX_SLACK = 1 << 24  # bytes, for empty documents
# What NumPy lets through for a damaged .npy or .npz file.
_DAMAGE = (
    *(ValueError, TypeError, KeyError, EOFError, SyntaxError, OverflowError, MemoryError),
    *(RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


class StoredIds:
    """A file's ids. It is opened for each read, and refused once it has changed.

    A memory map would hold a descriptor for each of 10,000 files, follow a file that is
    overwritten, and end the process with SIGBUS if it is cut short.
    """

    def __init__(self, path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> None:
        self._path, self._dtype, self._offset = path, np.dtype(dtype), offset
        self._stamp = _stamp(path.stat())
        self._count = (self._stamp[0] - offset) // self._dtype.itemsize if count is None else count

    def __len__(self) -> int:
        return self._count

    def read(self, spans: Iterable[tuple[int, int]]) -> list[NDArray[Any]]:
        """The ids from each start to its stop."""
        width = self._dtype.itemsize
        with naming(self._path), self._path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            parts = [
                os.pread(descriptor, (stop - start) * width, self._offset + start * width)
                for start, stop in spans
            ]
            if _stamp(os.fstat(descriptor)) != self._stamp:  # afterwards, so that it covers them
                raise InputError(
                    f"{self._path} has changed since the run opened it; restore it, and resume"
                )
        heartbeat.beat()
        return [np.frombuffer(part, self._dtype) for part in parts]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class TokenFile:
    path: Path
    ids: StoredIds
    lengths: NDArray[Any] | None = None  # of the documents, where the format has them
    tokenizer: str | None = None  # known for files that fleetx wrote
    tokenizer_fingerprint: str | None = None


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def open_token_file(path: Path, dtype: str | None = None) -> TokenFile:
    """`dtype` is for a .bin file without a header."""
    if path.suffix.lower() == ".npy":
        return _open_numpy(path)
    if path.with_suffix(MEGATRON_INDEX).exists():
        return _open_megatron(path, path.with_suffix(MEGATRON_INDEX))
    magic, version, count = np.frombuffer(head_of(path, 12).ljust(12, b"\0"), "<u4").tolist()
    if magic in _LLMC_FORMATS:
        return TokenFile(path, _open_llmc(path, magic, version, count))
    return TokenFile(path, _open_bare(path, _BARE_TYPES[dtype or _tell_bare_type(path)]))


def spread_sample(ids: StoredIds, runs: int = 64, length: int = 1024) -> NDArray[Any]:
    """Runs of ids from all over a file, at a cost that does not grow with it."""
    if len(ids) <= runs * length:
        return ids.read([(0, len(ids))])[0]
    starts = (run * (len(ids) - length) // (runs - 1) for run in range(runs))
    return np.concatenate(ids.read((start, start + length) for start in starts))


def sample_checksum(ids: StoredIds) -> int:
    """Of all ids up to a million, and of a million from all over a longer file."""
    return zlib.crc32(spread_sample(ids, length=1 << 14).astype("<i4").tobytes())


def numpy_ids(path: Path) -> StoredIds:
    try:
        with naming(path):
            array = np.lib.format.open_memmap(path, mode="r")  # for its header alone
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or not a token file: {first_line(error)}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype} {array.shape}, not a flat array of token ids")
    return StoredIds(path, array.dtype, array.offset, len(array))


def _open_numpy(path: Path) -> TokenFile:
    ids = numpy_ids(path)
    if not path.name.endswith(IDS_ENDING):
        return TokenFile(path, ids)

    index_path = path.with_name(path.name.removesuffix(IDS_ENDING) + INDEX_ENDING)
    if not index_path.exists():
        raise InputError(f"{index_path} is missing; {path.name} needs it")
    # Read first, since zipfile takes a failed read for damage.
    file = io.BytesIO(head_of(index_path, min(index_path.stat().st_size, _largest_index(ids))))
    try:
        with np.lib.npyio.NpzFile(file) as index:
            assert index.zip
            for entry in index.zip.infolist():  # unpacked, it could take any amount of memory
                if entry.file_size > _INDEX_SLACK + 8 * len(ids):
                    raise ValueError(f"{entry.filename} is too large for {len(ids):,} tokens")
            lengths = index["lens"]
            checksum = int(index["fleetx_crc32"]) if "fleetx_crc32" in index else None
            version = int(index.get("fleetx_version", 0))
            notes = [index.get(name) for name in ("tokenizer", "tokenizer_fingerprint")]
            whole = lengths.ndim == 1 and lengths.dtype.kind in "iu" and lengths.min(initial=0) >= 0
    except (*_DAMAGE, AttributeError) as error:
        raise InputError(f"{index_path} is damaged: {first_line(error)}") from None
    refuse_newer(index_path, version, FORMAT_VERSION)
    if not whole or lengths.sum(dtype=np.int64) != len(ids):
        raise InputError(
            f"{index_path} does not describe the {len(ids):,} tokens of {path.name}; "
            "preprocess the text again"
        )
    if checksum not in (None, sample_checksum(ids)):
        raise InputError(
            f"{path} was altered, or belongs to another index; preprocess the text again"
        )
    return TokenFile(path, ids, lengths, *(None if note is None else str(note) for note in notes))


def _largest_index(ids: StoredIds) -> int:
    return 4 * (_INDEX_SLACK + 8 * len(ids))


def _open_megatron(path: Path, index: Path) -> TokenFile:
    header = head_of(index, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, count, border_count = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise InputError(f"{index} is no Megatron index of version 1 for whole numbers")
    if index.stat().st_size < len(header) + 12 * count + 8 * border_count:
        raise InputError(f"{index} is cut short: its header promises {count:,} sequences")
    with naming(index), index.open("rb") as file:
        file.seek(len(header))
        lengths, offsets = np.fromfile(file, "<i4", count), np.fromfile(file, "<i8", count)
        borders = np.fromfile(file, "<i8", border_count)
    ids, width = _open_bare(path, _MEGATRON_TYPES[code]), np.dtype(_MEGATRON_TYPES[code]).itemsize
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    borders = np.concatenate([[0], borders, [count]])
    is_in_order = lengths.min(initial=0) >= 0 and np.diff(borders).min() >= 0
    if not is_in_order or starts[-1] != len(ids) or (starts[:-1] * width != offsets).any():
        raise InputError(f"{index} does not describe the {len(ids):,} tokens of {path.name}")
    return TokenFile(path, ids, np.diff(starts[np.unique(borders)]))


def _open_llmc(path: Path, magic: int, version: int, count: int) -> StoredIds:
    known, dtype = _LLMC_FORMATS[magic]
    if version != known:
        raise InputError(f"{path} is an llm.c token file of version {version}, not {known}")
    size, expected = path.stat().st_size, _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize
    if size != expected:
        raise InputError(f"{path} has {size:,} bytes, but its llm.c header promises {expected:,}")
    return _open_bare(path, dtype, _LLMC_HEADER_BYTES)


def _open_bare(path: Path, dtype: str, offset: int = 0) -> StoredIds:
    size, width = path.stat().st_size - offset, np.dtype(dtype).itemsize
    if size == 0 or size % width:
        raise InputError(f"{path} is cut short: {size:,} bytes are no run of {width}-byte tokens")
    return StoredIds(path, dtype, offset)


def _tell_bare_type(path: Path) -> str:
    if path.stat().st_size % 4:
        return "uint16"
    pairs = spread_sample(_open_bare(path, "<u4"))
    high, low = pairs >> 16, pairs & 0xFFFF
    if pairs.max() >= _LARGEST_VOCABULARY:
        return "uint16"
    # As uint16, every second token would be 0, or far smaller than its neighbours.
    if low.any() and (not high.any() or low.max() > 64 * high.max()):
        return "int32"
    raise InputError(f"{path} could hold uint16 or int32 tokens; set dataset.dtype to say which")


def require_replaceable(prefix: Path) -> None:
    """Refuses a prefix under which another program's token files lie."""
    ids, index = (Path(f"{prefix}{ending}") for ending in (IDS_ENDING, INDEX_ENDING))
    if zipfile.is_zipfile(index):
        with suppress(*_DAMAGE), zipfile.ZipFile(index) as entries:
            if "fleetx_version.npy" not in entries.namelist():
                raise InputError(f"{index} exists, and fleetx did not write it; {_OTHER_PREFIX}")
    elif ids.exists() and not index.exists() and not partial_of(index).exists():
        raise InputError(f"{ids} exists without an index from fleetx; {_OTHER_PREFIX}")
