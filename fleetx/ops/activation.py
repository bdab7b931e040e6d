"""Bias and tanh GELU in one pass."""

import math
from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, hand_back, keep, take_saved

REMADE_VALUES = 1 << 20


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    if not native.serves(x):
        return plain_bias_gelu(x, bias)
    y = _BiasGelu.run(x, bias)
    if math.prod(y.shape) >= REMADE_VALUES and not y.stop_gradient:
        # `linear` keeps this instead of y, which is a quarter of a block's activations.
        y.remake = lambda: _BiasGelu.run(x.detach(), bias.detach())
    return y


def plain_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.astype(x.dtype), approximate=True)


class _BiasGelu(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        native.require_shape(bias, x.shape[-1])
        keep(ctx, [x, bias], x, bias)
        y = native.empty(*x.shape)
        native.call("bias_gelu_forward", x, bias, y, *native.rows_and_width(x))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), dy = take_saved(ctx), dy.contiguous()
        dx, d_bias = native.empty(*x.shape), native.empty(*bias.shape)
        native.call("bias_gelu_backward", x, bias, dy, dx, d_bias, *native.rows_and_width(x))
        return hand_back(ctx, dx, d_bias)
