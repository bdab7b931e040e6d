"""Stored arrays that are read a slice at a time."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fleetx.checkpoint.number_types import from_bfloat16
from fleetx.checkpoint.safetensors_file import entries, read_slice
from fleetx.common.errors import InputError
from fleetx.common.hub import MissingFileError, find_file, find_files
from fleetx.common.text import read_json_object

Index = tuple[slice, ...]

# Paddle stores bfloat16 as uint16.
FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16", "uint16")
SAFETENSORS_TYPES = dict(zip(("F32", "F64", "F16", "BF16", "U16"), FLOAT_TYPES, strict=True))


class Decoded(str):
    """The type of an array that decodes its slices to float32."""


class Array(Protocol):
    """A NumPy array, or something that stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, index: Index, /) -> Any: ...


def whole_index(index: Index, shape: tuple[int, ...]) -> list[slice]:
    """With a start and a stop for each axis."""
    whole = *index, *[slice(None)] * (len(shape) - len(index))
    return [slice(*own.indices(length)[:2]) for own, length in zip(whole, shape, strict=True)]


def holds_floats(array: Array) -> bool:
    return isinstance(array.dtype, Decoded) or str(array.dtype) in FLOAT_TYPES


def read_floats(array: Array, index: Index) -> np.ndarray:
    values = np.asarray(array[index])
    if values.dtype == np.uint16:
        return from_bfloat16(values)
    return values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class _InSafetensors:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: Index) -> np.ndarray:
        return read_slice(self.path, self.key, self.shape, index)


class Mapped:
    """An array within a mapped file, whose pages count as ours until they are given back."""

    def __init__(self, values: np.ndarray, file: mmap.mmap) -> None:
        self._values, self._file, self.shape, self.dtype = values, file, values.shape, values.dtype

    def __getitem__(self, index: Index) -> np.ndarray:
        values = np.array(self._values[index])
        self._file.madvise(mmap.MADV_DONTNEED)
        return values


def safetensors_arrays(path: Path) -> dict[str, Array]:
    return {
        key: _InSafetensors(path, key, shape, SAFETENSORS_TYPES.get(dtype, dtype))
        for key, (shape, dtype, _) in entries(path).items()
    }


def weight_files(
    location: str, *names: str, leaves_out: Callable[[str], bool] = lambda _: False
) -> list[Path]:
    """The first of `names` that a folder or hub repository has, whole or in indexed shards.

    A shard is not needed if `leaves_out` is true of all its tensors.
    """
    missing = []
    for name in names:
        try:
            return [find_file(location, name)]
        except MissingFileError as error:
            missing.append(error)
        try:
            index = find_file(location, f"{name}.index.json")
        except MissingFileError:
            continue
        shards = read_json_object(index).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(x)).name != x for x in shards.values()):
            raise InputError(f"{index}: weight_map must name files in the same folder")
        if not (needed := {file for key, file in shards.items() if not leaves_out(key)}):
            raise InputError(f"{index}: weight_map has none of the tensors that are needed")
        return find_files(location, sorted(needed))
    raise missing[0]


class Joined:
    """Equal parts, end to end along one axis."""

    def __init__(self, parts: list[Array], axis: int) -> None:
        self._parts, self._axis, self.dtype = parts, axis, parts[0].dtype
        self.shape = tuple(n * len(parts) if i == axis else n for i, n in enumerate(parts[0].shape))

    def __getitem__(self, index: Index) -> np.ndarray:
        axis, slices = self._axis, []
        (start, stop, _), length = index[axis].indices(self.shape[axis]), self._parts[0].shape[axis]
        for number in range(start // length, -(-stop // length)):
            own = slice(max(0, start - number * length), stop - number * length)
            within = (*index[:axis], own, *index[axis + 1 :])
            slices.append(read_floats(self._parts[number], within))
        return np.concatenate(slices, axis)
