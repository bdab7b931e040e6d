"""Reduces each gradient along the axes on which its placement is partial.

A bucket's collective starts as soon as backward is past all of its weights, and so overlaps the
earlier layers' backward. The buckets start in a fixed order, from the model's end. A weight that a
rank did not use only delays them on that rank, until the end of the pass.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import paddle
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.distributed.buckets import Bucket, BufferPool, Member, flat_view
from fleetx.distributed.collectives import Pending
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import Weight
from fleetx.ops.runtime.differentiable import adopt_gradient

_DATA_AXES = ("sharding", "replicas")


class GradientBuffer:
    """A bucket's gradients, in one flat float32 buffer.

    Under ZeRO-2 and 3 it is whole only during a backward pass, and this rank keeps its range.
    A 16-bit buffer left the worst gradient 56% off after 1,536 micro-batches, and this one 0.5%.
    """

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
            _write(summed, self.own, self._has_sum)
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
    """Where a parameter's gradient goes, in place of `grad`."""

    def __init__(self, buffer: GradientBuffer, member: Member) -> None:
        self.buffer, self.member = buffer, member
        member.parameter.info.gradient_slot = self

    def open(self) -> tuple[Tensor, bool]:
        """A tensor to write the gradient to, and whether it holds an earlier one to add to."""
        return self.buffer.open(self.member)

    def add(self, gradient: Tensor) -> None:
        target, has_values = self.open()
        gradient = gradient.detach().astype("float32").contiguous()
        _write(gradient, target, has_values)

    def reduced(self, start: int, shape: list[int]) -> Tensor:
        """The part of the summed gradient from this value of the parameter on."""
        first = self.member.start + start - self.buffer.bucket.own_start
        return flat_view(self.buffer.own, first, math.prod(shape)).reshape(shape)


class GradientReducer:
    """Sums, never averages: the optimizer divides by the job's count of targets."""

    def __init__(self, store: ParameterStore, layout: Layout) -> None:
        self._store, self._layout = store, layout
        self._weights = [weight for weight in store.weights if weight.is_trained]
        trained = [bucket for bucket in reversed(store.buckets) if bucket.kind.is_trained]
        self._buffers = [GradientBuffer(bucket, store.pool) for bucket in trained]
        self._slots = [slot for buffer in self._buffers for slot in buffer.slots]
        for number, slot in enumerate(self._slots):
            # Python's collector cannot see through Paddle's hooks.
            hook = partial(_call_if_alive, weakref.WeakMethod(self._collect), number)
            slot.member.parameter._register_backward_hook(hook)
        self._early = set(filter(self._may_start_early, self._buffers))
        self._queue: deque[GradientBuffer] = deque()
        self._awaited: dict[GradientBuffer, set[GradientSlot]] = {}
        self._in_flight: GradientBuffer | None = None  # among the transient ones
        self._passes_left: Counter[int] = Counter()  # by chunk
        self._is_first_step, self._misused = True, ""

    def expect(self, passes: int) -> None:
        """Call before a step with that many backward passes of each chunk."""
        self._passes_left = Counter(dict.fromkeys(self._layout.own_chunks, passes))

    @contextmanager
    def backward_of(self, chunk: int) -> Iterator[None]:
        self._passes_left[chunk] -= 1
        due = [
            buffer
            for buffer in self._buffers
            if buffer.is_transient or (not self._passes_left[chunk] and _data_axis(buffer))
            if self._chunk_of(buffer) == chunk
        ]
        self._finish_in_flight()
        self._queue = deque(buffer for buffer in due if buffer in self._early)
        self._awaited = {buffer: set(buffer.slots) for buffer in self._queue}
        with self._store.running(("backward", chunk)):
            yield
            if self._misused:
                raise InputError(
                    f"{self._misused} is used outside its layer, but under ZeRO-3 only that layer "
                    "has its values; set Distributed.sharding.sharding_stage to 2"
                )
            left = [*self._queue, *(x for x in due if x not in self._early)]
            for buffer in (x for x in left if x.bucket.kind.is_gathered):
                self._start(buffer)
        for buffer in (x for x in left if not x.bucket.kind.is_gathered):
            self._start(buffer)
        self._queue.clear()
        if self._layout.zero_stage == 3:  # the next gather waits for it anyway, and wants its room
            self._finish_in_flight()
        for buffer in due:
            if buffer.is_transient and buffer is not self._in_flight:
                buffer.reopen()

    def must_repeat(self) -> bool:
        """Whether the step's passes have to run again, because a collective started too early.

        Each recomputed part has a backward pass of its own. So a weight that two of them share gets
        a second gradient after it seemed done. The first step finds these, on any rank.
        """
        late = [buffer.was_late for buffer in self._buffers]
        if self._is_first_step and any(self._layout[axis].size > 1 for axis in _DATA_AXES):
            flags = paddle.to_tensor([*late, False], "float32")
            for axis in _DATA_AXES:
                self._layout[axis].all_reduce(flags)
            if self._layout.world.all_reduce(flags.sum(keepdim=True)).item():
                self._early -= {x for x, f in zip(self._buffers, flags.tolist(), strict=False) if f}
                if self._store.gatherer:
                    self._store.gatherer.order.forget()
                self.discard()
                return True
        elif any(late):
            raise InputError(
                f"a weight near {self._buffers[late.index(True)].bucket.name} is shared by "
                "recomputed parts in this step, but was not in the first, so its reduction began "
                "too early; set Distributed.sharding to {reduce_overlap: false, sharding_stage: 1}"
            )
        self._is_first_step = False
        return False

    def reduce(self) -> list[Tensor]:
        """One step's gradients, shaped like each weight's `values`. They last until `discard`."""
        self._finish_in_flight()
        for buffer in self._buffers:
            if not buffer.is_transient:
                buffer.close()
        # The two ends of a pipeline may hold their tied tensors in different orders.
        buffers = sorted(self._buffers, key=lambda buffer: buffer.bucket.kind.tied_name)
        for axis in PARAMETER_AXES:
            for buffer in buffers:
                if axis in buffer.axes_left:
                    buffer.finish()
                    buffer.start(axis)
        for buffer in buffers:
            buffer.finish()
        return list(map(_gradient, self._weights))

    def discard(self) -> None:
        self._finish_in_flight()
        for buffer in self._buffers:
            buffer.clear()
        for weight in self._weights:
            _free_gradient(weight.parameter)

    def _may_start_early(self, buffer: GradientBuffer) -> bool:
        layout, bucket = self._layout, buffer.bucket
        if layout.chunks_per_stage > 1 and not bucket.block:  # any chunk may use it
            return False
        if self._store.gatherer and not bucket.kind.is_gathered:  # it must not fall among gathers
            return False
        return buffer.is_transient or layout.overlaps_gradients

    def _chunk_of(self, buffer: GradientBuffer) -> int:
        """A stage's first chunk is the last in each micro-batch's backward pass."""
        block = buffer.bucket.block
        return block.chunk if block else self._layout.own_chunks[0]

    def _collect(self, number: int) -> None:
        """Runs when autograd is past all uses of a parameter."""
        slot = self._slots[number]
        parameter = slot.member.parameter
        if (gradient := parameter.grad) is not None:
            if slot.buffer.bucket.kind.is_gathered:
                self._misused = parameter.info.shard.name
            else:
                slot.add(gradient)
            _free_gradient(parameter)
        self._awaited.get(slot.buffer, set()).discard(slot)
        while self._queue and not self._awaited[self._queue[0]]:
            self._start(self._queue.popleft())

    def _start(self, buffer: GradientBuffer) -> None:
        if self._store.gatherer:
            self._store.gatherer.order.check(f"the gradient of {buffer.bucket.name}")
        buffer.close()
        if not buffer.is_transient:
            buffer.start(_data_axis(buffer))
            return
        # Two whole buffers are enough: one that is being filled, and one that is being sent.
        if self._in_flight:
            self._in_flight.finish()
        buffer.start("sharding")
        self._in_flight = buffer
        if not self._layout.overlaps_gradients:
            buffer.finish()

    def _finish_in_flight(self) -> None:
        if self._in_flight:
            self._in_flight.reopen()
        self._in_flight = None


def _write(values: Tensor, target: Tensor, adds: bool) -> None:
    if adds:
        target.add_(values)
    else:
        paddle.assign(values, target)


def _data_axis(buffer: GradientBuffer) -> str:
    """The axis of its first collective, if that may run during backward."""
    return next((axis for axis in buffer.bucket.kind.partial_axes if axis in _DATA_AXES), "")


def _gradient(weight: Weight) -> Tensor:
    parameter = weight.parameter
    if slot := weight.info.gradient_slot:
        return slot.reduced(weight.start, weight.values.shape)
    if parameter.grad is None:
        adopt_gradient(parameter, paddle.zeros_like(parameter))
    return parameter.grad.contiguous()


def _free_gradient(parameter: Tensor) -> None:
    parameter.clear_gradient(False)  # Paddle ignores this argument when it is given by name


def _call_if_alive(method: weakref.WeakMethod, number: int) -> None:  # type: ignore[type-arg]
    if function := method():
        function(number)
