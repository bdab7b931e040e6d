"""Reads the token files of PaddleFleetX, Megatron, llm.c, nanoGPT and gpt.c."""

import io
import os
import struct
import time
import tokenize
import zipfile
import zlib
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetx.common.errors import InputError, first_line
from fleetx.common.files import head_of, naming, partial_of, refuse_newer
from fleetx.common.heartbeat import heartbeat
from fleetx.data.cache import cached_values

FORMAT_VERSION = 1
IDS_ENDING, INDEX_ENDING = "_ids.npy", "_idx.npz"
MEGATRON_INDEX = ".idx"

_LLMC_HEADER_BYTES = 1024
_LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, type
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document borders
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BARE_TYPES = {"uint16": "<u2", "int32": "<i4"}
_LARGEST_VOCABULARY = 1 << 20
_OTHER_PREFIX = "remove it, or choose another --output"
_INDEX_SLACK = 1 << 24  # bytes, for empty documents
_BLOCK_IDS = 1 << 20
_SETTLED_SECONDS = 2  # within a tick of its clock, a file can change and keep its times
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
        self.path, self.dtype, self._offset = path, np.dtype(dtype), offset
        self.width, self._stamp = self.dtype.itemsize, _stamp(path.stat())
        self._count = (self._stamp[0] - offset) // self.width if count is None else count

    def __len__(self) -> int:
        return self._count

    def read(self, spans: Iterable[tuple[int, int]]) -> list[NDArray[Any]]:
        """The ids from each start to its stop."""
        with naming(self.path), self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            parts = [
                os.pread(descriptor, (stop - start) * self.width, self._offset + start * self.width)
                for start, stop in spans
            ]
            if _stamp(os.fstat(descriptor)) != self._stamp:  # afterwards, so that it covers them
                raise InputError(
                    f"{self.path} has changed since the run opened it; restore it, and resume"
                )
        heartbeat.beat()
        return [np.frombuffer(part, self.dtype) for part in parts]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def spread_sample(ids: StoredIds, runs: int = 64, length: int = 1024) -> NDArray[Any]:
    """Runs of ids from all over a file, at a cost that does not grow with it."""
    if len(ids) <= runs * length:
        return ids.read([(0, len(ids))])[0]
    starts = (run * (len(ids) - length) // (runs - 1) for run in range(runs))
    return np.concatenate(ids.read((start, start + length) for start in starts))


class Survey(NamedTuple):
    """From one pass over all ids. It hashes them as int32, whatever their stored type."""

    checksum: int
    extremes: NDArray[np.int64]  # the lowest and the highest id, with 0 among them
    documents: NDArray[np.uint64]  # a hash of each
    last_ids: NDArray[np.int64]  # with which documents end


@dataclass(frozen=True)
class TokenFile:
    path: Path
    ids: StoredIds
    lengths: NDArray[Any] | None = None  # of the index's entries, between which a split may fall
    # Of the documents. One of PaddleFleetX's may have an entry for each sentence.
    ends: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    tokenizer: str | None = None  # known for files that fleetx wrote
    tokenizer_fingerprint: str | None = None

    @cached_property
    def survey(self) -> Survey:
        """A large file is read again only once it has been written to."""
        status = self.path.stat()
        if len(self.ids) <= _BLOCK_IDS or time.time() - status.st_ctime < _SETTLED_SECONDS:
            return self.scan()
        # Unlike the time of the last write, that of the last change cannot be set back.
        key = [str(self.path.resolve()), *_stamp(status), status.st_ctime_ns, self.ids.dtype.str]
        key.append(xxhash.xxh3_64_hexdigest(self.ends.data))
        work = f"to check {self.path}"
        return Survey(**cached_values("surveys", key, work, lambda: self.scan()._asdict()))

    def scan(self) -> Survey:
        whole, document, documents = xxhash.xxh3_64(), xxhash.xxh3_64(), array("Q")
        lowest = highest = 0
        last_ids = np.zeros(0, np.int64)
        for start in range(0, len(self.ids), _BLOCK_IDS):
            (block,) = self.ids.read([(start, min(start + _BLOCK_IDS, len(self.ids)))])
            lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
            whole.update(content := block.astype("<i4").data)
            first, last = self.ends.searchsorted([start, start + len(block)], side="right")
            cuts, at = self.ends[first:last] - start, 0
            last_ids = np.union1d(last_ids, block[cuts - 1])
            for cut in cuts.tolist():
                document.update(content[at:cut])
                documents.append(document.intdigest())
                document.reset()
                at = cut
            document.update(content[at:])
        hashes = np.frombuffer(documents, np.uint64)
        return Survey(whole.intdigest(), np.array([lowest, highest]), hashes, last_ids)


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
    return TokenFile(path, _open_bare(path, _BARE_TYPES[dtype] if dtype else _tell_bare_type(path)))


def sample_checksum(ids: StoredIds) -> int:
    """`fleetx_crc32`, the only checksum in older indexes. It covers a million ids at most."""
    return zlib.crc32(spread_sample(ids, length=1 << 14).astype("<i4").tobytes())


def numpy_ids(path: Path) -> StoredIds:
    try:
        with naming(path):
            mapped = np.lib.format.open_memmap(path, mode="r")  # for its header alone
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or not a token file: {first_line(error)}") from None
    if mapped.ndim != 1 or mapped.dtype.kind not in "iu":
        raise InputError(
            f"{path} holds {mapped.dtype} {mapped.shape}, not a flat array of token ids"
        )
    return StoredIds(path, mapped.dtype, mapped.offset, len(mapped))


def _open_numpy(path: Path) -> TokenFile:
    ids = numpy_ids(path)
    if not path.name.endswith(IDS_ENDING):
        return TokenFile(path, ids)

    index_path = path.with_name(path.name.removesuffix(IDS_ENDING) + INDEX_ENDING)
    if not index_path.exists():
        raise InputError(f"{index_path} is missing; {path.name} needs it")
    largest_entry = _INDEX_SLACK + 8 * len(ids)
    # Read first, since zipfile takes a failed read for damage.
    file = io.BytesIO(head_of(index_path, min(index_path.stat().st_size, 4 * largest_entry)))
    try:
        with np.lib.npyio.NpzFile(file) as index:
            assert index.zip
            for entry in index.zip.infolist():  # unpacked, it could take any amount of memory
                if entry.file_size > largest_entry:
                    raise ValueError(f"{entry.filename} is too large for {len(ids):,} tokens")
            lengths = index["lens"]
            checksum = int(index["fleetx_crc32"]) if "fleetx_crc32" in index else None
            whole_checksum = int(index["fleetx_xxh3"]) if "fleetx_xxh3" in index else None
            version = int(index.get("fleetx_version", 0))
            notes = [index.get(name) for name in ("tokenizer", "tokenizer_fingerprint")]
            borders = index.get("docs", np.arange(lengths.size))
            are_counts = _are_counts(lengths) and _are_counts(borders)
    except (*_DAMAGE, AttributeError) as error:
        raise InputError(f"{index_path} is damaged: {first_line(error)}") from None
    refuse_newer(index_path, version, FORMAT_VERSION)
    if not are_counts or lengths.sum(dtype=np.int64) != len(ids):
        raise InputError(
            f"{index_path} does not describe the {len(ids):,} tokens of {path.name}; "
            "preprocess the text again"
        )
    name, fingerprint = (None if note is None else str(note) for note in notes)
    tokens = TokenFile(path, ids, lengths, _document_ends(lengths, borders), name, fingerprint)
    is_whole = whole_checksum in (None, tokens.survey.checksum)
    if not is_whole or checksum not in (None, sample_checksum(ids)):
        raise InputError(
            f"{path} was altered, or belongs to another index; preprocess the text again"
        )
    return tokens


def _are_counts(values: NDArray[Any]) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iu" and values.min(initial=0) >= 0


def _document_ends(lengths: NDArray[Any], borders: NDArray[Any]) -> NDArray[np.int64]:
    """`borders` counts the entries before each document."""
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    is_border = np.zeros(len(starts), bool)
    is_border[borders[borders < len(starts)]] = is_border[-1] = True
    ends = starts[is_border]
    return ends[np.diff(ends, prepend=0) > 0]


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
    ids = _open_bare(path, _MEGATRON_TYPES[code])
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    borders = np.concatenate([[0], borders, [count]])
    is_in_order = lengths.min(initial=0) >= 0 and np.diff(borders).min() >= 0
    if not is_in_order or starts[-1] != len(ids) or (starts[:-1] * ids.width != offsets).any():
        raise InputError(f"{index} does not describe the {len(ids):,} tokens of {path.name}")
    sizes = np.diff(starts[np.unique(borders)])
    return TokenFile(path, ids, sizes, _document_ends(lengths, borders))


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
    """From a sample. If a wide type is wrong anywhere else, the check of all ids finds that."""
    size = path.stat().st_size
    if size % 4:
        return "<u2"
    pairs = spread_sample(_open_bare(path, "<i4"))
    # A few wrong ids, or a mark such as -100, must not pass a file of int32 off as uint16.
    is_large = (pairs >= _LARGEST_VOCABULARY) | (pairs < -(1 << 16))
    usual = pairs[~is_large & (pairs >= 0)]
    high, low = usual >> 16, usual & 0xFFFF
    # As uint16, every second token would be 0, or far smaller than its neighbours.
    if is_large.mean() < 0.01 and low.any() and (not high.any() or low.max() > 64 * high.max()):
        is_wider = size % 8 == 0 and spread_sample(_open_bare(path, "<i8")).max() < 1 << 32
        return "<i8" if is_wider else "<i4"  # int64 is NumPy's default
    if is_large.any():
        return "<u2"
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
