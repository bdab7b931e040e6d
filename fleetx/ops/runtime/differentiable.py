"""What the kernels' ops share with respect to Paddle's autograd."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from fleetx.ops.runtime import native

Function = Callable[[Tensor], Tensor]


class KernelOp(paddle.autograd.PyLayer):
    """A differentiable op whose kernels need contiguous inputs."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        return cls.apply(*[a.contiguous() if isinstance(a, Tensor) else a for a in arguments])


class Paired(paddle.autograd.PyLayer):
    """`apply(x, forward, backward)` is `forward(x)`, whose gradient passes through `backward`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Function, backward: Function) -> Tensor:
        ctx.function = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.function(gradient)


def keep(ctx: Any, inputs: list[Any], *saved: Any) -> None:
    """Remembers a forward pass's tensor inputs, for `hand_back`, and what backward reads.

    In the place of a tensor there may be None, or a packed weight.
    """
    ctx.wanted = [not x.stop_gradient if isinstance(x, Tensor) else None for x in inputs]
    ctx.others = [None if isinstance(x, Tensor) else x for x in saved]
    ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])


def take_saved(ctx: Any) -> list[Any]:
    """Paddle itself would hold every activation until the whole backward pass is over."""
    saved = ctx.saved_tensor()
    ctx.save_for_backward()
    return [other if x is None else x for x, other in zip(saved, ctx.others, strict=True)]


def hand_back(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Paddle wants no entry for an input that was no tensor, and None for a frozen one."""
    pairs = zip(gradients, ctx.wanted, strict=True)
    return tuple([g if wanted else None for g, wanted in pairs if wanted is not None])


def alias(x: Tensor) -> Tensor:
    """Another tensor on the same memory. Paddle takes a returned input for an op in place."""
    return paddle._C_ops.share_data(x.detach())


def adopt_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter._copy_gradient_from(gradient)  # shares it, where setting `grad` would copy


def gradient_target(weight: Any) -> Any:
    """A `WeightGradient`, or None for a frozen weight."""
    return None if weight.stop_gradient else WeightGradient(weight)


class WeightGradient:
    """Where a backward kernel puts the float32 gradient of a large weight.

    Adding straight into the gradient of earlier micro-batches, or of another use of a tied weight,
    saves a buffer and a pass. That gradient is in its `info.gradient_slot`, or else in `grad`.
    """

    def __init__(self, weight: Tensor) -> None:
        self.shape, self._dtype = weight.shape, weight.dtype
        self._on_cpu = weight.place.is_cpu_place()
        self._slot = weight.info.gradient_slot if hasattr(weight, "info") else None
        is_direct = self._slot is None and weight.is_leaf and self._dtype == paddle.float32
        self._parameter = weight if is_direct else None

    def write(self, kernel: Callable[[Tensor, bool], object], spare: Tensor | None = None) -> Any:
        """Calls kernel(buffer, accumulate), and returns what is left for autograd to add."""
        parameter = self._parameter
        if self._slot:
            kernel(*self._slot.open())
            return None
        if parameter is not None and (existing := parameter.grad) is not None:
            kernel(existing, True)
            return None
        buffer = self._empty() if spare is None else spare
        kernel(buffer, False)
        if parameter is None:
            return buffer.astype(self._dtype)
        adopt_gradient(parameter, buffer)
        return None

    def _empty(self) -> Tensor:
        return native.empty(*self.shape) if self._on_cpu else paddle.empty(self.shape, "float32")
