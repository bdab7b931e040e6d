"""Weights in bfloat16 or int8, laid out for the CPU's inference kernels. They have no gradient."""

import math

import numpy as np
from paddle import Tensor

from fleetx.common.machine import MANY_BYTES, zero_pages
from fleetx.ops.runtime import native

BLOCK = 32  # inputs
BLOCK_BYTES = {"bfloat16": 2 * BLOCK, "int8": BLOCK + 2}  # of one output
OUTPUT_UNIT = 64


def bytes_per_weight(weight_type: str) -> float:
    return BLOCK_BYTES[weight_type] / BLOCK


class PackedWeight:
    """It takes the place of a linear layer's weight, or of a table with a row per output."""

    def __init__(self, weight_type: str, outputs: int, inputs: int) -> None:
        self.outputs, self.inputs = outputs, inputs
        self._name, self._type = weight_type, list(BLOCK_BYTES).index(weight_type)
        self._bytes_per_output = -(-inputs // BLOCK) * BLOCK_BYTES[weight_type]
        size = -(-outputs // OUTPUT_UNIT) * OUTPUT_UNIT * self._bytes_per_output
        if size >= MANY_BYTES:  # zero bytes stand for zeros in any type
            self.memory = np.frombuffer(zero_pages(size), np.uint8)
        else:
            self.memory = native.aligned_bytes(size)
            self.memory.fill(0)

    def write(self, values: np.ndarray, first: int = 0) -> None:
        """Rounds values[outputs, inputs] into the outputs from `first` on, in whole units."""
        outputs, inputs = values.shape
        if inputs != self.inputs or first % OUTPUT_UNIT or not 0 <= first <= self.outputs - outputs:
            raise ValueError(f"values of shape {values.shape} do not fit at output {first}")
        transposed = not values.flags.c_contiguous
        source = np.ascontiguousarray(values.T if transposed else values, np.float32)
        target = self.memory[first * self._bytes_per_output :]
        native.call("pack", source, transposed, target, self._type, outputs, inputs)

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        leading = x.shape[:-1]
        native.require_shape(x, *leading, self.inputs)
        native.require_shape(bias, self.outputs)
        y, sizes = native.empty(*leading, self.outputs), self._sizes(math.prod(leading))
        native.constant_on_replay(self.memory)
        native.call("packed_matmul", x.contiguous(), self.memory, bias, y, *sizes)
        return y

    def rounded_input(self, x: Tensor) -> Tensor:
        """As `matmul` rounds it."""
        if self._name != "int8":
            return x
        y = native.empty(*x.shape)
        native.call("round_to_int8", x.contiguous(), y, *native.rows_and_width(x))
        return y

    def call(self, kernel: str, x: Tensor, *others: Tensor | int) -> None:
        """For a kernel that takes x, the packed values and their type first."""
        native.constant_on_replay(self.memory)
        native.call(kernel, x, self.memory, self._type, *others)

    def rows(self, ids: np.ndarray) -> Tensor:
        y = native.empty(*ids.shape, self.inputs)
        native.call("packed_embedding", self.memory, ids, y, *self._sizes(ids.size))
        return y

    def _sizes(self, rows: int) -> tuple[int, ...]:
        return self._type, rows, self.outputs, self.inputs
