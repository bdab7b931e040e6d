"""Layer normalisation over the last axis."""

from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if native.serves(x):
        return _LayerNorm.run(x, weight, bias)
    return plain_layer_norm(x, weight, bias)


def plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1], weight, bias, EPSILON)


class _LayerNorm(native.KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows, width = native.rows_and_width(x)
        native.require_shape(weight, width)
        native.require_shape(bias, width)
        y, statistics = native.empty(*x.shape), native.empty(rows, 2)
        native.call("layer_norm_forward", x, weight, bias, y, statistics, EPSILON, rows, width)
        native.keep(ctx, [x, weight, bias], x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, statistics), dy = ctx.saved_tensor(), dy.contiguous()
        rows, width = native.rows_and_width(x)
        gradients = native.empty(*x.shape), native.empty(width), native.empty(width)
        native.call("layer_norm_backward", x, weight, statistics, dy, *gradients, rows, width)
        return native.hand_back(ctx, *gradients)
