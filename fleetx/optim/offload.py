"""An optimizer whose masters, state and gradients lie on a GPU's host, after ZeRO-Offload.

No weight can be updated before backward ends, since clipping and skipping need all gradients. The
CPU's kernel then updates the weights in rounds, and each round is uploaded during the next one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import paddle
from paddle import Tensor

from fleetx.common.heartbeat import heartbeat
from fleetx.config.optimizer_section import OptimizerConfig
from fleetx.distributed.buckets import flat_view
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.ops import gpu
from fleetx.ops import optimizer as kernels
from fleetx.ops.gpu.host import Pinned, on_host, wait_for
from fleetx.optim.optimizer import Optimizer

_ROUND_VALUES = 1 << 24


class _Part(NamedTuple):
    """Consecutive values of a weight, which one round updates."""

    weight: int  # its number
    start: int
    size: int
    place: int  # in the round

    def of(self, tensor: Tensor) -> Tensor:
        return flat_view(tensor.reshape([-1]), self.start, self.size)


class OffloadedOptimizer(Optimizer):
    def __init__(self, config: OptimizerConfig, store: ParameterStore, layout: Layout) -> None:
        with on_host():
            super().__init__(config, store, layout)
        self._copies = [weight.copy for weight in self.weights if weight.copy is not None]
        self._rounds = list(_rounds([int(copy.size) for copy in self._copies]))
        # The kernel writes a round's 16-bit weights to one buffer, while the GPU reads the other.
        narrow = {copy.dtype for copy in self._copies} - {paddle.float32}
        size = max((sum(part.size for part in parts) for parts in self._rounds), default=0)
        self._buffers = [{dtype: Pinned(size, dtype) for dtype in narrow} for _ in range(2)]
        self._uploaded = [paddle.device.current_stream().record_event() for _ in range(2)]

    def own_sum_squares(self, gradients: list[Tensor]) -> Tensor:
        with on_host():
            total = super().own_sum_squares(gradients)
        return gpu.to_device(total.numpy())

    @paddle.no_grad()
    def step(
        self, gradients: list[Tensor], learning_rate: float, sum_squares: Tensor, divisor: Tensor
    ) -> None:
        sum_squares, divisor = sum_squares.cpu(), divisor.cpu()
        if not math.isfinite(sum_squares.item()):
            return
        hyperparameters = self._hyperparameters(learning_rate)
        for number, parts in enumerate(self._rounds):
            buffers, uploaded = self._buffers[number % 2], self._uploaded[number % 2]
            wait_for(uploaded)
            with on_host():
                slots = [self._slot(part, buffers) for part in parts]
                scalars = kernels.Scalars(sum_squares, divisor, self.updates.clone())
                own = [part.of(gradients[part.weight]) for part in parts]
                kernels.step(slots, own, hyperparameters, scalars)
            for part, slot in zip(parts, slots, strict=True):
                target = part.of(self._copies[part.weight])
                if slot.copy is None:
                    target.copy_(slot.weight, False)
                else:
                    buffers[target.dtype].upload(target, part.place)
            uploaded.record()
            heartbeat.beat()
        with on_host():
            self.updates += 1

    def _slot(self, part: _Part, buffers: dict[paddle.dtype, Pinned]) -> kernels.Slot:
        whole, buffer = self._slots[part.weight], buffers.get(self._copies[part.weight].dtype)
        return kernels.Slot(
            part.of(whole.weight),
            [part.of(state) for state in whole.state],
            whole.decays,
            buffer.view(part.place, part.size) if buffer else None,
        )


def _rounds(sizes: list[int]) -> Iterator[list[_Part]]:
    """Lays the weights end to end, and cuts them into rounds of equal size."""
    parts, filled = list[_Part](), 0
    for weight, size in enumerate(sizes):
        start = 0
        while start < size:
            taken = min(size - start, _ROUND_VALUES - filled)
            parts.append(_Part(weight, start, taken, filled))
            start, filled = start + taken, filled + taken
            if filled == _ROUND_VALUES:
                yield parts
                parts, filled = [], 0
    if parts:
        yield parts
