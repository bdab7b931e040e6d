"""Buffers of the vocabulary's size, which are kept from step to step.

In the heap, activations would take a part of the hole that one leaves, and the heap would grow by
another buffer every few steps.
"""

import math
import mmap
import weakref

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import native

SMALLEST_BYTES = 1 << 25

_idle: list[mmap.mmap] = []


def recycled(*shape: int) -> Tensor:
    """Like `native.empty`. The memory is used again once the tensor and its views are gone."""
    size = 4 * math.prod(shape)
    if size < SMALLEST_BYTES:
        return native.empty(*shape)
    _idle.sort(key=len)
    memory = next((memory for memory in _idle if len(memory) >= size), None)
    if memory is None:
        _idle.clear()  # all are too small
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    else:
        _idle.remove(memory)
    array = np.ndarray(shape, np.float32, memory)
    weakref.finalize(array, _idle.append, memory)
    return paddle.from_dlpack(array)
