"""The part of each of the model's tensors that this rank updates, in float32."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control.agreement import agree_among_holders
from fleetx.distributed.initial import normal_values
from fleetx.distributed.layout import Layout
from fleetx.distributed.parameter import Spec, await_rows, gather_rows, rows_per_rank
from fleetx.distributed.shard import Shard


@dataclass
class Weight:
    parameter: Tensor
    spec: Spec
    shard: Shard  # of `values`
    values: Tensor  # a view of the parameter, or its float32 master
    is_sharded: bool  # divided by rows among the sharding ranks
    is_primary: bool  # of the ranks that hold these values, this one counts them
    is_primary_in_replica: bool  # of those within this data-parallel replica, it is the first
    copy: Tensor | None = None  # the 16-bit view that follows a master

    @property
    def is_trained(self) -> bool:
        return not self.parameter.stop_gradient

    @property
    def may_change_in_a_pass(self) -> bool:
        """A stock layer's buffer. Batch norms keep theirs in frozen vectors."""
        tensor = self.parameter
        is_frozen_matrix = isinstance(tensor, EagerParamBase) and tensor.ndim > 1
        return not (self.is_trained or hasattr(tensor, "spec") or is_frozen_matrix)

    @property
    def has_whole_parameter(self) -> bool:
        """Whether the parameter also holds rows that other sharding ranks update."""
        return self.is_sharded and self.spec.whole_rows is None


def collect_weights(
    model: nn.Layer, layout: Layout, cast: Callable[[nn.Layer], None] | None = None
) -> list[Weight]:
    """Lists parameters and persistent buffers. `cast` may turn parameters to 16 bits meanwhile."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict().items():
        tensors.setdefault(id(tensor), (name, tensor))
    weights = [_describe(name, tensor, layout) for name, tensor in tensors.values()]
    if cast:
        for weight in weights:
            weight.values = weight.values.clone()
        cast(model)
        for weight in weights:
            view = _own_view(weight.parameter, weight.has_whole_parameter, layout)
            if view.dtype == weight.values.dtype:
                weight.values = view
            else:
                weight.copy = view
    return weights


def initialise(weights: list[Weight], seed: int) -> None:
    for weight in weights:
        if weight.spec.std:
            write_values(weight.values, normal_values(weight.shard, seed, weight.spec.std))
        heartbeat.beat()


def require_equal_replicas(weights: list[Weight], layout: Layout) -> None:
    """All ranks raise InputError unless those that hold the same weights have the same bits."""
    if layout.world.size == 1:
        return
    checksums: dict[str, int] = {}
    for weight in weights:
        places = {
            f"pipeline stage {layout.pp.rank}": layout.pp.size > 1 and not weight.spec.tied,
            f"tensor-parallel rank {layout.mp.rank}": layout.mp.size > 1 and weight.spec.mp_split,
            f"sharding rank {layout.sharding.rank}": weight.is_sharded,
        }
        part = " of ".join(["their checksum", *filter(places.get, places)])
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
        if weight.copy is not None:
            _overwrite(weight.copy, weight.values.astype(weight.copy.dtype))
    share_updates(weights, layout)
    await_updates(weights)


def share_updates(weights: list[Weight], layout: Layout) -> None:
    """At sharding stages 1 and 2, gives every rank the rows that the others updated."""
    for weight in weights:
        if not weight.has_whole_parameter:
            continue
        parameter, own = weight.parameter, weight.values if weight.copy is None else weight.copy
        if (rows := parameter.shape[0]) % layout.sharding.size:
            _overwrite(parameter.detach(), gather_rows(own, rows, layout.sharding))
            continue
        parameter.arriving = layout.sharding.start_gather_(parameter.detach(), own)
        # Only our own layers, whose parameters have a spec, wait before they use a weight.
        if not (layout.overlaps_weights and hasattr(parameter, "spec")):
            await_rows(parameter)


def await_updates(weights: list[Weight]) -> None:
    for weight in weights:
        await_rows(weight.parameter)


def write_values(tensor: Tensor, values: np.ndarray) -> None:
    """Writes a shard's values into the tensor that holds it, and leaves the padding."""
    if values.size:
        flat = paddle.to_tensor(values.reshape(-1), place=tensor.place).astype(tensor.dtype)
        _overwrite(tensor.reshape([-1])[: values.size], flat)


def read_values(tensor: Tensor, shard: Shard) -> np.ndarray:
    """A shard's values without the padding. On a CPU this is a view, not a copy."""
    array = np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() else tensor.numpy()
    return array.reshape(-1)[: shard.size].reshape(shard.shape)


def _overwrite(view: Tensor, source: Tensor) -> None:
    if view.size:
        paddle.assign(source, view)


def _describe(name: str, tensor: Tensor, layout: Layout) -> Weight:
    spec = getattr(tensor, "spec", None) or Spec(Shard.whole(name, tensor.shape))
    # Vectors are a thousandth of a model, so all sharding ranks keep them.
    divisible = layout.sharding_stage > 0 and tensor.ndim > 1 and not tensor.stop_gradient
    is_whole, shard = divisible and spec.whole_rows is None, spec.shard
    if is_whole:
        rows = rows_per_rank(tensor.shape[0], layout.sharding)
        shard = shard.narrow(0, layout.sharding.rank * rows, rows)
    is_sharded = is_whole or spec.whole_rows is not None
    is_first = (
        (is_sharded or layout.sharding.rank == 0)
        and (spec.mp_split or layout.mp.rank == 0)
        and (not spec.tied or layout.is_first_stage)
    )
    values, is_primary = _own_view(tensor, is_whole, layout), is_first and layout.replicas.rank == 0
    return Weight(tensor, spec, shard, values, is_sharded, is_primary, is_first)


def _own_view(tensor: Tensor, take_rows: bool, layout: Layout) -> Tensor:
    if not take_rows:
        return tensor.detach()
    rows = rows_per_rank(tensor.shape[0], layout.sharding)
    return tensor.detach()[layout.sharding.rank * rows : (layout.sharding.rank + 1) * rows]
