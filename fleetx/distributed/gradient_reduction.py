"""Reduces each gradient along the axes on which its placement is partial.

A bucket's collective starts as soon as backward is past all of its weights, and so overlaps the
earlier layers' backward. The buckets start in a fixed order, from the model's end. A weight that a
rank did not use only delays them on that rank, until the end of the pass.
"""

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import paddle
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.distributed.gradient_buffers import (
    DATA_AXES,
    GradientBuffer,
    GradientSlot,
    OffloadedBuffer,
)
from fleetx.distributed.mesh import PARAMETER_AXES, Layout
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import Weight
from fleetx.ops.gpu.host import CopyStream
from fleetx.ops.runtime.differentiable import adopt_gradient


class GradientReducer:
    """Sums, never averages: the optimizer divides by the job's count of targets."""

    def __init__(self, store: ParameterStore, layout: Layout) -> None:
        self._store, self._layout = store, layout
        self._weights = [weight for weight in store.weights if weight.is_trained]
        trained = [bucket for bucket in reversed(store.buckets) if bucket.kind.is_trained]
        self._stream = stream = CopyStream() if store.offloads else None
        self._buffers = [
            OffloadedBuffer(x, store.pool, stream) if stream else GradientBuffer(x, store.pool)
            for x in trained
        ]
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
        sends = self._store.offloads or any(self._layout[axis].size > 1 for axis in DATA_AXES)
        if self._is_first_step and sends:
            flags = paddle.to_tensor([*late, False], "float32")
            for axis in DATA_AXES:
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
                "too early; set Distributed.sharding to {reduce_overlap: false, sharding_stage: 1"
                + (", sharding_offload: false}" if self._store.offloads else "}")
            )
        self._is_first_step = False
        return False

    def reduce(self) -> list[Tensor]:
        """One step's gradients, shaped and placed like each weight's `values`, until `discard`."""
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
        if self._stream:
            self._stream.wait()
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
        buffer.send(is_last_pass=not self._passes_left[self._chunk_of(buffer)])
        self._in_flight = buffer
        if not self._layout.overlaps_gradients:
            buffer.finish()

    def _finish_in_flight(self) -> None:
        if self._in_flight:
            self._in_flight.reopen()
        self._in_flight = None


def _data_axis(buffer: GradientBuffer) -> str:
    """The axis of its first collective, if that may run during backward."""
    return next((axis for axis in buffer.bucket.kind.partial_axes if axis in DATA_AXES), "")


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
