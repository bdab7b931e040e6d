"""The part of each of the model's tensors that this rank updates, in float32."""

import zlib
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from fleetx.common.heartbeat import heartbeat
from fleetx.config.precision import PrecisionPolicy
from fleetx.distributed import zero
from fleetx.distributed.control.agreement import agree_among_holders
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.parameters.initialization import normal_values
from fleetx.distributed.parameters.placement import (
    ParameterInfo,
    Placement,
    Placements,
    placements_of,
)
from fleetx.distributed.parameters.shard import Shard
from fleetx.ops import amp


@dataclass
class Weight:
    parameter: Tensor
    info: ParameterInfo
    shard: Shard  # of `values`
    values: Tensor  # a view of the parameter, or its float32 master
    placements: Placements  # of `values`
    copy_on: frozenset[str]  # the axes along which a lower rank holds the same values
    copy: Tensor | None = None  # the 16-bit view that follows a master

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
        return not (self.is_trained or hasattr(tensor, "info") or is_frozen_matrix)

    @property
    def has_whole_parameter(self) -> bool:
        """Whether the parameter also holds rows that other ranks update, as in ZeRO-1 and 2."""
        return self.placements["sharding"] is Placement.SHARDED and self.info.whole_rows is None


def collect_weights(
    model: nn.Layer, layout: Layout, precision: PrecisionPolicy | None = None
) -> list[Weight]:
    """Lists parameters and persistent buffers, and casts the model as `precision` says."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict().items():
        tensors.setdefault(id(tensor), (name, tensor))
    weights = [_describe(name, tensor, layout) for name, tensor in tensors.values()]
    if precision and precision.has_masters:
        for weight in weights:
            weight.values = weight.values.clone()
        amp.cast_weights(model, precision)
        for weight in weights:
            view = _own_view(weight.parameter, weight.has_whole_parameter, layout)
            if view.dtype == weight.values.dtype:
                weight.values = view
            else:
                weight.copy = view
    return weights


def initialize(weights: list[Weight], seed: int) -> None:
    for weight in weights:
        if weight.info.std:
            write_values(weight.values, normal_values(weight.shard, seed, weight.info.std))
        heartbeat.beat()


def require_equal_replicas(weights: list[Weight], layout: Layout) -> None:
    """All ranks raise InputError unless those that hold the same weights have the same bits."""
    if layout.world.size == 1:
        return
    checksums: dict[str, int] = {}
    for weight in weights:
        holders = [
            f"{title} {layout[axis].rank}"
            for axis, title in PARAMETER_AXES.items()
            if weight.placements[axis] is Placement.SHARDED and layout[axis].size > 1
        ]
        part = " of ".join(["their checksum", *holders])
        described = zlib.crc32(repr(weight.shard).encode(), checksums.get(part, 0))
        checksums[part] = zlib.crc32(read_values(weight.values, weight.shard).tobytes(), described)
        heartbeat.beat()
    advice = (
        "build_model must give the same on every rank, so seed any generator but Paddle's, and "
        "give every host the same files"
    )
    agree_among_holders(layout.control, "the initial weights", checksums, advice)


def refresh_parameters(weights: list[Weight], layout: Layout) -> None:
    """Brings the model up to date after `values` were written by anything but the optimizer."""
    for weight in weights:
        if weight.copy is not None and weight.copy.size:
            paddle.assign(weight.values.astype(weight.copy.dtype), weight.copy)
    all_gather_updates(weights, layout)
    await_updates(weights)


def all_gather_updates(weights: list[Weight], layout: Layout) -> None:
    for weight in weights:
        if weight.has_whole_parameter:
            own = weight.values if weight.copy is None else weight.copy
            zero.all_gather_update(weight.parameter, own, layout)


def await_updates(weights: list[Weight]) -> None:
    for weight in weights:
        zero.await_rows(weight.parameter)


def write_values(tensor: Tensor, values: np.ndarray) -> None:
    """Writes a shard's values into the tensor that holds it, and leaves the padding."""
    if values.size:
        flat = paddle.to_tensor(values.reshape(-1), place=tensor.place).astype(tensor.dtype)
        paddle.assign(flat, tensor.reshape([-1])[: values.size])


def read_values(tensor: Tensor, shard: Shard) -> np.ndarray:
    """A shard's values without the padding. On a CPU this is a view, not a copy."""
    array = np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() else tensor.numpy()
    return array.reshape(-1)[: shard.size].reshape(shard.shape)


def _describe(name: str, tensor: Tensor, layout: Layout) -> Weight:
    info = getattr(tensor, "info", None) or ParameterInfo(Shard.whole(name, tensor.shape))
    shard, placements = info.shard, placements_of(tensor)
    # Vectors are a thousandth of a model, so ZeRO leaves them on all ranks.
    is_divisible = layout.zero_stage > 0 and tensor.ndim > 1 and not tensor.stop_gradient
    if takes_rows := is_divisible and info.whole_rows is None:
        shard = shard.narrow(0, *zero.own_rows(tensor.shape[0], layout.sharding))
        placements = {**placements, "sharding": Placement.SHARDED}
    copy_on = frozenset(
        axis
        for axis, placement in placements.items()
        if placement is not Placement.SHARDED and layout.holders(axis).rank > 0
    )
    return Weight(tensor, info, shard, _own_view(tensor, takes_rows, layout), placements, copy_on)


def _own_view(tensor: Tensor, takes_rows: bool, layout: Layout) -> Tensor:
    if not takes_rows:
        return tensor.detach()
    first, count = zero.own_rows(tensor.shape[0], layout.sharding)
    return tensor.detach()[first : first + count]
