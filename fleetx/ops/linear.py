"""The linear layer's matmul, with weights stored as [in, out]."""

import math
from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.run(x, weight, bias) if native.serves(x) else reference_linear(x, weight, bias)


def reference_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    sizes: tuple[int, int, int],
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """The bare kernel: out[rows, cols] = a[rows, depth] b[depth, cols] for sizes in that order."""
    native.call("matmul", a, transpose_a, b, transpose_b, bias, out, accumulate, *sizes)
    return out


def linear_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (*leading, inputs), outputs = x.shape, weight.shape[1]
    native.require_shape(weight, inputs, outputs)
    native.require_shape(bias, outputs)
    y = native.empty(*leading, outputs)
    return matmul(x, weight, y, (math.prod(leading), outputs, inputs), bias=bias)


def input_gradient(dy: Tensor, weight: Tensor) -> Tensor:
    (*leading, outputs), inputs = dy.shape, weight.shape[0]
    dx = native.empty(*leading, inputs)
    return matmul(dy, weight, dx, (math.prod(leading), inputs, outputs), transpose_b=True)


def weight_gradient(x: Tensor, dy: Tensor, target: WeightGradient) -> Tensor | None:
    rows, outputs = native.rows_and_width(dy)
    sizes = target.shape[0], outputs, rows
    return target.write(
        lambda out, add: matmul(x, dy, out, sizes, transpose_a=True, accumulate=add)
    )


class _Linear(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        keep(ctx, [x, weight, bias], weight, *([] if weight.stop_gradient else [x]))
        ctx.d_weight = WeightGradient(weight)
        return linear_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), dy = take_saved(ctx), dy.contiguous()
        wants_x, wants_weight, wants_bias = ctx.wanted
        d_bias = native.empty(dy.shape[-1]) if wants_bias else None
        if wants_bias:
            sizes = native.rows_and_width(dy)
            native.call("dropout_add_backward", dy, None, d_bias, None, 0.0, *sizes)
        dx = input_gradient(dy, weight) if wants_x else None
        d_weight = weight_gradient(kept[0], dy, ctx.d_weight) if wants_weight else None
        return hand_back(ctx, dx, d_weight, d_bias)
