"""Fills a model's weights from stored ones, a slice at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from fleetx.checkpoint.source import (
    Computed,
    TensorSource,
    packed_type,
    read_blocks,
    read_shard,
)
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import thread_count
from fleetx.common.quantized import BLOCK, tensor_type
from fleetx.distributed.parameters.placement import ParameterInfo
from fleetx.distributed.parameters.quantized import ShardedWeight
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weight_types import Packing
from fleetx.distributed.parameters.weights import Weight, normal_values, write_values
from fleetx.ops.frozen import Frozen
from fleetx.ops.packed import OUTPUT_UNIT
from fleetx.spec.tensor import TensorSpec

_SLICE = 1 << 21  # values that are read at a time
_SLICE_OF_INPUTS = 1 << 24  # larger, since most files have an output's inputs side by side
_PIECE = 1 << 21  # bytes
_TOUCHED_EVERY = 1024  # bytes, since NumPy keeps the GIL for under 500 values


def packing_of(weight_type: str | None, source: TensorSource | None) -> Packing | None:
    if weight_type is None:
        return None

    def type_of(spec: TensorSpec) -> str:
        is_table = spec.role == "vocabulary"
        if source is None:
            return tensor_type(weight_type, is_table)
        return packed_type(source, spec.name, weight_type, is_table)

    return type_of


def load_weight(weight: Weight | Frozen, source: TensorSource) -> None:
    if isinstance(weight, Frozen):
        _load_packed(weight, source)
        return
    shard = weight.shard
    most = _SLICE if weight.info.role == "vocabulary" else _SLICE_OF_INPUTS
    if shard.size <= most:
        write_values(weight.values, read_shard(source, shard))
        return
    width = shard.size // shard.shape[0]
    rows = max(1, most // width)
    for first in range(0, shard.shape[0], rows):
        write_values(weight.values, read_shard(source, shard.narrow(0, first, rows)), first * width)


def with_pages(weights: list[Weight | Frozen]) -> Iterator[Weight | Frozen]:
    """Yields them in order, while other threads give the next packed ones their pages.

    A page's first touch costs as much as filling it does.
    """

    def touched(weight: Weight | Frozen) -> Weight | Frozen:
        if isinstance(weight, ShardedWeight):  # to read its memory would gather it
            return weight
        if isinstance(weight, Frozen) and isinstance(weight.memory, np.ndarray):
            for start in range(0, len(weight.memory), _PIECE):
                weight.memory[start : start + _PIECE : _TOUCHED_EVERY] = 0
                heartbeat.beat()
        return weight

    with ThreadPoolExecutor(max(1, thread_count() - 1)) as pool:
        yield from pool.map(touched, weights)


def random_source(info: ParameterInfo, seed: int) -> TensorSource:
    """Holds one weight's initial values."""
    shard, draw = info.shard, partial(normal_values, seed=seed, std=info.std, mean=info.mean)
    return Computed("the initial values", {shard.name: shard.global_shape}, draw)


def with_inputs(shard: Shard, start: int, stop: int) -> Shard:
    """A linear layer's shard with other inputs, as far as those exist."""
    count = min(stop, shard.global_shape[0]) - start
    return replace(shard, offset=(start, *shard.offset[1:]), shape=(count, *shard.shape[1:]))


def _load_packed(weight: Frozen, source: TensorSource) -> None:
    shard, kind, is_table = weight.info.shard, weight.weight_type, weight.info.role == "vocabulary"
    outputs = shard.shape[0] if is_table else weight.outputs  # a table's padding stays zeros
    if not (is_table or weight.rounds_inputs or kind == "bfloat16"):
        # With the whole of the blocks that the shard cuts.
        start, stop = shard.offset[0], shard.slices[0].stop
        shard = with_inputs(shard, start - start % BLOCK, stop + -stop % BLOCK)
    step = OUTPUT_UNIT * max(1, _SLICE // (OUTPUT_UNIT * weight.inputs))
    for first in range(0, outputs, step):
        pieces = [shard.narrow(0, first, step)] if is_table else _outputs(shard, first, step)
        if kind == "bfloat16":
            read = (read_shard(source, piece) for piece in pieces)
            values = [x if is_table else x.reshape(len(x), -1).T for x in read]
            weight.write(_joined(values), first)
        else:
            weight.write_blocks(_joined([read_blocks(source, x, kind) for x in pieces]), first)


def _outputs(shard: Shard, first: int, count: int) -> list[Shard]:
    """A range of a linear layer's outputs, which may lie along several axes."""
    outputs = Shard(shard.name, shard.global_shape[1:], shard.offset[1:], shard.shape[1:])
    return [
        Shard(
            shard.name,
            shard.global_shape,
            (shard.offset[0], *piece.offset),
            (shard.shape[0], *piece.shape),
        )
        for _, piece in outputs.pieces(first, first + count)
    ]


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
