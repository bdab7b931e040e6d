"""Normalization over the last axis: LayerNorm, or RMSNorm where there is no bias."""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, alias, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy

_STOCK_EPSILON = 1e-3  # the most that Paddle's LayerNorm takes


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if native.serves(x):
        return _Norm.run(x, weight, bias, None, None, epsilon, False)
    if bias is None and gpu.fuses("fused_rms_norm_ext", x):
        return _fused_rms_norm(x, weight, epsilon)
    return reference_norm(x, weight, bias, epsilon)


def norm_and_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor | Operand, Tensor]:
    """norm(x) for matmuls, and x. The norm's backward kernel then adds up x's two gradients."""
    if not native.serves(x):
        return norm(x, weight, bias, epsilon), x
    y_copy = bfloat16.empty_copy(*x.shape)
    y, x = _Norm.run(x, weight, bias, None, y_copy, epsilon, True)
    return with_copy(y, y_copy), x


def add_norm(
    residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
) -> Tensor:
    """residual + norm(x), in the residual's type."""
    if native.serves(x):
        return _Norm.run(x, weight, bias, residual, None, epsilon, False)
    return residual + norm(x, weight, bias, epsilon).astype(residual.dtype)


def reference_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    if bias is not None and epsilon <= _STOCK_EPSILON and _trusts_layer_norm(x, weight):
        return F.layer_norm(x, x.shape[-1], weight, bias, epsilon)
    with paddle.amp.auto_cast(enable=False):
        wide = x.astype(weight.dtype)  # a norm's weight is never 16-bit
        wide = wide if bias is None else wide - wide.mean(-1, keepdim=True)
        normed = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (normed * weight if bias is None else normed * weight + bias).astype(x.dtype)


def _trusts_layer_norm(x: Tensor, weight: Tensor) -> bool:
    if gpu.holds(x):
        return gpu.fuses("layer_norm", x)
    # The backward pass of Paddle's CPU kernel leaves out a frozen weight.
    return x.stop_gradient or not weight.stop_gradient


def _fused_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The kernel takes a matrix, though not in float16. Its result has the weight's type."""
    dtype = paddle.float32 if x.dtype == paddle.float16 else x.dtype
    with paddle.amp.auto_cast(enable=False):
        rows = x.astype(dtype).flatten(0, -2)
        y, _ = paddle._C_ops.fused_rms_norm_ext(rows, weight, epsilon)
        return y.reshape(x.shape).astype(x.dtype)


class _Norm(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        y_copy: Tensor | None,
        epsilon: float,
        also_x: bool,
    ) -> Any:
        rows, width = native.rows_and_width(x)
        native.require_shape(weight, width)
        native.require_shape(bias, width)
        native.require_shape(residual, *x.shape)
        y, ctx.settings = native.empty(*x.shape), (float(epsilon), rows, width)
        x_copy = bfloat16.empty_copy(*x.shape)
        native.call("norm_forward", x, weight, bias, residual, y, x_copy, y_copy, *ctx.settings)
        keep(
            ctx, [x, weight, bias, residual, y_copy], x if x_copy is None else x_copy, weight, bias
        )
        return (y, alias(x)) if also_x else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_residual: Tensor | None = None) -> Any:
        (x, weight, bias), dy = take_saved(ctx), dy.contiguous()
        other = None if d_residual is None else d_residual.contiguous()
        gradients = [native.empty_like(tensor) for tensor in (x, weight, bias)]
        native.call(
            "norm_backward", x, bfloat16.holds(x), weight, dy, other, *gradients, *ctx.settings
        )
        return hand_back(ctx, *gradients, dy, None)
