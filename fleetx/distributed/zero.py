"""ZeRO: each rank of the `sharding` axis updates one equal range of every bucket of matrices.

ZeRO-1 keeps optimizer state only for that range, and all-gathers the bucket after each update.
ZeRO-2 also reduce-scatters the bucket's gradient in each backward pass; see gradient_reduction.py.
ZeRO-3 (FSDP) also holds only that range of the weights, and all-gathers a block while it is used.

fleet's sharding wraps a model that was built whole, keeps its own optimizer, and refuses a CPU.
"""

import zlib
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.distributed.buckets import Bucket, BufferPool, Member
from fleetx.distributed.collectives import Group, Pending
from fleetx.distributed.mesh import Layout

Gather = Callable[[], Tensor]

_END = "the end of the pass"
_gathers: dict[int, Gather] = {}  # of the open `regathered` blocks, by the address of the result


def gathered(parameter: Tensor, layout: Layout) -> AbstractContextManager[Tensor]:
    """Yields the parameter's values. Under ZeRO-3 they last only for this block of code."""
    use = parameter.info.use if layout.zero_stage and hasattr(parameter, "info") else None
    return use() if use else nullcontext(parameter)


class WholeBucket:
    """Under ZeRO-1 and 2, the flat buffer of which the bucket's parameters become views."""

    def __init__(self, bucket: Bucket) -> None:
        layout = bucket.layout
        self._group, self._flat = layout.sharding, paddle.zeros([bucket.size], bucket.kind.dtype)
        self.own, self._arriving = bucket.own_part(self._flat), list[Pending]()
        for member in bucket.members:
            view = member.view_in(self._flat)
            paddle.assign(member.parameter.detach(), view)
            view._share_buffer_to(member.parameter)
            member.parameter.info.use = partial(self._use, member)
        # Only the layers of fleetx.nn, whose parameters have a role, wait before they use one.
        self.may_arrive_late = layout.overlaps_weights and all(
            member.parameter.info.role for member in bucket.members
        )

    def start_all_gather(self) -> None:
        self._arriving.append(self._group.start_all_gather(self._flat, self.own))

    def wait(self) -> None:
        while self._arriving:
            self._arriving.pop()()

    def _use(self, member: Member) -> AbstractContextManager[Tensor]:
        self.wait()
        return nullcontext(member.parameter)


class Gatherer:
    """Under ZeRO-3, holds whole the block that is in use, and prefetches the next one.

    Outside the blocks, each bucket is gathered by itself.
    """

    def __init__(self, buckets: list[Bucket], layout: Layout, pool: BufferPool) -> None:
        self._layout, self._pool = layout, pool
        self.order = CollectiveOrder(layout.sharding)
        self.own = {x: paddle.zeros([x.own_size], x.kind.dtype) for x in buckets}
        self._units: dict[str, list[Bucket]] = {}  # by the name of their first tensor
        self._whole: dict[Bucket, Tensor] = {}
        self._arriving: dict[Bucket, Pending] = {}
        self._in_use: str | None = None
        names: dict[object, str] = {}
        for bucket in buckets:
            unit = names.setdefault(bucket.block or bucket, bucket.name)
            self._units.setdefault(unit, []).append(bucket)
            for member in bucket.members:
                member.parameter.info.use = partial(self._use, unit, bucket, member)

    @contextmanager
    def running(self, kind: Hashable) -> Iterator[None]:
        """Around a forward or a backward pass. Passes of one kind use the same blocks."""
        self.release_all()
        with self.order.running(kind):
            self._prefetch()
            yield
        self.release_all()

    def release_all(self) -> None:
        for unit in self._units if self._whole else ():
            self._release(unit)
        self._in_use = None

    def _use(self, unit: str, bucket: Bucket, member: Member) -> AbstractContextManager[Tensor]:
        gather, parameter = partial(self._view, unit, bucket, member), member.parameter
        if parameter.stop_gradient or not paddle.is_grad_enabled():
            return regathered(gather(), gather)
        whole = _Gathered.apply(parameter, gather)
        whole.info = parameter.info  # it stands in for the parameter, whose slot takes its gradient
        return regathered(whole, gather)

    def _view(self, unit: str, bucket: Bucket, member: Member) -> Tensor:
        if unit != self._in_use:
            self.order.check(unit)
            if self._in_use:
                self._release(self._in_use)
            self._in_use = unit
            self._start(unit)
            self._prefetch()
        self._wait(bucket)
        return member.view_in(self._whole[bucket])

    def _prefetch(self) -> None:
        if self._layout.overlaps_weights and (unit := self.order.next_among(self._units)):
            self._start(unit)

    def _start(self, unit: str) -> None:
        for bucket in self._units[unit]:
            if bucket not in self._whole:
                whole = self._whole[bucket] = self._pool.take(bucket.size, bucket.kind.dtype)
                self._arriving[bucket] = bucket.layout.sharding.start_all_gather(
                    whole, self.own[bucket]
                )

    def _wait(self, bucket: Bucket) -> None:
        if pending := self._arriving.pop(bucket, None):
            pending()

    def _release(self, unit: str) -> None:
        for bucket in self._units[unit]:
            if bucket in self._whole:
                self._wait(bucket)
                self._pool.give_back(self._whole.pop(bucket))


class CollectiveOrder:
    """Holds the ranks of ZeRO-3 to one order of collectives.

    If ranks called different blocks, each would get parts of the wrong weights, and nothing would
    tell. So they compare each event of the first pass of a kind. Later passes must repeat it.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._fault = group, ""
        self._agreed: dict[Hashable, list[str]] = {}
        self._expected: list[str] | None = None
        self._seen: list[str] | None = None  # None outside a pass

    @contextmanager
    def running(self, kind: Hashable) -> Iterator[None]:
        self._expected, self._seen = self._agreed.get(kind), []
        try:
            yield
            self.check(_END)
            self._agreed[kind] = self._seen
        except Exception:
            if self._fault:  # Paddle wraps an error from within backward
                raise InputError(self._fault) from None
            raise
        finally:
            self._expected = self._seen = None

    def forget(self) -> None:
        self._agreed.clear()

    def check(self, event: str) -> None:
        """Call it before each collective of the group."""
        if self._seen is None:
            return
        if self._expected is None:
            own = paddle.full([1], zlib.crc32(event.encode()), "int64")
            if len(set(self._group.all_gather(own).flatten().tolist())) > 1:
                self._refuse(f"this rank came to {event}, and another rank did not")
        elif (expected := self._expected[len(self._seen)]) != event:
            self._refuse(f"this pass came to {event}, where the first came to {expected}")
        self._seen.append(event)

    def next_among(self, events: Container[str]) -> str | None:
        """The first of them that is still to come in this pass, if that is known."""
        coming = self._expected[len(self._seen or ()) :] if self._expected else ()
        return next((event for event in coming if event in events), None)

    def _refuse(self, cause: str) -> None:
        self._fault = (
            "under ZeRO-3, every pass on every rank must call the same layers of fleetx.nn in the "
            f"same order, but {cause}; set Distributed.sharding.sharding_stage to 2"
        )
        raise InputError(self._fault)


class _Gathered(paddle.autograd.PyLayer):
    """Ties the gathered values to their parameter, whose hook then tells that backward is past."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, gather: Gather) -> Tensor:
        ctx.slot = parameter.info.gradient_slot
        ctx.set_materialize_grads(False)  # most ops write to the slot themselves
        return gather()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> None:
        if gradient is not None:
            ctx.slot.add(gradient)


@contextmanager
def regathered(whole: Tensor, gather: Gather) -> Iterator[Tensor]:
    """Ops within this block that would save `whole` for backward save `gather` instead.

    So its memory may serve another tensor meanwhile. This holds for stock ops too.
    """
    # Paddle has one pair of hooks, and leaving a block clears it.
    hooks = nullcontext() if _gathers else paddle.autograd.saved_tensors_hooks(_pack, _unpack)
    _gathers[address := whole.data_ptr()] = gather
    try:
        with hooks:
            yield whole
    finally:
        del _gathers[address]


def _pack(saved: Tensor | None) -> Tensor | Gather | None:
    return None if saved is None else _gathers.get(saved.data_ptr(), saved)


def _unpack(saved: Tensor | Gather | None) -> Tensor | None:
    return saved if saved is None or isinstance(saved, Tensor) else saved()
