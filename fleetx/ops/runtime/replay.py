"""Runs a pass's kernels again without the Python between them, as a CUDA graph would.

In decoding and in small models that Python takes a third of the time, since each kernel evicts it
from the caches. A replay gives the same bits. The caller must know that the pass is replayable, and
must name all that changes between passes; see `Layer.is_replayable`.
"""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.profiler.utils import in_profiler_mode

from fleetx.common.console import log
from fleetx.ops.runtime import assigned, native
from fleetx.ops.runtime.differentiable import Function, Paired, adopt_gradient, alias
from fleetx.ops.runtime.native import Memory, Recording

WARM_UP_PASSES = 8
MOST_INPUT_VALUES, MOST_PARAMETER_VALUES = 1 << 18, 1 << 22  # beyond these, Python hardly counts

_is_paused = ContextVar("replays are paused", default=False)


def paused() -> AbstractContextManager[object]:
    """For passes without gradients that call other kernels than the same layers usually do."""
    return assigned(_is_paused, True)


class Replay:
    """A `function` without gradients that does the same for inputs of the same shapes.

    Its kernels may also read and write the `steady` tensors.
    """

    def __init__(self, function: Function, steady: Iterable[Tensor]) -> None:
        self._function, self._steady = function, list(steady)
        self._is_possible = True
        self._shapes: list[tuple[int, ...]] = []

    def __call__(self, x: Tensor, *arrays: np.ndarray) -> Tensor:
        """`arrays` are the kernels' arguments that change. The result lasts for one call."""
        if _is_paused.get() or not (self._is_possible and native.serves(x)):
            return self._function(x)
        if (shapes := [tuple(a.shape) for a in (x, *arrays)]) != self._shapes:
            self._shapes, self._x, self._arrays = shapes, x, arrays
            self._recording = native.new_recording()
            with native.recorded_in(self._recording):
                self._y = self._function(x)
            self._is_possible = _checked(self._recording, [x, *arrays, *self._steady], [self._y])
            return self._y
        paddle.assign(x, self._x)
        for recorded, array in zip(self._arrays, arrays, strict=True):
            recorded[...] = array
        self._recording.run()
        return self._y


class TrainingReplay:
    """The same for forward and backward of a small `function`, whose parameters have no hooks."""

    def __init__(self, function: Function, parameters: Iterable[Tensor]) -> None:
        self._function, self._parameters = function, list(parameters)
        values = sum(math.prod(parameter.shape) for parameter in self._parameters)
        self._is_possible, self._awaits_backward = values <= MOST_PARAMETER_VALUES, False
        self._passes: Counter[tuple[int, ...]] = Counter()  # by shape
        self._recording = native.new_recording()
        self._middle = 0  # where the calls of backward start
        self._x: Tensor = None
        self._gradients: list[tuple[Tensor, Tensor]] = []  # of parameters, once they are recorded

    def __call__(self, x: Tensor) -> Tensor:
        """The result lasts until the next call after its backward pass."""
        return (
            Paired.apply(x, self._forward, self._backward) if self._takes(x) else self._function(x)
        )

    def _takes(self, x: Tensor) -> bool:
        if x.stop_gradient or self._awaits_backward or in_profiler_mode():
            return False
        if not (self._is_possible and paddle.is_grad_enabled() and native.serves(x)):
            return False
        # Later micro-batches add to these gradients, and in another order than a replay would.
        if any(parameter.grad is not None for parameter in self._parameters):
            return False
        if self._gradients:
            return x.shape == self._x.shape
        self._passes[shape := tuple(x.shape)] += 1
        return self._passes[shape] > WARM_UP_PASSES and math.prod(shape) <= MOST_INPUT_VALUES

    def _forward(self, x: Tensor) -> Tensor:
        self._awaits_backward, recording = True, self._recording
        if self._gradients:
            paddle.assign(x, self._x.detach())
            for refresh in recording.refreshers.values():
                refresh()
            recording.run(slice(self._middle))
        else:
            self._x = x.detach().clone()
            self._x.stop_gradient = False
            with paddle.enable_grad(), native.recorded_in(recording):
                self._y = self._function(self._x)
            self._middle = len(recording.calls)
        return alias(self._y)

    def _backward(self, dy: Tensor) -> Tensor:
        self._awaits_backward = False
        if not self._gradients:
            return self._record_backward(dy)
        paddle.assign(dy, self._dy)
        self._recording.run(slice(self._middle, None))
        for parameter, gradient in self._gradients:
            if parameter.grad is None:
                adopt_gradient(parameter, alias(gradient))
            else:
                parameter.grad.add_(gradient)
        return alias(self._x.grad)

    def _record_backward(self, dy: Tensor) -> Tensor:
        self._dy, recording = dy.contiguous().clone(), self._recording
        with paddle.enable_grad(), native.recorded_in(recording):
            # It starts from this very tensor, which `y.backward(dy)` would copy.
            Paired.apply(self._y, lambda _: paddle.zeros([]), lambda _: alias(self._dy)).backward()
        self._gradients = [(p, alias(p.grad)) for p in self._parameters if p.grad is not None]
        results = [self._y, self._x.grad, *(gradient for _, gradient in self._gradients)]
        is_whole = _checked(recording, [self._x, self._dy, *self._parameters], results)
        self._is_possible = is_whole and bool(self._gradients)
        if self._is_possible:
            recording.reuse_buffers(results)
        return alias(self._x.grad)


def _checked(recording: Recording, inputs: list[Memory], results: list[Tensor]) -> bool:
    """Catches one kind of false promise. It cannot see a value that Python chose."""
    if not (is_whole := recording.is_whole(inputs, results)):
        log.warning("a pass that was declared replayable uses stock ops, so it is not replayed")
    return is_whole
