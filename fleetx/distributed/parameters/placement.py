"""A parameter's placement on each axis of the mesh.

The gradient reduction, the clip norm and each rank's share of a checkpoint follow from it.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from fleetx.common.errors import InputError
from fleetx.common.machine import MANY_BYTES, zero_pages
from fleetx.common.quantized import BLOCK
from fleetx.config.precision import bytes_of
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.quantized import sharded_weight
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.ops.frozen import Frozen, frozen_weight, uses_packed_weights
from fleetx.ops.runtime import assigned
from fleetx.spec.tensor import Origin, Role, TensorSpec


class Placement(Enum):
    SHARDED = "each rank has other values, and their whole gradient"
    REPLICATED = "all ranks have the same values, and compute the same gradient"
    PARTIAL = "all ranks have the same values, and each computes a term of the gradient"


Placements = Mapping[str, Placement]  # for each of PARAMETER_AXES

_UNDIVIDED: Placements = {
    "sharding": Placement.PARTIAL,
    "replicas": Placement.PARTIAL,
    "mp": Placement.REPLICATED,
    "pp": Placement.SHARDED,  # one stage has it
}
_ARRAY_TYPES = {paddle.float32: np.float32, paddle.float16: np.float16, paddle.bfloat16: np.uint16}
_types: ContextVar[WeightTypes | None] = ContextVar("the types of new weights", default=None)


@dataclass(frozen=True, eq=False)
class BlockTag:
    """The parameters of one block share one. Buckets end between blocks."""

    chunk: int  # of the pipeline


@dataclass(eq=False)
class ParameterInfo:
    """A parameter's `info`, which is the only attribute that fleetx gives a tensor."""

    shard: Shard
    role: Role | None = None  # None in a stock layer, whose tensors are whole and initialized
    std: float = 0.0  # of the initial values; 0 leaves those that it was created with
    origin: Origin = Origin.PRETRAINED
    is_expert: bool = False
    mean: float = 0.0  # of the initial values
    parts: tuple[int, ...] = ()  # see `TensorSpec`
    # Under ZeRO-3 the parameter is a placeholder of one value, for a matrix of this shape.
    gathered_shape: tuple[int, ...] | None = None
    placements: Placements = field(default_factory=lambda: _UNDIVIDED)
    block: BlockTag | None = None
    use: Callable[[], AbstractContextManager[Tensor]] | None = None  # ZeRO's way to its values
    gradient_slot: Any = None  # a `GradientSlot`, which takes the place of `grad`

    def sees(self, layout: Layout) -> Layout:
        """Its placements are on these axes."""
        return layout.of_experts if self.is_expert else layout


def info_of(parameter: Tensor) -> ParameterInfo:
    """A stock layer's parameter gets its `info` here."""
    if not hasattr(parameter, "info"):
        parameter.info = ParameterInfo(Shard.whole(parameter.name, parameter.shape))
    return parameter.info


def mark_block(block: nn.Layer, chunk: int) -> None:
    tag = BlockTag(chunk)
    for info in map(info_of, [*block.parameters(), *packed_weights(block)]):
        info.block = info.block or tag


def placements_of(parameter: Tensor) -> Placements:
    return info_of(parameter).placements


def place(parameter: Tensor, axis: str, placement: Placement) -> None:
    info_of(parameter).placements = {**placements_of(parameter), axis: placement}


def tensor_parallel_shard(spec: TensorSpec, layout: Layout) -> Shard:
    whole, mp = Shard.whole(spec.name, spec.shape), layout.mp
    if spec.split_axis is None:
        return whole
    if spec.role != "vocabulary" and (size := spec.shape[spec.split_axis]) % mp.size:
        raise InputError(
            f"Distributed.mp_degree is {mp.size}, which does not divide the {size} of {spec.name}"
        )
    length = spec.shard_length(mp.size)
    return whole.narrow(spec.split_axis, mp.rank * length, length)


class _UntouchedZeros(nn.initializer.Initializer):
    """Paddle would take longer to write zeros than it takes to load the weights over them."""

    def forward(self, parameter: Tensor, block: object = None) -> None:
        dtype = np.dtype(_ARRAY_TYPES[parameter.dtype])
        zeros = np.frombuffer(zero_pages(dtype.itemsize * math.prod(parameter.shape)), dtype)
        values = Tensor(zeros.reshape(parameter.shape), paddle.CPUPlace(), zero_copy=True)
        parameter.get_tensor()._share_data_with(values.get_tensor())


def held_as(types: WeightTypes) -> AbstractContextManager[object]:
    """Around the building of a model, whose weights are otherwise float32."""
    return assigned(_types, types)


def packed_weights(model: nn.Layer) -> list[Frozen]:
    """Each once. They are no parameters, so Paddle does not list them."""
    held = (vars(layer).get("weight") for layer in model.sublayers(include_self=True))
    return list(dict.fromkeys(x for x in held if isinstance(x, Frozen)))


def create_parameter(spec: TensorSpec, layout: Layout, shard: Shard | None = None) -> Tensor:
    """This rank's shard as a matrix or a vector. The engine fills in its initial or stored values.

    `shard` may name a part of the tensor-parallel shard. Within `held_as`, a frozen matrix may be
    packed, and is then no parameter.
    """
    shard, types = shard or tensor_parallel_shard(spec, layout), _types.get() or WeightTypes()
    is_expert = spec.expert is not None
    info = ParameterInfo(shard, spec.role, spec.std, spec.origin, is_expert, spec.mean, spec.parts)
    shape = [shard.size]
    if is_matrix := spec.role not in ("norm", "vector"):
        rows = spec.shard_length(layout.mp.size) if spec.split_axis == 0 else shard.shape[0]
        shape = [rows, math.prod(shard.shape[1:])]
    if packed_type := types.packed_type(spec):
        outputs, inputs = shape if spec.role == "vocabulary" else reversed(shape)
        is_quantized = packed_type != "bfloat16"
        rounds_inputs = is_quantized and not types.suits_any_layout and uses_packed_weights()
        if is_quantized and not rounds_inputs and spec.role != "vocabulary":
            inputs += shard.offset[0] % BLOCK  # so that it has the same blocks in any layout
        if types.suits_any_layout and info.sees(layout).zero_stage == 3:
            parameter = sharded_weight(packed_type, outputs, inputs)
        else:
            parameter = frozen_weight(packed_type, outputs, inputs, rounds_inputs)
    else:
        if is_matrix and info.sees(layout).zero_stage == 3:
            info.gathered_shape, shape = tuple(shape), [1, 1]
        parameter = _constant_parameter(shape, types.dtype(spec), float(spec.role == "norm"))
        parameter.stop_gradient = not spec.trained
    parameter.info = info
    if spec.split_axis is not None:
        place(parameter, "mp", Placement.SHARDED)
    if spec.tied:
        place(parameter, "pp", Placement.PARTIAL)
    return parameter


def _constant_parameter(shape: list[int], dtype: str, value: float) -> Tensor:
    initializer = nn.initializer.Constant(value)
    if not value and bytes_of(dtype) * math.prod(shape) >= MANY_BYTES and not on_gpu():
        initializer = _UntouchedZeros()
    return paddle.create_parameter(shape, dtype, default_initializer=initializer)
