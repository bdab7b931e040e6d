"""Lays parameters end to end in buckets, each of which is one flat buffer and one collective.

The buckets follow from the model and the layout alone. What a rank's passes happen to touch never
decides what it sends. fleet's FusedCommBuffer waits for a gradient of each weight, so ranks that
use different layers would start different collectives.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import paddle
from paddle import Tensor

from fleetx.config.parallel import bucket_limit
from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.parameters.placement import BlockTag, Placement

_ALIGNMENT = 64  # values; matmuls and the optimizer's kernel read aligned memory fastest


@dataclass(frozen=True, eq=False)
class Member:
    parameter: Tensor
    shape: tuple[int, ...]
    start: int  # in the bucket

    def view_in(self, flat: Tensor) -> Tensor:
        return flat_view(flat, self.start, math.prod(self.shape)).reshape(self.shape)


class Kind(NamedTuple):
    """What the members of a bucket have in common."""

    partial_axes: tuple[str, ...]  # along which the gradients are summed, in that order
    is_trained: bool
    is_sharded: bool = False  # ZeRO divides the bucket
    is_gathered: bool = False  # under ZeRO-3 it exists whole only while it is used
    dtype: object = None  # of a sharded bucket's parameters
    mp_placement: Placement | None = None  # likewise
    tied_name: str = ""  # both ends of a pipeline must divide a tied tensor alike
    has_own_axes: bool = False  # they are experts', and expert parallelism is on


class Bucket:
    def __init__(self, tensors: list[Tensor], kind: Kind, layout: Layout) -> None:
        *starts, end = accumulate((_aligned(math.prod(_shape(x))) for x in tensors), initial=0)
        self.members = [Member(x, _shape(x), at) for x, at in zip(tensors, starts, strict=True)]
        first = tensors[0].info
        self.kind, self.block, self.layout = kind, first.block, first.sees(layout)
        # Equal on all ranks, whichever experts they have.
        self.name = re.sub(r"(?<=\.experts)\.\d+", "", first.shard.name)
        # Under ZeRO a rank owns one equal range of the bucket, wherever that cuts its tensors.
        group = self.layout.sharding if kind.is_sharded else Group()
        self.own_size = _aligned(-(-end // group.size))
        self.own_start, self.size = group.rank * self.own_size, group.size * self.own_size

    def own_part(self, flat: Tensor) -> Tensor:
        return flat_view(flat, self.own_start, self.own_size)


def plan_buckets(tensors: Sequence[Tensor], layout: Layout, offloads: bool) -> list[Bucket]:
    """In the model's order. A tensor whose gradient is neither sent nor widened is in none."""
    by_kind: dict[Kind, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        kind = _kind_of(tensor, layout)
        is_narrow = tensor.dtype in (paddle.float16, paddle.bfloat16)
        if kind.is_sharded or (kind.is_trained and (kind.partial_axes or is_narrow or offloads)):
            by_kind[kind].append(tensor)
    buckets = [
        Bucket(members, kind, layout)
        for kind, alike in by_kind.items()
        for members in _filled(alike, kind, layout)
    ]
    order = {tensor.info: number for number, tensor in enumerate(tensors)}
    return sorted(buckets, key=lambda bucket: order[bucket.members[0].parameter.info])


def flat_view(flat: Tensor, start: int, size: int) -> Tensor:
    return flat._slice(start, start + size)  # unlike flat[a:b], it never copies


class BufferPool:
    """Keeps the flat buffers that ZeRO-2 and 3 need for a moment, which a CPU would fault in anew.

    A buffer may be given back as soon as its last use is queued.
    """

    def __init__(self) -> None:
        self._free: dict[tuple[int, object], list[Tensor]] = defaultdict(list)

    def take(self, size: int, dtype: object) -> Tensor:
        free = self._free[size, dtype]
        return free.pop() if free else paddle.zeros([size], dtype)

    def give_back(self, flat: Tensor) -> None:
        self._free[flat.shape[0], flat.dtype].append(flat)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.info.gathered_shape or tuple(tensor.shape)


def _kind_of(parameter: Tensor, layout: Layout) -> Kind:
    info = parameter.info
    has_own_axes, layout = info.sees(layout) is not layout, info.sees(layout)
    axes = tuple(
        axis
        for axis in PARAMETER_AXES
        if info.placements[axis] is Placement.PARTIAL and layout.holders(axis).size > 1
    )
    tied_name = info.shard.name if "pp" in axes else ""
    kind = Kind(axes, not parameter.stop_gradient, tied_name=tied_name, has_own_axes=has_own_axes)
    is_gathered = info.gathered_shape is not None
    # Vectors are a thousandth of a model, so ZeRO leaves them on all ranks.
    if not (is_gathered or (layout.zero_stage and kind.is_trained and parameter.ndim > 1)):
        return kind
    return kind._replace(
        is_sharded=True,
        is_gathered=is_gathered,
        dtype=parameter.dtype,
        mp_placement=info.placements["mp"] if layout.mp.size > 1 else None,
    )


def _filled(tensors: list[Tensor], kind: Kind, layout: Layout) -> Iterator[list[Tensor]]:
    """A bucket takes whole blocks up to its limit. ZeRO-3 gathers each block by itself."""

    def side(tensor: Tensor) -> BlockTag | int | None:
        block = tensor.info.block
        if kind.is_gathered:
            return block
        return block.chunk if block and layout.chunks_per_stage > 1 else None

    limit = bucket_limit(layout.data_ranks)
    for _, together in groupby(tensors, side):
        members: list[Tensor] = []
        filled = 0
        for _, same_block in groupby(together, lambda x: x.info.block or x.info):
            unit = list(same_block)
            size = sum(math.prod(_shape(tensor)) for tensor in unit)
            if members and filled + size > limit:
                yield members
                members, filled = [], 0
            members, filled = members + unit, filled + size
        yield members


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
