"""Weights in bfloat16, int8 or int4, laid out for the CPU's kernels. They have no gradient."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.common.machine import zero_pages
from fleetx.common.quantized import BLOCK_BYTES, quantize, row_bytes
from fleetx.ops.runtime import native

OUTPUT_UNIT = 64
_HUGE_PAGES_FROM = 1 << 16  # bytes. Decoding reads weights on such pages an eighth faster.


class FrozenWeight(ABC):
    """It takes the place of a linear layer's weight, or of a table with a row per output."""

    stop_gradient, rounds_inputs = True, False
    info: Any = None  # what a parameter would know about itself
    output_unit = 1  # it holds a multiple of so many outputs, and a write starts at one

    def __init__(self, weight_type: str, outputs: int, inputs: int) -> None:
        self.weight_type, self.outputs, self.inputs = weight_type, outputs, inputs
        self._bytes_per_output = row_bytes(weight_type, inputs)
        held = -(-outputs // self.output_unit) * self.output_unit
        self.memory = self._allocate(held * self._bytes_per_output)

    @abstractmethod
    def _allocate(self, size: int) -> Any: ...

    def _first_byte(self, rows: np.ndarray, width: int, first: int) -> int:
        """Where these outputs go, if they fit from `first` on."""
        fits = rows.shape[1:] == (width,) and 0 <= first <= self.outputs - len(rows)
        if not fits or first % self.output_unit:
            raise ValueError(f"values of shape {rows.shape} do not fit at output {first}")
        return first * self._bytes_per_output


class PackedWeight(FrozenWeight):
    output_unit = OUTPUT_UNIT

    def __init__(
        self, weight_type: str, outputs: int, inputs: int, rounds_inputs: bool = True
    ) -> None:
        """`rounds_inputs` says whether its layer is to use `matmul`, which is for decoding."""
        super().__init__(weight_type, outputs, inputs)
        self.rounds_inputs = rounds_inputs and weight_type != "bfloat16"
        self.type_number = list(BLOCK_BYTES).index(weight_type)

    def _allocate(self, size: int) -> np.ndarray:
        """Zero bytes stand for zeros in any type."""
        if size >= _HUGE_PAGES_FROM:
            return np.frombuffer(zero_pages(size), np.uint8)
        memory = native.aligned_bytes(size)
        memory.fill(0)
        return memory

    def write(self, values: np.ndarray, first: int = 0) -> None:
        """Rounds values[outputs, inputs] into the outputs from `first` on, in whole units."""
        target = self.memory[self._first_byte(values, self.inputs, first) :]
        if self.weight_type == "int4":
            self.write_blocks(quantize(values, "int4"), first)
            return
        transposed = not values.flags.c_contiguous
        source = np.ascontiguousarray(values.T if transposed else values, np.float32)
        native.call("pack", source, transposed, target, self.type_number, *values.shape)

    def write_blocks(self, blocks: np.ndarray, first: int = 0) -> None:
        """Takes the bytes[outputs, ...] of Q8_0 or Q4_0 as they are, likewise."""
        assert self.weight_type != "bfloat16" and blocks.dtype == np.uint8
        target = self.memory[self._first_byte(blocks, self._bytes_per_output, first) :]
        source = np.ascontiguousarray(blocks)
        native.call("pack_blocks", source, target, self.type_number, len(blocks), self.inputs)

    def blocks(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """Of `count` outputs, or of all from `first` on, as `write_blocks` takes them."""
        assert self.weight_type != "bfloat16"
        outputs = range(self.outputs)[first:][:count]
        blocks = np.empty((len(outputs), self._bytes_per_output), np.uint8)
        sizes = outputs.start, len(outputs), self.inputs
        native.call("unpack_blocks", self.memory, blocks, self.type_number, *sizes)
        return blocks

    def values(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """The same outputs as float32[outputs, inputs]."""
        ids = np.arange(self.outputs)[first:][:count]
        values = np.empty((len(ids), self.inputs), np.float32)
        native.call("packed_embedding", self.memory, ids, values, *self._sizes(len(ids)))
        return values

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
        if not self.rounds_inputs:
            return x
        y = native.empty(*x.shape)
        native.call("round_to_int8", x.contiguous(), y, *native.rows_and_width(x))
        return y

    def call(self, kernel: str, x: Tensor, *others: Tensor | int) -> None:
        """For a kernel that takes x, the packed values and their type first."""
        native.constant_on_replay(self.memory)
        native.call(kernel, x, self.memory, self.type_number, *others)

    def rows(self, ids: np.ndarray) -> Tensor:
        y = native.empty(*ids.shape, self.inputs)
        native.call("packed_embedding", self.memory, ids, y, *self._sizes(ids.size))
        return y

    def _sizes(self, rows: int) -> tuple[int, ...]:
        return self.type_number, rows, self.outputs, self.inputs
