"""Layer normalisation over the last axis."""

from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, alias, hand_back, keep, take_saved

EPSILON = 1e-5


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if native.serves(x):
        return _LayerNorm.run(x, weight, bias, False)
    return reference_layer_norm(x, weight, bias)


def norm_and_residual(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """layer_norm(x), and x. The norm's backward kernel then adds up x's two gradients."""
    if native.serves(x):
        return _LayerNorm.run(x, weight, bias, True)
    return reference_layer_norm(x, weight, bias), x


def reference_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1], weight, bias, EPSILON)


class _LayerNorm(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, also_x: bool) -> Any:
        rows, width = native.rows_and_width(x)
        native.require_shape(weight, width)
        native.require_shape(bias, width)
        y = native.empty(*x.shape)
        native.call("layer_norm_forward", x, weight, bias, y, EPSILON, rows, width)
        keep(ctx, [x, weight, bias], x, weight)
        return (y, alias(x)) if also_x else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None = None) -> Any:
        (x, weight), dy = take_saved(ctx), dy.contiguous()
        other = None if d_residual is None else d_residual.contiguous()
        rows, width = native.rows_and_width(x)
        gradients = native.empty(*x.shape), native.empty(width), native.empty(width)
        native.call("layer_norm_backward", x, weight, dy, other, *gradients, EPSILON, rows, width)
        return hand_back(ctx, *gradients)
