"""Splits, joins and scales hidden states in kernels, so that a pass can be replayed."""

from typing import Any

import paddle
from paddle import Tensor

from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved


def split_channels(x: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """The `first` ones of the last axis, and the others."""
    is_served = native.serves(x)
    left, right = _Split.run(x, first) if is_served else x.split([first, x.shape[-1] - first], -1)
    return left, right


def split_evenly(x: Tensor, parts: int) -> list[Tensor]:
    if not native.serves(x):
        return x.split(parts, -1)
    if parts == 1:
        return [x]
    half = parts // 2
    left, right = split_channels(x, x.shape[-1] // parts * half)
    return split_evenly(left, half) + split_evenly(right, parts - half)


def join_channels(left: Tensor, right: Tensor) -> Tensor:
    """The inverse of `split_channels`, in the type of `left`."""
    if not native.serves(left):
        return paddle.concat([left, right.astype(left.dtype)], -1)
    has_gradient = not (left.stop_gradient and right.stop_gradient)
    return _Join.run(left, right) if has_gradient else _joined(left, right)


def scale_by(x: Tensor, factor: Tensor) -> Tensor:
    """`factor` holds one value, and gets no gradient."""
    return _ScaleBy.run(x, factor) if native.serves(x) else x * factor.astype(x.dtype)


def _halves(x: Tensor, first: int) -> tuple[Tensor, Tensor]:
    rows, width = native.rows_and_width(x)
    left, right = (native.empty(*x.shape[:-1], size) for size in (first, width - first))
    native.call("split_channels", x.contiguous(), left, right, False, rows, first, width - first)
    return left, right


def _joined(left: Tensor, right: Tensor) -> Tensor:
    (rows, first), second = native.rows_and_width(left), right.shape[-1]
    native.require_shape(right, *left.shape[:-1], second)
    x = native.empty(*left.shape[:-1], first + second)
    native.call(
        "split_channels", x, left.contiguous(), right.contiguous(), True, rows, first, second
    )
    return x


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    native.require_shape(factor, 1)
    (rows, width), y = native.rows_and_width(x), native.empty(*x.shape)
    native.call("scale_by", x.contiguous(), factor, y, rows * width)
    return y


class _Split(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: int) -> tuple[Tensor, Tensor]:
        return _halves(x, first)

    @staticmethod
    def backward(ctx: Any, d_left: Tensor, d_right: Tensor) -> Tensor:
        return _joined(d_left, d_right)


class _Join(KernelOp):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        keep(ctx, [left, right])
        ctx.first = left.shape[-1]
        return _joined(left, right)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return hand_back(ctx, *_halves(dy, ctx.first))


class _ScaleBy(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        keep(ctx, [x, factor], factor)
        return _scaled(x, factor)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return hand_back(ctx, _scaled(dy, *take_saved(ctx)), None)
