"""Chooses experts, sorts the tokens by them, and adds up each token's results."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops.gpu import to_device
from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved

Numbers = NDArray[np.int64]


def top_k(scores: NDArray[np.float32], count: int) -> Numbers:
    """The places of each row's highest scores. Of equals the first wins. A sort is slower."""
    rest, rows = scores.copy(), np.arange(len(scores))
    chosen = np.empty((len(scores), count), np.int64)
    for place in chosen.T:
        place[:] = rest.argmax(1)
        rest[rows, place] = -np.inf
    return chosen


class Grouping:
    """Rows in which the items of each group lie together, in their order."""

    def __init__(self, groups: Numbers, sizes: Numbers) -> None:
        """`groups` has each item's. A group whose size exceeds its items gets rows of padding."""
        order, self.sizes = np.argsort(groups, kind="stable"), sizes
        padding = sizes - np.bincount(groups, minlength=len(sizes))
        self.places = np.empty(len(groups), np.int64)  # each item's row
        self.places[order] = np.arange(len(groups)) + (padding.cumsum() - padding)[groups[order]]
        self.items = np.full(sizes.sum(), -1, np.int64)  # each row's item
        self.items[self.places] = np.arange(len(groups))


def combine(rows: Tensor, places: Numbers, weights: Tensor) -> Tensor:
    """y[token] = the sum over j of weights[token, j] x rows[places[token, j]]."""
    if native.serves(rows):
        return _Combine.run(rows, weights, np.ascontiguousarray(places))
    return reference_combine(rows, places, weights)


def reference_combine(rows: Tensor, places: Numbers, weights: Tensor) -> Tensor:
    own = rows.gather(to_device(places.ravel())).reshape([*places.shape, -1])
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
