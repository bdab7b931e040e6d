"""The MLP's bias and activation in one pass, alone or with the linear layer that follows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.frozen import Frozen
from fleetx.ops.linear import (
    has_own_matmul,
    input_gradient,
    linear,
    linear_forward,
    weight_gradient,
)
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, gradient_target, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy
from fleetx.spec.feed_forward import Clamp

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": partial(F.gelu, approximate=True),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


class Activation(NamedTuple):
    function: str
    gated: bool = False  # function(first half) x second half; with silu, that is SwiGLU
    clamp: Clamp | None = None  # it takes the place of a gated function

    def shape_of(self, x: Tensor) -> tuple[int, ...]:
        """That of the result."""
        *leading, width = x.shape
        return *leading, width // 2 if self.gated else width

    def kernel_arguments(self) -> tuple[int, bool, float, float]:
        if self.gated and self.clamp:
            return len(FUNCTIONS), True, float(self.clamp.alpha), float(self.clamp.limit)
        return list(FUNCTIONS).index(self.function), self.gated, 0.0, 0.0


def activate(x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor | Operand:
    if native.serves(x):
        y_copy = bfloat16.empty_copy(*kind.shape_of(x))
        return with_copy(_Activate.run(x, bias, y_copy, kind), y_copy)
    if kind.gated and (kind.clamp or kind.function == "silu") and gpu.fuses("swiglu", x):
        x = x if bias is None else x + bias.astype(x.dtype)
        if clamp := kind.clamp:  # gate x sigmoid(alpha x gate) is silu(alpha x gate) / alpha
            gate, up = _clamped_halves(x, clamp)
            x = paddle.concat([gate * clamp.alpha, up * (1 / clamp.alpha)], -1)
        return paddle._C_ops.swiglu(x, None)
    return reference_activate(x, bias, kind)


def activate_linear(
    x: Tensor, bias: Tensor | None, weight: Tensor | Frozen, kind: Activation
) -> Tensor:
    """linear(activate(x, bias), weight), which need not keep the activation for backward."""
    if native.serves(x) and not has_own_matmul(weight):
        return _ActivateLinear.run(x, bias, weight, kind)
    return linear(activate(x, bias, kind), weight)


def reference_activate(x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor:
    x, function = x if bias is None else x + bias.astype(x.dtype), FUNCTIONS[kind.function]
    if not kind.gated:
        return function(x)
    if kind.clamp:
        gate, up = _clamped_halves(x, kind.clamp)
        return gate * F.sigmoid(gate * kind.clamp.alpha) * up
    gate, up = x.split(2, axis=-1)
    return function(gate) * up


def _clamped_halves(x: Tensor, clamp: Clamp) -> tuple[Tensor, Tensor]:
    gate, up = x.split(2, axis=-1)
    return gate.clip(max=clamp.limit), up.clip(-clamp.limit, clamp.limit) + 1


def _forward(
    ctx: Any,
    x: Tensor,
    bias: Tensor | None,
    kind: Activation,
    y: Tensor | None,
    y_copy: Tensor | None,
) -> Tensor:
    """Writes the result to `y` and `y_copy`, and returns x as backward needs it."""
    rows, inputs = native.rows_and_width(x)
    width = inputs // 2 if kind.gated else inputs
    native.require_shape(x, *x.shape[:-1], 2 * width if kind.gated else width)
    native.require_shape(bias, inputs)
    ctx.settings = *kind.kernel_arguments(), rows, width
    x_copy = bfloat16.empty_copy(*x.shape)
    native.call("activation_forward", x, bias, y, x_copy, y_copy, *ctx.settings)
    return x if x_copy is None else x_copy


def _backward(
    ctx: Any, x: Tensor, bias: Tensor | None, dy: Tensor, dx: Tensor, y: Tensor | None
) -> Tensor | None:
    """Returns the bias's gradient."""
    d_bias = native.empty_like(bias)
    native.call("activation_backward", x, bfloat16.holds(x), bias, dy, dx, d_bias, y, *ctx.settings)
    return d_bias


class _Activate(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, y_copy: Tensor | None, kind: Activation
    ) -> Tensor:
        y = native.empty(*kind.shape_of(x))
        keep(ctx, [x, bias, y_copy], _forward(ctx, x, bias, kind, y, y_copy), bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, bias = take_saved(ctx)
        dx = native.empty(*x.shape)
        return hand_back(ctx, dx, _backward(ctx, x, bias, dy.contiguous(), dx, None), None)


class _ActivateLinear(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: Tensor | PackedWeight, kind: Activation
    ) -> Tensor:
        y_copy = bfloat16.empty_copy(*(shape := kind.shape_of(x)))
        y = native.empty(*shape) if y_copy is None else None  # the matmul reads only one
        keep(ctx, [x, bias, weight], _forward(ctx, x, bias, kind, y, y_copy), bias, weight)
        ctx.d_weight = gradient_target(weight)
        return linear_forward(y_copy if y is None else y, weight, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias, weight), dy = take_saved(ctx), dy.contiguous()
        d_active = input_gradient(dy, weight, rounds := bfloat16.holds(x))
        # A result that has the shape and the type of d_active takes its place.
        dx, active = d_active if x.shape == d_active.shape else native.empty(*x.shape), None
        if ctx.wanted[2]:
            is_free = not (rounds or dx is d_active)
            active = d_active if is_free else native.empty(*d_active.shape, dtype=x.dtype)
        d_bias = _backward(ctx, x, bias, d_active, dx, active)
        d_weight = None if active is None else weight_gradient(active, dy, ctx.d_weight, rounds)
        return hand_back(ctx, dx, d_bias, d_weight)
