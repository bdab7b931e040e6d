"""A parameter's placement on each axis of the mesh.

The gradient reduction, the clip norm and each rank's share of a checkpoint follow from it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import paddle
from paddle import Tensor, nn

from fleetx.common.errors import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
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


@dataclass(frozen=True)
class ParameterInfo:
    """A parameter's `info`. Stock layers have none: theirs are whole, and already initialized."""

    shard: Shard
    std: float = 0.0  # of the initial values; 0 leaves those that it was created with
    origin: Origin = Origin.PRETRAINED
    # Under ZeRO-3 the parameter is a placeholder of one value, for a matrix of this shape.
    gathered_shape: tuple[int, ...] | None = None
    role: Role | None = None
    is_expert: bool = False

    def sees(self, layout: Layout) -> Layout:
        """Its placements are on these axes."""
        return layout.of_experts if self.is_expert else layout


@dataclass(frozen=True, eq=False)
class BlockTag:
    """The parameters of one block share one. Buckets end between blocks."""

    chunk: int  # of the pipeline


def mark_block(block: nn.Layer, chunk: int) -> None:
    tag = BlockTag(chunk)
    for parameter in block.parameters():
        parameter.block_tag = block_of(parameter) or tag


def block_of(parameter: Tensor) -> BlockTag | None:
    return getattr(parameter, "block_tag", None)


def placements_of(parameter: Tensor) -> Placements:
    return getattr(parameter, "mesh_placements", _UNDIVIDED)  # `placements` is Paddle's own


def place(parameter: Tensor, axis: str, placement: Placement) -> None:
    parameter.mesh_placements = {**placements_of(parameter), axis: placement}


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


def create_parameter(spec: TensorSpec, layout: Layout, shard: Shard | None = None) -> Tensor:
    """This rank's shard as a matrix or a vector. The engine fills in its initial or stored values.

    `shard` may name a part of the tensor-parallel shard.
    """
    shard, gathered_shape = shard or tensor_parallel_shard(spec, layout), None
    shape = [shard.size]
    if spec.role not in ("norm", "vector"):
        rows = spec.shard_length(layout.mp.size) if spec.split_axis == 0 else shard.shape[0]
        shape = [rows, math.prod(shard.shape[1:])]
        if (layout if spec.expert is None else layout.of_experts).zero_stage == 3:
            gathered_shape, shape = tuple(shape), [1, 1]
    constant = paddle.nn.initializer.Constant(float(spec.role == "norm"))
    parameter = paddle.create_parameter(shape, "float32", default_initializer=constant)
    parameter.stop_gradient = not spec.trained
    parameter.info = ParameterInfo(
        shard, spec.std, spec.origin, gathered_shape, spec.role, spec.expert is not None
    )
    if spec.split_axis is not None:
        place(parameter, "mp", Placement.SHARDED)
    if spec.tied:
        place(parameter, "pp", Placement.PARTIAL)
    return parameter
