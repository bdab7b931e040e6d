"""Reads slices of a safetensors file.

The library checks the file. It would parse the whole header for each read, and has no FP8 in NumPy.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from fleetx.checkpoint.number_types import from_bfloat16, number_type
from fleetx.common.errors import InputError, first_line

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


def entries(path: Path) -> dict[str, Entry]:
    with _opened(path) as (_, found):
        return found


def read_slice(
    path: Path, key: str, shape: tuple[int, ...], index: tuple[slice, ...]
) -> np.ndarray:
    """16-bit floats come as float32."""
    with _opened(path) as (file, found):
        if (entry := found.get(key)) is None or entry.dtype not in _TYPES:
            raise InputError(f"{path} is damaged: it has no tensor {key} that fleetx can read")
        if entry.shape != tuple(shape):
            raise InputError(f"{path}: {key} has the shape {list(entry.shape)}, not {list(shape)}")
        dtype, size = number_type(_TYPES[entry.dtype]), math.prod(shape)
        # A mapping for each read, since the pages that it touches count as ours until it closes.
        stored = np.memmap(file, dtype, "r", entry.start, size) if size else np.empty(0, dtype)
        values = np.asarray(stored).reshape(shape)[index]
        if entry.dtype == "BF16":
            return from_bfloat16(values)
        return np.array(values, np.float32 if entry.dtype == "F16" else dtype)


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
