"""Causal self-attention, from qkv[batch, length, heads, 3, dim] to [batch, length, heads x dim]."""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.dropout import DropoutMask, kernel_arguments


def causal_attention(qkv: Tensor, mask: DropoutMask | None, flash: bool = True) -> Tensor:
    """`mask` has a row per sample, head and query. `flash` allows Paddle's fused op on a GPU."""
    if native.serves(qkv):
        return _Attention.run(qkv, mask)
    if flash and qkv.place.is_gpu_place():
        return stock_attention(qkv, mask)
    return plain_attention(qkv, mask)


def plain_attention(qkv: Tensor, mask: DropoutMask | None) -> Tensor:
    _, length, _, _, dim = qkv.shape
    query, key, value = qkv.transpose([3, 0, 2, 1, 4]).unbind()  # [batch, heads, length, dim]
    scores = paddle.matmul(query * dim**-0.5, key, transpose_y=True)
    future = paddle.full([length, length], float("-inf"), scores.dtype).triu(1)
    weights = F.softmax(scores + future)
    weights = weights if mask is None else mask.apply(weights)
    return paddle.matmul(weights, value).transpose([0, 2, 1, 3]).flatten(2)


def stock_attention(qkv: Tensor, mask: DropoutMask | None) -> Tensor:
    """Paddle picks flash attention where the GPU and the data type allow it."""
    if mask is not None:
        mask.seed_stock_dropout()
    probability = 0.0 if mask is None else mask.probability
    out = F.scaled_dot_product_attention(*qkv.unbind(3), dropout_p=probability, is_causal=True)
    return out.flatten(2)


class _Attention(native.KernelOp):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, mask: DropoutMask | None) -> Tensor:
        batch, length, heads, _, dim = qkv.shape
        native.require_shape(qkv, batch, length, heads, 3, dim)
        ctx.settings = (*kernel_arguments(mask, batch * heads * length), batch, length, heads, dim)
        out, log_sums = native.empty(batch, length, heads * dim), native.empty(batch, heads, length)
        native.call("attention_forward", qkv, out, log_sums, *ctx.settings)
        # A detached view, because saving the output itself would form a reference cycle.
        native.keep(ctx, [qkv], qkv, out.detach(), log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, out, log_sums), d_out = ctx.saved_tensor(), d_out.contiguous()
        d_qkv = native.empty(*qkv.shape)
        native.call("attention_backward", qkv, out, log_sums, d_out, d_qkv, *ctx.settings)
        return native.hand_back(ctx, d_qkv)
