"""Weights that are published in FP8 or MXFP4, with scales. Each slice is decoded as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fleetx.checkpoint.formats.arrays import (
    FLOAT_TYPES,
    Array,
    Decoded,
    Index,
    read_floats,
    whole_index,
)
from fleetx.checkpoint.number_types import number_type
from fleetx.common.errors import InputError, either
from fleetx.spec.families import Json

_KEY = "quantization_config"
_FP8, _MXFP4 = Decoded("FP8"), Decoded("MXFP4")
_FP8_TYPES, _EXPONENT_TYPES = ("F8_E4M3", "F8_E5M2"), ("F8_E8M0", "U8")
_GROUP = 32  # so many values of MXFP4 share a scale
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()  # E2M1
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], -1)  # of each byte, low bits first


class Encoding(Protocol):
    def decoded(self, location: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Each quantized weight and its scales become one array. The others stay as they are."""


def read_encoding(where: object, config: Json) -> Encoding | None:
    if (given := config.get(_KEY)) is None:
        return None
    readers = {"fp8": _read_fp8, "mxfp4": lambda *_: _Mxfp4(), "compressed-tensors": _read_groups}
    method = _object(where := f"{where}: {_KEY}", given).get("quant_method")
    if not isinstance(method, str) or method not in readers:
        raise InputError(
            f"{where} has the quant_method {method!r}, which is not supported; it must be absent, "
            f"or have {either(readers)}"
        )
    return readers[method](where, given)


def _read_fp8(where: str, given: Json) -> Encoding:
    _require(where, given, activation_scheme=[None, "dynamic"], expert_dtype=[None, "fp8"])
    size = given.get("weight_block_size", [128, 128])
    block = (None, None) if size is None else _block(f"{where}.weight_block_size", size)
    return _Fp8("_scale_inv", block)


def _read_groups(where: str, given: Json) -> Encoding:
    """compressed-tensors may treat each group of layers in its own way."""
    unset: list[Any] = [None, {}]
    _require(where, given, format=["float-quantized"], kv_cache_scheme=unset)
    _require(where, given, sparsity_config=unset, transform_config=unset)
    where, blocks = f"{where}.config_groups", set[tuple[int | None, int | None]]()
    for name, group in _object(where, given.get("config_groups")).items():
        group = _object(own := f"{where}.{name}", group)
        if inputs := group.get("input_activations"):
            _require(f"{own}.input_activations", inputs, dynamic=[True])
        weights = _object(own := f"{own}.weights", group.get("weights"))
        _require(own, weights, type=["float"], num_bits=[8], symmetric=[None, True])
        _require(own, weights, strategy=["channel", "tensor", "block"])
        if weights["strategy"] == "block":
            blocks.add(_block(f"{own}.block_structure", weights.get("block_structure")))
        else:
            blocks.add((1 if weights["strategy"] == "channel" else None, None))
    if len(blocks) != 1:
        raise InputError(f"{where} must give all weights one strategy")
    return _Fp8("_scale", blocks.pop())


def _object(where: str, given: object) -> Json:
    if not isinstance(given, dict):
        raise InputError(f"{where} is {given!r}, but should be an object")
    return given


def _require(where: str, given: object, **allowed: list[Any]) -> None:
    for key, values in allowed.items():
        if (value := _object(where, given).get(key)) not in values:
            wanted = either([x for x in values if x] or ["absent"])
            raise InputError(f"{where}.{key} {value!r} is not supported; it must be {wanted}")


def _block(where: str, size: object) -> tuple[int, int]:
    if not isinstance(size, list) or [type(n) for n in size] != [int, int] or min(size) < 1:
        raise InputError(f"{where} is {size!r}, but should be two sizes")
    return size[0], size[1]


@dataclass(frozen=True)
class _Fp8:
    ending: str  # of the scales' name, after the weight's
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None for all

    def decoded(self, location: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        found = dict(arrays)
        for name, values in arrays.items():
            if str(values.dtype) not in _FP8_TYPES or len(values.shape) < 2:
                continue
            sizes = (1,) * (len(values.shape) - 2) + self.block
            block = tuple(min(x or n, n) or 1 for x, n in zip(sizes, values.shape, strict=True))
            grid = tuple(-(-n // size) for n, size in zip(values.shape, block, strict=True))
            # A single scale may have any number of axes.
            shapes = [grid, (), (1,)] if set(grid) == {1} else [grid]
            types = *FLOAT_TYPES, *_EXPONENT_TYPES
            scales = _take_scales(location, found, name + self.ending, shapes, types)
            found[name] = _Fp8Array(values, scales, block, values.shape)
        return found


@dataclass(frozen=True)
class _Fp8Array:
    values: Array
    scales: Array
    block: tuple[int, ...]  # the last along an axis may be cut short
    shape: tuple[int, ...]
    dtype: str = _FP8

    def __getitem__(self, index: Index) -> np.ndarray:
        values = read_floats(self.values, index)
        if len(self.scales.shape) < len(self.shape):
            return _scaled(values, _read_scales(self.scales, ()))
        spans = zip(whole_index(index, self.shape), self.block, strict=True)
        blocks = [np.arange(span.start, span.stop) // size for span, size in spans]
        scales = _read_scales(self.scales, tuple(slice(int(x[0]), int(x[-1]) + 1) for x in blocks))
        for axis, numbers in enumerate(blocks):
            scales = scales.take(numbers - numbers[0], axis)
        return _scaled(values, scales)


class _Mxfp4:
    def decoded(self, location: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        found = dict(arrays)
        for name, blocks in arrays.items():
            if (weight := name.removesuffix("_blocks")) == name or weight in arrays:
                continue
            if str(blocks.dtype) != "U8" or blocks.shape[3:] != (_GROUP // 2,):
                raise InputError(
                    f"{location}: {name} holds {blocks.dtype} values in the shape "
                    f"{list(blocks.shape)}, which is not MXFP4"
                )
            experts, outputs, groups = grid = blocks.shape[:3]
            scales = _take_scales(location, found, f"{weight}_scales", [grid], _EXPONENT_TYPES)
            shape = experts, groups * _GROUP, outputs
            found[weight] = _Mxfp4Array(found.pop(name), scales, shape)
        return found


@dataclass(frozen=True)
class _Mxfp4Array:
    """It stands for [experts, inputs, outputs], as the weights are stored when they are floats."""

    blocks: Array  # [experts, outputs, groups of inputs, bytes]
    scales: Array
    shape: tuple[int, ...]
    dtype: str = _MXFP4

    def __getitem__(self, index: Index) -> np.ndarray:
        experts, inputs, outputs = whole_index(index, self.shape)
        groups = slice(inputs.start // _GROUP, -(-inputs.stop // _GROUP))
        stored = experts, outputs, groups
        scales = _read_scales(self.scales, stored)
        values = _scaled(_FP4_PAIRS[self.blocks[stored]], scales[..., None, None])
        first = groups.start * _GROUP
        values = values.reshape(*scales.shape[:2], -1)
        return values[..., inputs.start - first : inputs.stop - first].swapaxes(1, 2)


def _take_scales(
    location: str,
    arrays: dict[str, Array],
    name: str,
    shapes: list[tuple[int, ...]],
    types: tuple[str, ...],
) -> Array:
    if (scales := arrays.pop(name, None)) is None:
        raise InputError(f"{location} lacks the tensor {name}")
    if str(scales.dtype) not in types:
        raise InputError(f"{location}: {name} holds {scales.dtype} values")
    if scales.shape not in shapes:
        raise InputError(
            f"{location}: {name} has the shape {list(scales.shape)}, but its weight and {_KEY} "
            f"need {list(shapes[0])}"
        )
    return scales


def _read_scales(scales: Array, index: Index) -> np.ndarray:
    if str(scales.dtype) not in _EXPONENT_TYPES:
        return read_floats(scales, index)
    return np.asarray(scales[index]).view(number_type("float8_e8m0fnu")).astype(np.float32)


def _scaled(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # the check for finite weights follows
        values *= scales
    return values
