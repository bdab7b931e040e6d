"""Fake quantization: rounding to a grid, with the gradient passed straight through."""

import math
from typing import Any

import paddle
from paddle import Tensor

from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved


def levels_of(bits: int) -> int:
    """The grid has this many steps to each side of zero."""
    return (1 << bits - 1) - 1


def fake_quantize(x: Tensor, scale: Tensor, bits: int, bound: Tensor | None = None) -> Tensor:
    """The grid ends at `scale`, of which there is one, or one per column. 0 rounds nothing.

    `x` is first clipped at `bound`, which gets the gradient of what it clips.
    """
    if native.serves(x):
        return _FakeQuantize.run(x, bound, scale, bits)
    return reference_fake_quantize(x, scale, bits, bound)


def reference_fake_quantize(x: Tensor, scale: Tensor, bits: int, bound: Tensor | None) -> Tensor:
    with paddle.amp.auto_cast(enable=False):
        values, levels = x.astype(scale.dtype), levels_of(bits)
        if bound is not None:
            values = values.minimum(bound).maximum(-bound)
        step = scale / paddle.full_like(scale, levels)  # a number would become its reciprocal
        rounded = (values.detach() / step).clip(-levels, levels).round() * step
        change = paddle.where(scale > 0, rounded - values.detach(), paddle.zeros_like(scale))
        return (values + change).astype(x.dtype)


def column_abs_max(x: Tensor) -> Tensor:
    """Over all axes but the last, in float32."""
    if not native.serves(x):
        return x.detach().abs().flatten(0, -2).max(0).astype("float32")
    tops = native.empty(x.shape[-1])
    native.call("column_abs_max", x.contiguous(), tops, *native.rows_and_width(x))
    return tops


class _FakeQuantize(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: Tensor | None, scale: Tensor, bits: int) -> Tensor:
        (rows, width), count = native.rows_and_width(x), scale.shape[0]
        native.require_shape(scale, 1 if count == 1 else width)
        ctx.bound, y = math.inf if bound is None else bound.item(), native.empty(*x.shape)
        keep(ctx, [x, bound, scale], *([] if bound is None else [x]))
        levels = float(levels_of(bits))
        native.call("fake_quantize", x, scale, count, levels, ctx.bound, y, rows, width)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.bound == math.inf:
            return hand_back(ctx, dy, None, None)
        (x,), (rows, width) = take_saved(ctx), native.rows_and_width(dy)
        dx, d_bound = native.empty(*x.shape), native.empty(width)
        native.call("clip_backward", x, dy.contiguous(), ctx.bound, dx, d_bound, rows, width)
        return hand_back(ctx, dx, d_bound.sum(keepdim=True), None)
