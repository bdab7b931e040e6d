"""Runs a pass's kernels again without the Python between them, as a CUDA graph would.

In decoding that Python takes half as long as the kernels, since each product evicts it from the
caches.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import native


class Replay:
    """A `function` without gradients that does the same for inputs of the same shapes.

    It may also read and write the `steady` tensors, through kernels only. If a kernel gets
    anything else, such as the result of one of Paddle's ops, the function simply runs each time.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], steady: Iterable[Tensor]) -> None:
        self._function, self._steady = function, list(steady)
        self._is_possible = True
        self._shapes: list[tuple[int, ...]] = []

    def __call__(self, x: Tensor, *arrays: np.ndarray) -> Tensor:
        """`arrays` are all that the function hands to kernels. The result lasts for one call."""
        if not (self._is_possible and native.serves(x)):
            return self._function(x)
        if (shapes := [tuple(a.shape) for a in (x, *arrays)]) != self._shapes:
            self._shapes = shapes
            return self._record(x, arrays)
        paddle.assign(x, self._x)
        for recorded, array in zip(self._arrays, arrays, strict=True):
            recorded[...] = array
        for kernel, values in self._calls:
            kernel(*values)
        return self._result

    def _record(self, x: Tensor, arrays: tuple[np.ndarray, ...]) -> Tensor:
        with native.recording() as log:
            self._result = self._function(x)
        self._x, self._arrays, self._buffers, self._calls = x, arrays, log.buffers, log.calls
        known = {tensor.data_ptr() for tensor in (x, *self._steady, *log.buffers)}

        def is_known(argument: Any) -> bool:
            if isinstance(argument, np.ndarray):
                return any(argument is array for array in arrays)
            return not isinstance(argument, Tensor) or argument.data_ptr() in known

        self._is_possible = all(map(is_known, [*log.arguments, self._result]))
        return self._result
