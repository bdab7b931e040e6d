"""The part of each of the model's tensors that this rank updates, and its initial values."""

import ctypes
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from fleetx.common.hashing import key_of
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import thread_count
from fleetx.distributed.control.agreement import agree_among_holders
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.parameters.placement import ParameterInfo, Placement, Placements
from fleetx.distributed.parameters.shard import Shard
from fleetx.ops.runtime import native

_TILE = 256
_FEW_VALUES = 1 << 16  # for which threads or a kernel do not pay


@dataclass
class Weight:
    """A whole parameter or, under ZeRO, one of the pieces of it that this rank owns."""

    parameter: Tensor
    shard: Shard  # of `values`
    values: Tensor  # a view of the parameter, or its float32 master, which may be on the host
    placements: Placements  # of `values`
    copy_on: frozenset[str]  # the axes along which a lower rank holds the same values
    copy: Tensor | None = None  # the view that follows a master
    start: int = 0  # of a piece, among the parameter's values

    @property
    def info(self) -> ParameterInfo:
        return self.parameter.info

    @property
    def is_trained(self) -> bool:
        return not self.parameter.stop_gradient

    @property
    def is_primary(self) -> bool:
        """Of the ranks that hold these values, this is the one that counts them."""
        return not self.copy_on

    @property
    def may_change_in_a_pass(self) -> bool:
        """Whether it is a stock layer's buffer. Batch norms keep theirs in frozen vectors."""
        tensor = self.parameter
        is_frozen_matrix = isinstance(tensor, EagerParamBase) and tensor.ndim > 1
        return not (self.is_trained or self.info.role or is_frozen_matrix)

    def refresh_copy(self) -> None:
        if self.copy is None:
            return
        master, place = self.values, self.copy.place
        if master.place.is_cpu_place() and not place.is_cpu_place():
            master = master._copy_to(place, True)
        paddle.assign(master.astype(self.copy.dtype), self.copy)


def initialize(weights: list[Weight], seed: int) -> None:
    for weight in weights:
        if (info := weight.info).std:
            write_values(weight.values, normal_values(weight.shard, seed, info.std, info.mean))
        heartbeat.beat()


def normal_values(shard: Shard, seed: int, std: float, mean: float = 0.0) -> np.ndarray:
    """A function of the seed, the tensor's name and the global position.

    Each tile of a global matrix has its own stream, so a rank draws only the tiles it meets.
    """
    whole = Shard.whole(shard.name, shard.global_shape)
    steps = [_TILE, max(1, _TILE // math.prod(shard.global_shape[2:]))]
    if len(shard.shape) == 3:  # its last axis is the long one
        steps.append(_TILE)
    key = key_of(seed, "initial", shard.name)
    values = np.empty(shard.shape, np.float32)

    def draw(place: tuple[int, ...]) -> None:
        tile = whole
        for axis, (number, step) in enumerate(zip(place, steps, strict=False)):
            tile = tile.narrow(axis, number * step, step)
        counter = [0] * (4 - len(place)) + list(reversed(place))
        stream = np.random.Generator(np.random.Philox(key=key, counter=counter))
        shared = tile.overlap(shard)
        drawn = stream.standard_normal(tile.shape, np.float32)[shared.within(tile)]
        values[shared.within(shard)] = drawn * np.float32(std)

    tiles = (
        range(span.start // step, -(-span.stop // step))
        for span, step in zip(shard.slices, steps, strict=False)
    )
    if shard.size <= _FEW_VALUES:
        list(map(draw, product(*tiles)))
    else:
        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(draw, product(*tiles)))
    return values + np.float32(mean) if mean else values


def require_equal_replicas(weights: list[Weight], layout: Layout) -> None:
    """All ranks raise InputError unless those that hold the same weights have the same bits."""
    if layout.world.size == 1:
        return
    checksums: dict[str, int] = {}
    for weight in weights:
        axes = weight.info.sees(layout)
        holders = [] if axes is layout else [f"expert-parallel rank {layout.ep.rank}"]
        holders += [
            f"{title} {axes[axis].rank}"
            for axis, title in PARAMETER_AXES.items()
            if weight.placements[axis] is Placement.SHARDED and axes[axis].size > 1
        ]
        part = " of ".join(["their checksum", *holders])
        described = zlib.crc32(repr(weight.shard).encode(), checksums.get(part, 0))
        checksums[part] = zlib.crc32(
            read_values(weight.values, weight.shard).ravel().data, described
        )
        heartbeat.beat()
    advice = (
        "build_model must give the same on every rank, so seed any generator but Paddle's, and "
        "give every host the same files"
    )
    agree_among_holders(layout.control, "the initial weights", checksums, advice)


def write_values(tensor: Tensor, values: np.ndarray, start: int = 0) -> None:
    """Writes a shard's values into the tensor that holds it, and leaves the padding.

    `start` is for a later part of the shard.
    """
    if not values.size:
        return
    is_cpu, own = tensor.place.is_cpu_place(), slice(start, start + values.size)
    if is_cpu and values.size > _FEW_VALUES and values.dtype == np.float32:
        if tensor.dtype == paddle.float32 and tensor.is_contiguous():
            memory = _memory_of(tensor)[own]
            _copy(values, memory.reshape(values.shape))
            return
        if not values.flags.c_contiguous:
            values = _copy(values, np.empty(values.shape, np.float32))
    array = np.require(values.reshape(-1), requirements=["C", "W"])
    # On a CPU, another copy would raise the peak.
    flat = Tensor(array, tensor.place, zero_copy=is_cpu).astype(tensor.dtype)
    paddle.assign(flat, tensor.reshape([-1])[own])


def _memory_of(tensor: Tensor) -> np.ndarray:
    """Of float32 on a CPU. What NumPy takes through DLPack may be read-only."""
    memory = (ctypes.c_float * int(tensor.size)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory).cast("B"), np.float32)


def _copy(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """NumPy is slow to transpose, which most stored matrices need."""
    stored = np.moveaxis(values, 0, -1)
    is_transposed = stored.flags.c_contiguous and not values.flags.c_contiguous
    if is_transposed and native.available():
        native.call("copy_transposed", stored, target, len(values), values.size // len(values))
    else:
        target[...] = values
    return target


def read_values(tensor: Tensor, shard: Shard) -> np.ndarray:
    """A shard's values without the padding. On a CPU this is a view, except in bfloat16."""
    if tensor.place.is_cpu_place() and tensor.dtype != paddle.bfloat16:
        array = np.from_dlpack(tensor.detach())
    else:
        array = tensor.detach().clone().numpy()  # of a view, Paddle would download the whole buffer
    return array.reshape(-1)[: shard.size].reshape(shard.shape)
