"""Frozen weights that stay quantized: packed for the CPU's kernels, and elsewhere in blocks."""

from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.quantized import BLOCK, BLOCK_BYTES, quantize
from fleetx.ops import gpu
from fleetx.ops.packed import FrozenWeight, PackedWeight
from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp

CHUNK_VALUES = 1 << 25  # the most that are dequantized at once, in float32


class BlockWeight(FrozenWeight):
    """GGUF's Q8_0 or Q4_0 blocks, a row for each output, which stock ops dequantize for each use.

    It serves GPUs, and is the reference for the float matmuls on a `PackedWeight`.
    """

    def _allocate(self, size: int) -> Tensor:
        return paddle.zeros([size], "uint8")

    def write(self, values: np.ndarray, first: int = 0) -> None:
        """Rounds values[outputs, inputs] into the outputs from `first` on."""
        self.write_blocks(quantize(values, self.weight_type), first)

    def write_blocks(self, blocks: np.ndarray, first: int = 0) -> None:
        start = self._first_byte(blocks, self._bytes_per_output, first)
        if blocks.size:
            target = self.memory._slice(start, start + blocks.size)
            paddle.assign(paddle.to_tensor(blocks.ravel()), target)

    def dequantized(self, dtype: paddle.dtype | None = None) -> Tensor:
        """[outputs, inputs], by default in the type in which a matmul would take it."""
        dtype = dtype or _matmul_dtype()
        blocks, step = self._blocks(), max(1, CHUNK_VALUES // self.inputs)
        if self.outputs <= step:
            return self._values(blocks, dtype)
        values = paddle.empty([self.outputs, self.inputs], dtype)
        for first in range(0, self.outputs, step):
            span = first, min(first + step, self.outputs)
            paddle.assign(self._values(blocks._slice(*span), dtype), values._slice(*span))
        return values

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _DequantizedMatmul.run(x, self)
        return y if bias is None else y + bias.astype(y.dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """An id outside the table reads as zeros."""
        nearest = ids.clip(0, self.outputs - 1)
        is_narrow = paddle.base.core._get_amp_attrs()._amp_level == paddle.base.core.AmpLevel.O2
        dtype = _matmul_dtype() if is_narrow else paddle.float32  # as a parameter would have it
        rows = self._values(self._blocks().gather(nearest.flatten()), dtype)
        is_held = (nearest == ids).reshape([-1, 1]).astype(dtype)
        return (rows * is_held).reshape([*ids.shape, self.inputs])

    def _blocks(self) -> Tensor:
        return self.memory.reshape([self.outputs, self._bytes_per_output])

    def _values(self, rows: Tensor, dtype: paddle.dtype) -> Tensor:
        """A block is a float16 scale and then its codes."""
        size = BLOCK_BYTES[self.weight_type]
        with paddle.amp.auto_cast(enable=False):
            scales, codes = rows.reshape([-1, size]).split([2, size - 2], 1)
            if self.weight_type == "int8":
                levels = codes.contiguous().view(paddle.int8).astype("float32")
            else:  # the low halves of the bytes come first
                low, high = codes & _byte(0x0F), codes >> _byte(4)
                levels = paddle.concat([low, high], 1).astype("float32").scale_(1.0, -8.0)
            levels.multiply_(scales.contiguous().view(paddle.float16).astype("float32"))
            values = levels.reshape([rows.shape[0], -1])
            if self.inputs % BLOCK:
                values = values[:, : self.inputs].contiguous()
            return values.astype(dtype)


Frozen: TypeAlias = PackedWeight | BlockWeight


def uses_packed_weights() -> bool:
    return gpu.index() is None and native.available()


def frozen_weight(weight_type: str, outputs: int, inputs: int, rounds_inputs: bool) -> Frozen:
    """Zeros, in the form that this device computes with. Only a CPU's kernels ever round inputs."""
    if uses_packed_weights():
        return PackedWeight(weight_type, outputs, inputs, rounds_inputs)
    return BlockWeight(weight_type, outputs, inputs)


class _DequantizedMatmul(KernelOp):
    """Dequantizes the weight again in backward, so that only one at a time takes a float's room."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: BlockWeight) -> Tensor:
        ctx.weight, ctx.dtype = weight, x.dtype
        values = weight.dequantized(None if paddle.is_autocast_enabled() else x.dtype)
        return paddle.matmul(x, values, transpose_y=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return paddle.matmul(dy, ctx.weight.dequantized(dy.dtype)).astype(ctx.dtype)


def _matmul_dtype() -> paddle.dtype:
    name = paddle.get_autocast_dtype() if paddle.is_autocast_enabled() else "float32"
    return getattr(paddle, name)


def _byte(value: int) -> Tensor:
    return paddle.full([1], value, "uint8")
