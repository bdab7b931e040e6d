"""Loads the kernel library and calls into it."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.profiler import RecordEvent
from paddle.profiler.utils import in_profiler_mode
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import thread_count
from fleetx.ops.build import BuildError, build_library


def available() -> bool:
    """Whether the kernels are switched on and could be built. The first call builds them."""
    switch = os.environ.get("FLEETX_KERNELS") or "on"
    if switch not in ("on", "off"):
        raise InputError(f"FLEETX_KERNELS is {switch!r}; use on or off")
    return switch == "on" and _library() is not None


def serves(tensor: Tensor) -> bool:
    """Whether the model's CPU kernels can take this tensor."""
    return tensor.place.is_cpu_place() and tensor.dtype == paddle.float32 and available()


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        path = str(build_library(cuda=paddle.device.get_device().startswith("gpu")))
        library = ctypes.CDLL(path)
    except (BuildError, OSError) as error:
        log.warning(f"{error}; using the slower plain Paddle ops")
        return None
    load_op_meta_info_and_register_op(path)
    library.fleetx_set_threads(ctypes.c_int64(thread_count()))
    return library


def call(kernel: str, *arguments: Tensor | np.ndarray | float | None) -> None:
    """Runs `fleetx_<kernel>` of csrc/cpu, and lets other Python threads run meanwhile.

    Tensors and arrays become pointers, None a null pointer, ints int64 and floats doubles.
    """
    function = getattr(_library(), f"fleetx_{kernel}")
    values = [_to_c(argument) for argument in arguments]
    if in_profiler_mode():
        with RecordEvent(f"fleetx::{kernel}"):
            function(*values)
    else:
        function(*values)


def _to_c(argument: Any) -> Any:
    if argument is None:
        return None
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return ctypes.c_void_p(argument.ctypes.data)
    assert argument.is_contiguous() and argument.dtype == paddle.float32
    return ctypes.c_void_p(argument.data_ptr())


def empty(*shape: int) -> Tensor:
    return paddle.empty(shape, paddle.float32)


def rows_and_width(x: Tensor) -> tuple[int, int]:
    *leading, width = x.shape
    return math.prod(leading), width


def require_shape(tensor: Tensor | None, *shape: int) -> None:
    """Kernels trust their sizes, so a mismatch has to stop here."""
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ValueError(f"expected a tensor of shape {shape}, got {tuple(tensor.shape)}")


class WeightGradient:
    """Where a backward kernel puts the gradient of a large weight.

    Adding straight into the gradient of earlier micro-batches saves a buffer and a pass.
    """

    def __init__(self, weight: Tensor) -> None:
        self.shape = tuple(weight.shape)
        # A gathered copy must not stay alive, and a hook must see every gradient.
        direct = weight.is_leaf and not getattr(weight, "has_gradient_hook", False)
        self._parameter = weight if direct else None

    def write(self, kernel: Callable[[Tensor, bool], object], spare: Tensor | None = None) -> Any:
        """Calls kernel(buffer, accumulate), and returns what is left for autograd to add."""
        if self._parameter is not None and (existing := self._parameter.grad) is not None:
            kernel(existing, True)
            return None
        buffer = empty(*self.shape) if spare is None else spare
        kernel(buffer, False)
        return buffer


class KernelOp(paddle.autograd.PyLayer):
    """A differentiable op whose kernels need contiguous inputs."""

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        return cls.apply(*(a.contiguous() if isinstance(a, Tensor) else a for a in arguments))


def keep(ctx: Any, inputs: list[Tensor | None], *saved: Tensor) -> None:
    """Remembers a forward pass's tensor inputs, for `hand_back`, and what backward reads."""
    ctx.wanted = [None if tensor is None else not tensor.stop_gradient for tensor in inputs]
    ctx.save_for_backward(*saved)


def hand_back(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Paddle wants no entry for an input that was None, and None for a frozen one."""
    pairs = zip(gradients, ctx.wanted, strict=True)
    return tuple(gradient if wanted else None for gradient, wanted in pairs if wanted is not None)
