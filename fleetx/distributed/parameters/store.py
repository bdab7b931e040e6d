"""Gives a built model's parameters their storage: types, buckets, ZeRO's ranges and masters."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import Tensor, nn

from fleetx.common.machine import return_freed_memory
from fleetx.config.precision import PrecisionPolicy
from fleetx.distributed.buckets import Bucket, BufferPool, Member, flat_view, plan_buckets
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import (
    ParameterInfo,
    Placement,
    info_of,
    packed_weights,
)
from fleetx.distributed.parameters.quantized import ShardedWeight, require_same_packing
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import Weight
from fleetx.distributed.zero import Gatherer, WholeBucket
from fleetx.ops.runtime import amp
from fleetx.ops.runtime.differentiable import alias
from fleetx.spec.tensor import Origin


class ParameterStore:
    """`weights` lists what this rank holds of the parameters and the persistent buffers."""

    def __init__(
        self,
        model: nn.Layer,
        layout: Layout,
        precision: PrecisionPolicy | None = None,
        offloads: bool = False,
    ) -> None:
        """If it `offloads`, each trained weight has a master on the GPU's host."""
        self._layout, self.pool, self.offloads = layout, BufferPool(), offloads
        self.tensors = tensors = _tensors_of(model)
        self.has_frozen_base = any(x.info.origin is Origin.FROZEN_BASE for x in tensors)
        self._has_masters = bool(precision and precision.has_masters)
        # Masters start from these, since stock layers have their initial values already. Our large
        # matrices have none yet, and are in 16 bits from the start.
        self._uncast: dict[ParameterInfo, Tensor] = {}
        if self._has_masters:
            self._uncast = {x.info: alias(x) for x in tensors if x.dtype == paddle.float32}
        if precision:
            amp.cast_weights(model, precision)

        quantized = [x for x in packed_weights(model) if isinstance(x, ShardedWeight)]
        if quantized:
            require_same_packing(layout.control)
        stand_ins = {x.stand_in.info: x for x in quantized}
        self.buckets = plan_buckets([*tensors, *(x.stand_in for x in quantized)], layout, offloads)
        gathered = [bucket for bucket in self.buckets if bucket.kind.is_gathered]
        self.gatherer = Gatherer(gathered, layout, self.pool) if gathered else None
        self._whole_buckets: list[WholeBucket] = []
        pieces: dict[ParameterInfo, list[Weight]] = {}
        for bucket in (bucket for bucket in self.buckets if bucket.kind.is_sharded):
            own = self._own_range(bucket)
            for member in bucket.members:
                if (info := member.parameter.info) in stand_ins:
                    stand_ins[info].hold(own, bucket.own_start - member.start)
                else:
                    pieces[info] = [*self._pieces(member, bucket, own)]
        self.weights: list[Weight] = []
        for tensor in tensors:
            is_sharded = tensor.info in pieces
            self.weights += pieces[tensor.info] if is_sharded else [self._unsharded(tensor)]

    def running(self, kind: Hashable) -> AbstractContextManager[None]:
        """Around each forward and each backward pass."""
        return self.gatherer.running(kind) if self.gatherer else nullcontext()

    def refresh(self) -> None:
        """Brings the model up to date after anything but the optimizer wrote `values`."""
        for weight in self.weights:
            weight.refresh_copy()
        self.all_gather_updates()
        self.await_updates()
        return_freed_memory()

    def all_gather_updates(self) -> None:
        """In the model's order, so that the next forward pass need not wait for all."""
        if self.gatherer:
            self.gatherer.release_all()
        for bucket in self._whole_buckets:
            bucket.start_all_gather()
        for bucket in self._whole_buckets:
            if not bucket.may_arrive_late:
                bucket.wait()

    def await_updates(self) -> None:
        for bucket in self._whole_buckets:
            bucket.wait()

    def _needs_master(self, tensor: Tensor) -> bool:
        """A frozen base is neither updated nor saved."""
        is_narrow = tensor.dtype in (paddle.float16, paddle.bfloat16)
        return self._has_masters and is_narrow and tensor.info.origin is not Origin.FROZEN_BASE

    def _unsharded(self, tensor: Tensor) -> Weight:
        view, uncast = tensor.detach(), self._uncast.pop(tensor.info, None)
        if not self._needs_master(tensor):
            return self._weight(tensor, tensor.info.shard, view)
        master = view.astype("float32") if uncast is None else uncast
        return self._weight(tensor, tensor.info.shard, master, copy=view)

    def _own_range(self, bucket: Bucket) -> Tensor:
        if self.gatherer and bucket.kind.is_gathered:
            return self.gatherer.own[bucket]
        self._whole_buckets.append(WholeBucket(bucket))
        return self._whole_buckets[-1].own

    def _pieces(self, member: Member, bucket: Bucket, own: Tensor) -> Iterator[Weight]:
        """Those of the member that lie in `own`, this rank's range of the bucket."""
        tensor = member.parameter
        first = bucket.own_start - member.start  # among the tensor's values, or outside them
        uncast = self._uncast.pop(tensor.info, None)
        for start, piece in tensor.info.shard.pieces(first, first + bucket.own_size):
            view = flat_view(own, start - first, piece.size)
            if not self._needs_master(tensor):
                yield self._weight(tensor, piece, view, start=start)
            elif bucket.kind.is_gathered or uncast is None:
                yield self._weight(tensor, piece, view.astype("float32"), view, start)
            else:
                master = flat_view(uncast.flatten(), start, piece.size).clone()
                yield self._weight(tensor, piece, master, view, start)

    def _weight(
        self,
        tensor: Tensor,
        shard: Shard,
        values: Tensor,
        copy: Tensor | None = None,
        start: int | None = None,
    ) -> Weight:
        placements, layout = tensor.info.placements, tensor.info.sees(self._layout)
        if start is not None:
            placements = {**placements, "sharding": Placement.SHARDED}
        copy_on = frozenset(
            axis
            for axis, placement in placements.items()
            if placement is not Placement.SHARDED and layout.holders(axis).rank > 0
        )
        if self.offloads and not tensor.stop_gradient:
            values, copy = values.cpu(), values if copy is None else copy
        return Weight(tensor, shard, values, placements, copy_on, copy, start or 0)


def _tensors_of(model: nn.Layer) -> list[Tensor]:
    """Each once, and with an `info`. A stock layer's is named by its first place in the model."""
    tensors: dict[ParameterInfo, Tensor] = {}
    for name, tensor in model.state_dict().items():
        if (info := info_of(tensor)).role is None and info not in tensors:
            info.shard = Shard.whole(name, tensor.shape)
        tensors[info] = tensor
    return list(tensors.values())
