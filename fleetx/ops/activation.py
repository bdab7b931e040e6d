"""The MLP's bias and activation in one pass, alone or with the linear layer that follows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import gpu, native
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved
from fleetx.ops.linear import input_gradient, linear, linear_forward, weight_gradient
from fleetx.ops.packed import PackedWeight

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": partial(F.gelu, approximate=True),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


class Activation(NamedTuple):
    function: str
    gated: bool = False  # function(first half) x second half; with silu, that is SwiGLU


def activate(x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor:
    if native.serves(x):
        return _Activate.run(x, bias, kind)
    if kind == ("silu", True) and gpu.fuses("swiglu", x):
        return paddle._C_ops.swiglu(x if bias is None else x + bias.astype(x.dtype), None)
    return reference_activate(x, bias, kind)


def activate_linear(
    x: Tensor, bias: Tensor | None, weight: Tensor | PackedWeight, kind: Activation
) -> Tensor:
    """linear(activate(x, bias), weight), which need not keep the activation for backward."""
    if native.serves(x) and not isinstance(weight, PackedWeight):
        return _ActivateLinear.run(x, bias, weight, kind)
    return linear(activate(x, bias, kind), weight)


def reference_activate(x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor:
    x, function = x if bias is None else x + bias.astype(x.dtype), FUNCTIONS[kind.function]
    if not kind.gated:
        return function(x)
    gate, up = x.split(2, axis=-1)
    return function(gate) * up


def _forward(ctx: Any, x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor:
    rows, inputs = native.rows_and_width(x)
    width = inputs >> kind.gated
    native.require_shape(x, *x.shape[:-1], width << kind.gated)
    native.require_shape(bias, inputs)
    ctx.settings = list(FUNCTIONS).index(kind.function), kind.gated, rows, width
    y = native.empty(*x.shape[:-1], width)
    native.call("activation_forward", x, bias, y, *ctx.settings)
    return y


class _Activate(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, kind: Activation) -> Tensor:
        keep(ctx, [x, bias], x, bias)
        return _forward(ctx, x, bias, kind)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), dy = take_saved(ctx), dy.contiguous()
        dx, d_bias = native.empty(*x.shape), native.empty_like(bias)
        native.call("activation_backward", x, bias, dy, dx, d_bias, None, *ctx.settings)
        return hand_back(ctx, dx, d_bias)


class _ActivateLinear(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: Tensor, kind: Activation
    ) -> Tensor:
        keep(ctx, [x, bias, weight], x, bias, weight)
        ctx.d_weight = WeightGradient(weight)
        return linear_forward(_forward(ctx, x, bias, kind), weight, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias, weight), dy = take_saved(ctx), dy.contiguous()
        d_active, d_bias = input_gradient(dy, weight), native.empty_like(bias)
        # Whichever result has the shape of d_active takes its place.
        if x.shape == d_active.shape:
            dx, active = d_active, native.empty(*x.shape) if ctx.wanted[2] else None
        else:
            dx, active = native.empty(*x.shape), d_active if ctx.wanted[2] else None
        native.call("activation_backward", x, bias, d_active, dx, d_bias, active, *ctx.settings)
        d_weight = None if active is None else weight_gradient(active, dy, ctx.d_weight)
        return hand_back(ctx, dx, d_bias, d_weight)
