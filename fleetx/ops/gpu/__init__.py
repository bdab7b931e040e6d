"""The GPU in use, copies to it, and which of Paddle's fused ops may run on it."""

import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.pir import Value

from fleetx.common.machine import uses_kernels

T = TypeVar("T")

replaced: set[str] = set()  # by their references, since they failed self_check.py
used: set[str] = set()
_recent: deque[tuple[object, Hashable, Any]] = deque(maxlen=8)


def index() -> int | None:
    """The number of this process's GPU, or None on a CPU."""
    _, _, number = paddle.device.get_device().partition(":")
    return int(number) if number else None


@functools.cache
def capability() -> tuple[int, int]:
    major, minor = paddle.device.cuda.get_device_capability()
    return major, minor


def holds(tensor: Tensor) -> bool:
    return type(tensor) is not Value and not tensor.place.is_cpu_place()


def fuses(op: str, tensor: Tensor) -> bool:
    """Whether to call the op on this tensor. Ask only once the op's own conditions are met."""
    if not holds(tensor) or op in replaced or not uses_kernels():
        return False
    used.add(op)
    return True


def shared(source: object, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, once for all blocks of a pass, which all have the very same `source`."""
    for known_source, known_key, value in _recent:
        if known_source is source and known_key == key:
            return value
    _recent.append((source, key, value := make()))
    return value


def to_device(array: np.ndarray) -> Tensor:
    """A plain copy to a GPU would wait for all queued work. One from pinned memory is queued."""
    if (number := index()) is None:
        return paddle.to_tensor(array)
    return paddle.to_tensor(array, place=paddle.CUDAPinnedPlace()).cuda(number, blocking=False)
