"""Counter-based dropout, and its fusion with the bias before it and the residual after it."""

from functools import cached_property
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.common.hashing import COLUMN_STEP, column_bits, key_of, mix
from fleetx.ops.runtime import native
from fleetx.ops.runtime.differentiable import KernelOp, alias, hand_back, keep
from fleetx.ops.runtime.randomness import current_place, seed_paddle


class DropoutMask:
    """Which values one dropout layer drops in the running micro-batch.

    `samples` (counted within the micro-batch) and `coordinates` (heads, positions) are arrays
    that broadcast to one entry per row of the input. They are global, so a rank that holds a part
    of the rows gets that part of the same mask.
    """

    def __init__(
        self,
        probability: float,
        layer: str,
        samples: NDArray[np.integer],
        *coordinates: NDArray[np.integer],
        first_column: int = 0,
    ) -> None:
        place, self._layer, self._within = current_place(), layer, (samples, *coordinates)
        self.probability, self._first_column = float(probability), first_column
        self._key = key_of(place.seed, "dropout", layer)
        self._coordinates = (samples + place.first_sample, *coordinates)

    @cached_property
    def row_keys(self) -> NDArray[np.uint64]:
        keys = np.array([self._key], np.uint64)
        for coordinate in self._coordinates:
            keys = mix(keys, coordinate)
        keys = keys.reshape(-1)
        # The hash starts from the key's low half plus a multiple of the column.
        keys.view(np.uint32)[::2] += np.uint32(self._first_column * COLUMN_STEP % 2**32)
        return keys

    def move_to_current_place(self) -> None:
        moved = DropoutMask(
            self.probability, self._layer, *self._within, first_column=self._first_column
        )
        self.row_keys[:] = moved.row_keys

    def seed_stock_dropout(self) -> None:
        """For GPUs: ranks with the same rows draw the same mask, and others a different one."""
        corner = [int(axis.flat[0]) for axis in self._coordinates]
        seed_paddle(self._key, *corner, *filter(None, [self._first_column]))

    def apply(self, x: Tensor) -> Tensor:
        """The reference implementation of csrc/cpu/dropout.h."""
        if not x.place.is_cpu_place():
            self.seed_stock_dropout()
            return F.dropout(x, self.probability)
        bits = column_bits(self.row_keys[:, None], np.arange(x.shape[-1]))
        kept = bits >= np.uint32(self.probability * 2**32)
        factors = kept * np.float32(1 / (1 - self.probability))
        return x * paddle.to_tensor(factors.reshape(tuple(x.shape)), x.dtype)


def kernel_arguments(mask: DropoutMask | None, rows: int) -> tuple[np.ndarray | None, float]:
    if mask is None:
        return None, 0.0
    if mask.row_keys.size != rows:
        raise ValueError(f"a dropout mask for {mask.row_keys.size} rows met {rows} rows")
    native.refresh_on_replay(mask.row_keys, mask.move_to_current_place)
    return mask.row_keys, mask.probability


def dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: DropoutMask | None,
    scale: float = 1.0,
) -> Tensor:
    """residual + dropout(scale * (x + bias))."""
    is_idle = bias is None and residual is None and mask is None and scale == 1
    if not is_idle and native.serves(x):
        return _DropoutAdd.run(x, bias, residual, mask, float(scale))
    return reference_dropout_add(x, bias, residual, mask, scale)


def reference_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, mask: DropoutMask | None, scale: float
) -> Tensor:
    x = x if bias is None else x + bias.astype(x.dtype)
    x = x if scale == 1 else x * scale
    x = x if mask is None else mask.apply(x)
    return x if residual is None else residual + x.astype(residual.dtype)


def fork(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` for a branch and for the skip connection.

    A kernel adds their gradients, since a replay would miss autograd's own sum.
    """
    return _Fork.run(x) if native.serves(x) and not x.stop_gradient else (x, x)


class _Fork(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return alias(x), alias(x)

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        terms, dx = (first.contiguous(), None, second.contiguous()), native.empty(*first.shape)
        native.call("dropout_add_forward", *terms, dx, None, 0.0, 1.0, *native.rows_and_width(dx))
        return dx


class _DropoutAdd(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        mask: DropoutMask | None,
        scale: float,
    ) -> Tensor:
        rows, width = native.rows_and_width(x)
        native.require_shape(bias, width)
        native.require_shape(residual, *x.shape)
        keep(ctx, [x, bias, residual])
        ctx.dropout, ctx.scale = kernel_arguments(mask, rows), scale
        y = native.empty(*x.shape)
        native.call("dropout_add_forward", x, bias, residual, y, *ctx.dropout, scale, rows, width)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (rows, width), dy = native.rows_and_width(dy), dy.contiguous()
        # dx is a copy even without dropout: autograd adds into the gradients it is handed.
        dx, d_bias = native.empty(*dy.shape), native.empty(width) if ctx.wanted[1] else None
        if ctx.scale == 1:
            native.call("dropout_add_backward", dy, dx, d_bias, *ctx.dropout, rows, width)
        else:
            native.call("scale", dy, ctx.scale, dx, False, rows * width)
            if d_bias is not None or ctx.dropout[0] is not None:
                native.call("dropout_add_backward", dx, dx, d_bias, *ctx.dropout, rows, width)
        return hand_back(ctx, dx, d_bias, dy)
