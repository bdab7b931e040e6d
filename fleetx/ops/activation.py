"""Bias and tanh GELU in one pass, alone or with the linear layer that follows."""

from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved
from fleetx.ops.linear import input_gradient, linear_forward, reference_linear, weight_gradient


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _BiasGelu.run(x, bias) if native.serves(x) else reference_bias_gelu(x, bias)


def gelu_linear(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    """linear(bias_gelu(x, bias), weight), which need not keep the GELU's result for backward."""
    if native.serves(x):
        return _GeluLinear.run(x, bias, weight)
    return reference_linear(reference_bias_gelu(x, bias), weight)


def reference_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.astype(x.dtype), approximate=True)


def _activate(x: Tensor, bias: Tensor) -> Tensor:
    rows, width = native.rows_and_width(x)
    native.require_shape(bias, width)
    y = native.empty(*x.shape)
    native.call("bias_gelu_forward", x, bias, y, rows, width)
    return y


class _BiasGelu(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        keep(ctx, [x, bias], x, bias)
        return _activate(x, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), dy = take_saved(ctx), dy.contiguous()
        dx, d_bias = native.empty(*x.shape), native.empty(*bias.shape)
        native.call("bias_gelu_backward", x, bias, dy, dx, d_bias, None, *native.rows_and_width(x))
        return hand_back(ctx, dx, d_bias)


class _GeluLinear(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
        keep(ctx, [x, bias, weight], x, bias, weight)
        ctx.d_weight = WeightGradient(weight)
        return linear_forward(_activate(x, bias), weight, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias, weight), dy = take_saved(ctx), dy.contiguous()
        rows, width = native.rows_and_width(x)
        dx, d_bias = input_gradient(dy, weight), native.empty(width)
        active = native.empty(rows, width) if ctx.wanted[2] else None
        native.call("bias_gelu_backward", x, bias, dx, dx, d_bias, active, rows, width)
        d_weight = None if active is None else weight_gradient(active, dy, ctx.d_weight)
        return hand_back(ctx, dx, d_bias, d_weight)
