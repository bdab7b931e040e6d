"""A bucket's gradients, in one flat float32 buffer."""

import math

import paddle
from paddle import Tensor

from fleetx.distributed.buckets import Bucket, BufferPool, Member, flat_view
from fleetx.distributed.collectives import Pending


class GradientBuffer:
    """Under ZeRO-2 and 3 it is whole only during a backward pass, and this rank keeps its range."""

    def __init__(self, bucket: Bucket, pool: BufferPool) -> None:
        self.bucket, self._pool = bucket, pool
        self.is_transient = bucket.kind.is_sharded and bucket.layout.zero_stage >= 2
        self._whole = None if self.is_transient else paddle.empty([bucket.size], "float32")
        self.own = (
            paddle.empty([bucket.own_size], "float32")
            if self.is_transient
            else bucket.own_part(self._whole)
        )
        self.slots = [GradientSlot(self, member) for member in bucket.members]
        self._pending: Pending | None = None
        self.clear()

    def clear(self) -> None:
        """Nothing is zeroed: the first gradient of a step overwrites the last step's."""
        self.finish()
        self._written: set[Member] = set()
        self.axes_left = list(self.bucket.kind.partial_axes)
        self._has_sum = False
        self.is_closed = False  # to further gradients, since its collective has started
        self.was_late = False  # one came nonetheless, and is lost

    def open(self, member: Member) -> tuple[Tensor, bool]:
        if self.is_closed:
            self.was_late = True
            return paddle.empty(member.shape, "float32"), False
        has_values = member in self._written
        self._written.add(member)
        return member.view_in(self._taken()), has_values

    def close(self) -> None:
        """A weight that no pass has used gets a gradient of zero."""
        if self.is_closed:
            return
        if self._written:
            for member in self.bucket.members:
                if member not in self._written:
                    member.view_in(self._taken()).zero_()
        else:
            self._taken().zero_()
        self.is_closed = True

    def start(self, axis: str) -> None:
        """Starts the sum over the ranks along one axis."""
        group = self.bucket.layout.holders(axis)
        if axis == "sharding" and self.bucket.kind.is_sharded:
            self._pending = group.start_reduce_scatter(
                self.bucket.own_part(self._whole), self._whole
            )
        else:
            self._pending = group.start_all_reduce(self.own)
        self.axes_left = [other for other in self.axes_left if other != axis]

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        summed = pending()
        if self.is_transient and self._whole is not None:
            self.own.add_(summed) if self._has_sum else paddle.assign(summed, self.own)
            self._pool.give_back(self._whole)
            self._whole, self._has_sum = None, True

    def reopen(self) -> None:
        """For the next backward pass, under ZeRO-2 and 3."""
        self.finish()
        self._written, self.is_closed = set(), False

    def _taken(self) -> Tensor:
        if self._whole is None:
            self._whole = self._pool.take(self.bucket.size, paddle.float32)
        return self._whole


class GradientSlot:
    """A parameter's `gradient_slot`: where its gradient goes, in place of `grad`."""

    def __init__(self, buffer: GradientBuffer, member: Member) -> None:
        self.buffer, self.member = buffer, member
        member.parameter.gradient_slot = self

    def open(self) -> tuple[Tensor, bool]:
        """A tensor to write the gradient to, and whether it holds an earlier one to add to."""
        return self.buffer.open(self.member)

    def add(self, gradient: Tensor) -> None:
        target, has_values = self.open()
        gradient = gradient.detach().astype("float32").contiguous()
        target.add_(gradient) if has_values else paddle.assign(gradient, target)

    def reduced(self, start: int, shape: list[int]) -> Tensor:
        """The part of the summed gradient from this value of the parameter on."""
        first = self.member.start + start - self.buffer.bucket.own_start
        return flat_view(self.buffer.own, first, math.prod(shape)).reshape(shape)
