"""Causal self-attention, from qkv[batch, length, heads, 3, dim] to [batch, length, heads x dim]."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.dropout import DropoutMask, kernel_arguments
from fleetx.ops.transfer import to_device

MaskOf = Callable[[np.ndarray], DropoutMask | None]  # for the tokens at [sequences, length]


def causal_attention(qkv: Tensor, mask: DropoutMask | None, flash: bool = True) -> Tensor:
    """`mask` has a row per sample, head and query. `flash` allows Paddle's fused op on a GPU."""
    if native.serves(qkv):
        return _Attention.run(qkv, mask, None)
    if flash and qkv.place.is_gpu_place():
        return stock_attention(qkv, mask)
    return reference_attention(qkv, mask)


def packed_attention(qkv: Tensor, starts: np.ndarray, mask_of: MaskOf, flash: bool) -> Tensor:
    """For one row of sequences. Sequence i has the tokens from `starts[i]` to `starts[i + 1]`."""
    batch, length = qkv.shape[:2]
    if batch != 1 or starts[0] != 0 or starts[-1] != length or np.diff(starts).min() < 1:
        raise ValueError("the sequences do not divide the row")
    if native.serves(qkv):
        return _Attention.run(qkv, mask_of(np.arange(length)[None]), starts.astype(np.int64))
    return reference_packed_attention(qkv, starts, mask_of, flash)


def reference_packed_attention(
    qkv: Tensor, starts: np.ndarray, mask_of: MaskOf, flash: bool
) -> Tensor:
    """Sequences of like length make a batch, so that padding at most doubles them."""
    lengths, outputs, tokens = np.diff(starts), [], []
    classes = np.log2(lengths).astype(int)
    for alike in (classes == size for size in np.unique(classes)):
        steps = np.arange(lengths[alike].max())
        is_real = steps < lengths[alike, None]
        index = starts[:-1][alike, None] + steps * is_real
        padded = qkv[0].gather(to_device(index.ravel())).unflatten(0, index.shape)
        mixed = causal_attention(padded, mask_of(index), flash).flatten(0, 1)
        outputs.append(mixed.gather(to_device(np.flatnonzero(is_real))))
        tokens.append(index[is_real])
    order = to_device(np.concatenate(tokens).argsort())
    return paddle.concat(outputs).gather(order).unsqueeze(0)


def reference_attention(qkv: Tensor, mask: DropoutMask | None) -> Tensor:
    query, key, value = qkv.transpose([3, 0, 2, 1, 4]).unbind()
    future = paddle.full([qkv.shape[1]] * 2, float("-inf"), qkv.dtype).triu(1)
    return biased_attention(query, key, value, future, mask)


def biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: DropoutMask | None = None
) -> Tensor:
    """In stock ops, for inputs of [batch, heads, length, dim]. `bias` is added to the scores."""
    scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
    weights = F.softmax(scores + bias.astype(scores.dtype))
    weights = weights if mask is None else mask.apply(weights)
    return paddle.matmul(weights, value).transpose([0, 2, 1, 3]).flatten(2)


def stock_attention(qkv: Tensor, mask: DropoutMask | None) -> Tensor:
    """Paddle picks flash attention where the GPU and the data type allow it."""
    if mask is not None:
        mask.seed_stock_dropout()
    probability = 0.0 if mask is None else mask.probability
    out = F.scaled_dot_product_attention(*qkv.unbind(3), dropout_p=probability, is_causal=True)
    return out.flatten(2)


class _Attention(KernelOp):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, mask: DropoutMask | None, starts: Any) -> Tensor:
        batch, length, heads, _, dim = qkv.shape
        native.require_shape(qkv, batch, length, heads, 3, dim)
        shape = starts, batch if starts is None else len(starts) - 1, length, heads, dim
        ctx.settings = (*kernel_arguments(mask, batch * heads * length), *shape)
        out, log_sums = native.empty(batch, length, heads * dim), native.empty(batch, heads, length)
        native.call("attention_forward", qkv, out, log_sums, *ctx.settings)
        # A detached view, because saving the output itself would form a reference cycle.
        keep(ctx, [qkv], qkv, out.detach(), log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, out, log_sums), d_out = take_saved(ctx), d_out.contiguous()
        d_qkv = native.empty(*qkv.shape)
        native.call("attention_backward", qkv, out, log_sums, d_out, d_qkv, *ctx.settings)
        return hand_back(ctx, d_qkv)
