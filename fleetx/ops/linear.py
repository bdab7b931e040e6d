"""The linear layer's product, with weights stored as [in, out]."""

from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.run(x, weight, bias) if native.serves(x) else plain_linear(x, weight, bias)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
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


class _Linear(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (rows, inputs), outputs = native.rows_and_width(x), weight.shape[1]
        native.require_shape(weight, inputs, outputs)
        native.require_shape(bias, outputs)
        ctx.d_weight, ctx.remake = WeightGradient(weight), getattr(x, "remake", None)
        needs_x = not weight.stop_gradient and ctx.remake is None
        keep(ctx, [x, weight, bias], weight, *([x] if needs_x else []))
        y = native.empty(*x.shape[:-1], outputs)
        return matmul(x, weight, y, (rows, outputs, inputs), bias=bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), remake, dy = take_saved(ctx), ctx.remake, dy.contiguous()
        del ctx.remake
        (rows, outputs), inputs = native.rows_and_width(dy), weight.shape[0]
        wants_x, wants_weight, wants_bias = ctx.wanted
        dx = d_weight = d_bias = None
        if wants_weight:
            x, sizes = kept.pop() if kept else remake(), (inputs, outputs, rows)
            d_weight = ctx.d_weight.write(
                lambda out, add: matmul(x, dy, out, sizes, transpose_a=True, accumulate=add)
            )
            x = None  # so that dx can take its place
        if wants_x:
            dx = native.empty(*dy.shape[:-1], inputs)
            matmul(dy, weight, dx, (rows, inputs, outputs), transpose_b=True)
        if wants_bias:
            d_bias = native.empty(outputs)
            native.call("dropout_add_backward", dy, None, d_bias, None, 0.0, rows, outputs)
        return hand_back(ctx, dx, d_weight, d_bias)
