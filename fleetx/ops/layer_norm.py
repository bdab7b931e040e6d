"""Layer normalisation over the last axis."""

from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, hand_back, keep, take_saved

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if native.serves(x):
        return _LayerNorm.run(x, weight, bias)
    return plain_layer_norm(x, weight, bias)


def plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1], weight, bias, EPSILON)


class _LayerNorm(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows, width = native.rows_and_width(x)
        native.require_shape(weight, width)
        native.require_shape(bias, width)
        y, statistics = native.empty(*x.shape), native.empty(rows, 2)
        native.call("layer_norm_forward", x, weight, bias, y, statistics, EPSILON, rows, width)
        keep(ctx, [x, weight, bias], x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, statistics), dy = take_saved(ctx), dy.contiguous()
        rows, width = native.rows_and_width(x)
        gradients = native.empty(*x.shape), native.empty(width), native.empty(width)
        native.call("layer_norm_backward", x, weight, statistics, dy, *gradients, rows, width)
        return hand_back(ctx, *gradients)
