"""Reads slices of a safetensors file, and writes one a piece at a time.

The library checks the file. It would parse the whole header for each read, and has no FP8 in NumPy.
Its writer needs all tensors in memory.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from fleetx.checkpoint.number_types import from_bfloat16, number_type
from fleetx.common.errors import InputError, first_line
from fleetx.common.files import naming
from fleetx.common.heartbeat import heartbeat

WEIGHTS = "model.safetensors"
_PIECE_BYTES = 1 << 24
_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "uint16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as the file spells it
    start: int


class Stored(NamedTuple):
    """A tensor's bytes."""

    shape: tuple[int, ...]
    dtype: str  # as a file spells it
    pieces: Callable[[], Iterable[bytes | memoryview]]

    @property
    def value_bytes(self) -> int:
        return number_type(_TYPES[self.dtype]).itemsize

    @property
    def size(self) -> int:
        return self.value_bytes * math.prod(self.shape)


def entries(path: Path) -> dict[str, Entry]:
    with _opened(path) as (_, found):
        return found


def read_slice(
    path: Path, key: str, shape: tuple[int, ...], index: tuple[slice, ...]
) -> np.ndarray:
    """16-bit floats come as float32."""
    with _opened(path) as (file, found):
        if (entry := _entry(path, found, key)).shape != tuple(shape):
            raise InputError(f"{path}: {key} has the shape {list(entry.shape)}, not {list(shape)}")
        dtype, size = number_type(_TYPES[entry.dtype]), math.prod(shape)
        # A mapping for each read, since the pages that it touches count as ours until it closes.
        stored = np.memmap(file, dtype, "r", entry.start, size) if size else np.empty(0, dtype)
        values = np.asarray(stored).reshape(shape)[index]
        if entry.dtype == "BF16":
            return from_bfloat16(values)
        return np.array(values, np.float32 if entry.dtype == "F16" else dtype)


def stored_tensor(path: Path, key: str) -> Stored:
    entry = _entry(path, entries(path), key)

    def pieces() -> Iterator[bytes]:
        with _opened(path) as (file, found):
            if found.get(key) != entry:
                raise InputError(f"{path} has changed while it was read")
            file.seek(entry.start)
            for first in range(0, tensor.size, _PIECE_BYTES):
                heartbeat.beat()
                yield file.read(min(_PIECE_BYTES, tensor.size - first))

    tensor = Stored(entry.shape, entry.dtype, pieces)
    return tensor


def read_notes(path: Path) -> dict[str, str]:
    with _opened(path), safe_open(path, "numpy") as file:
        return file.metadata() or {}


def write_file(path: Path, tensors: Mapping[str, Stored], **notes: str) -> None:
    """The widest types come first, so that each tensor is aligned."""
    names = sorted(tensors, key=lambda name: -tensors[name].value_bytes)
    described: dict[str, object] = {"__metadata__": {"format": "pt", **notes}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.size
        described[name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    header = json.dumps(described).encode()
    header += b" " * (-len(header) % 8)
    with naming(path), path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.writelines(tensors[name].pieces())


def _entry(path: Path, found: Mapping[str, Entry], key: str) -> Entry:
    if (entry := found.get(key)) is None or entry.dtype not in _TYPES:
        raise InputError(f"{path} is damaged: it has no tensor {key} that fleetx can read")
    return entry


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, dict[str, Entry]]]:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            header = _header(path, status.st_ino, status.st_size, status.st_ctime_ns)
            if not header:
                header |= _parsed(file)
            yield file, header
    except OSError as error:
        raise InputError(f"could not read {path}: {error.strerror or first_line(error)}") from None
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or not safetensors: {first_line(error)}") from None


@lru_cache(256)
def _header(*version: object) -> dict[str, Entry]:
    """It is empty until this version of a file has been parsed."""
    return {}


def _parsed(file: BinaryIO) -> dict[str, Entry]:
    # By its descriptor, since the library reports every failure to open as a missing file.
    with safe_open(f"/dev/fd/{file.fileno()}", "numpy") as checked:
        keys = checked.keys()
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    stored, start = ((key, header[key]) for key in keys), file.tell()
    return {
        key: Entry(tuple(x["shape"]), x["dtype"], start + x["data_offsets"][0]) for key, x in stored
    }
