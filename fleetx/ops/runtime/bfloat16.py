"""Mixed precision on a CPU, for which Paddle has neither autocast nor 16-bit kernels.

The tensors that autograd sees stay in float32, so any stock op and any collective takes them. Our
matmuls round their factors to bfloat16, and our ops save rounded copies for backward. Paddle's
oneDNN is not used: it does not promise the same bits with any number of threads.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import paddle
from paddle import Tensor

from fleetx.ops.runtime import assigned, native

_is_on = ContextVar("computes in bfloat16", default=False)


def is_on() -> bool:
    """Ask in forward. An op's backward pass follows what its forward pass did."""
    return _is_on.get()


def switched(on: bool) -> AbstractContextManager[object]:
    return assigned(_is_on, on)


def holds(x: Tensor | None) -> bool:
    return x is not None and x.dtype == paddle.bfloat16


def empty_copy(*shape: int) -> Tensor | None:
    """Room for a kernel to leave a rounded copy of what it reads or writes; None in float32."""
    return native.empty(*shape, dtype=paddle.bfloat16) if is_on() else None


def rounded(x: Tensor) -> Tensor:
    """`x` in the type in which matmuls take it. Only kernels may read the result."""
    if (copy := empty_copy(*x.shape)) is None:
        return x
    native.call("round", x, copy, *native.rows_and_width(x))
    return copy
