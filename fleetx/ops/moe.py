"""Sorts the tokens by their experts, and adds up each token's results."""

from typing import Any, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops.gpu import to_device
from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved

Numbers = NDArray[np.int64]
Indices: TypeAlias = Numbers | Tensor  # an array for the CPU's kernels, and else on the device


class Grouping:
    """Rows in which the items of each group lie together, in their order."""

    items: Indices  # each row's item; -1 for padding
    places: Indices  # each item's row

    def __init__(self, groups: Indices, counts: Numbers, sizes: Numbers) -> None:
        """`groups` has each item's. A group whose size exceeds its count gets rows of padding."""
        count, padding = groups.shape[0], np.repeat(np.arange(len(sizes)), sizes - counts)
        if isinstance(groups, np.ndarray):
            narrow = np.min_scalar_type(len(sizes))  # for which NumPy has a radix sort
            order = np.argsort(np.concatenate([groups, padding]).astype(narrow), kind="stable")
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            self.items, self.places = np.where(order < count, order, -1), places[:count]
        else:
            padded = paddle.concat([groups, to_device(padding)]) if len(padding) else groups
            rows = paddle.argsort(padded, stable=True)
            self.items = paddle.where(rows < count, rows, paddle.full_like(rows, -1))
            self.places = paddle.argsort(rows)[:count]


def repeated(labels: Numbers, lengths: Numbers, on_host: bool) -> Indices:
    """Each label so many times. On a GPU, `repeat_interleave` would ask for the lengths."""
    if on_host:
        return np.repeat(labels, lengths)
    ends, places = to_device(lengths.cumsum()), paddle.ones([int(lengths.sum())], "int64").cumsum(0)
    return to_device(labels).gather(paddle.searchsorted(ends, places))


def combine(rows: Tensor, places: Indices, weights: Tensor) -> Tensor:
    """y[token] = the sum over j of weights[token, j] x rows[places[token, j]]."""
    if native.serves(rows):
        return _Combine.run(rows, weights, np.ascontiguousarray(places))
    return reference_combine(rows, places, weights)


def reference_combine(rows: Tensor, places: Indices, weights: Tensor) -> Tensor:
    places = to_device(places) if isinstance(places, np.ndarray) else places
    own = rows.gather(places.flatten()).reshape([*places.shape, -1])
    return (own.astype(weights.dtype) * weights.unsqueeze(2)).sum(1).astype(rows.dtype)


class _Combine(KernelOp):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Numbers) -> Tensor:
        native.require_shape(weights, *places.shape)
        assert 0 <= places.min() <= places.max() < rows.shape[0]
        keep(ctx, [rows, weights], rows, weights)
        ctx.places, y = places, native.empty(len(places), rows.shape[1])
        native.call("combine_forward", rows, places, weights, y, *places.shape, rows.shape[1])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), places = take_saved(ctx), ctx.places
        d_rows, d_weights = native.empty(*rows.shape), native.empty(*weights.shape)
        if rows.shape[0] > places.size:
            d_rows.zero_()
        given, sizes = (rows, places, weights, dy.contiguous()), (*places.shape, rows.shape[1])
        native.call("combine_backward", *given, d_rows, d_weights, *sizes)
        return hand_back(ctx, d_rows, d_weights)
