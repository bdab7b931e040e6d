"""ZeRO-3 for quantized weights: each rank holds a range of their bytes, which are gathered as such.

The buckets and the gatherer see a stand-in for each weight, as they do for a parameter.
"""

import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.quantized import BLOCK, row_bytes
from fleetx.distributed.control.agreement import agree
from fleetx.distributed.control.plane import ControlPlane
from fleetx.ops.frozen import BlockWeight, frozen_weight, uses_packed_weights
from fleetx.ops.packed import OUTPUT_UNIT, PackedWeight


class ShardedWeight:
    """Its `memory` is gathered on each use, and lasts until another block's weights are used."""

    info: Any
    weight_type: str
    inputs: int

    def _allocate(self, size: int) -> Any:
        self._size = size

    @cached_property
    def stand_in(self) -> Tensor:
        tensor = paddle.zeros([1], "uint8")
        tensor.info = replace(self.info, gathered_shape=(self._size,))
        return tensor

    def hold(self, own: Tensor, start: int) -> None:
        """`own` is this rank's range of a bucket. It begins at byte `start` of this weight."""
        self._own, self._start = own, start

    @property
    def memory(self) -> Any:
        with self.stand_in.info.use() as whole:
            return np.from_dlpack(whole) if isinstance(self, PackedWeight) else whole

    @memory.setter
    def memory(self, _: None) -> None:
        """The gatherer allocates it."""

    def write(self, values: np.ndarray, first: int = 0) -> None:
        (part := self._part(len(values))).write(values)
        self._take(part, first)

    def write_blocks(self, blocks: np.ndarray, first: int = 0) -> None:
        (part := self._part(len(blocks))).write_blocks(blocks)
        self._take(part, first)

    def _part(self, outputs: int) -> PackedWeight | BlockWeight:
        return frozen_weight(self.weight_type, outputs, self.inputs, rounds_inputs=False)

    def _take(self, part: PackedWeight | BlockWeight, first: int) -> None:
        """Keeps this rank's bytes of these outputs, which begin at `first`."""
        offset = first * row_bytes(self.weight_type, self.inputs) - self._start  # within `own`
        start, stop = max(offset, 0), min(offset + len(part.memory), len(self._own))
        if start < stop:
            values = paddle.to_tensor(part.memory[start - offset : stop - offset])
            paddle.assign(values, self._own._slice(start, stop))


class _ShardedPacked(ShardedWeight, PackedWeight):
    pass


class _ShardedBlocks(ShardedWeight, BlockWeight):
    pass


def sharded_weight(weight_type: str, outputs: int, inputs: int) -> PackedWeight | BlockWeight:
    """As `frozen_weight`, for training."""
    if uses_packed_weights():
        return _ShardedPacked(weight_type, outputs, inputs, rounds_inputs=False)
    return _ShardedBlocks(weight_type, outputs, inputs)


def require_same_packing(control: ControlPlane) -> None:
    """The order of a packed weight's bytes follows the processor's vectors."""
    probe = frozen_weight("int8", OUTPUT_UNIT, 2 * BLOCK, rounds_inputs=False)
    probe.write(np.arange(probe.outputs * probe.inputs, dtype=np.float32).reshape(OUTPUT_UNIT, -1))
    checksum = zlib.crc32(np.asarray(probe.memory).tobytes())
    subject = "the kind of processor, which must be the same for ZeRO-3 to divide packed weights"
    agree(control, subject, {"the checksum of a packed weight": checksum})
