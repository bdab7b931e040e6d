"""Paddle's fused attention. fleetx chooses the kernel, since Paddle's own choice can crash."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from fleetx.ops import gpu
from fleetx.ops.dropout import DropoutMask
from fleetx.ops.gpu import to_device
from fleetx.ops.runtime.differentiable import hand_back, keep, take_saved
from fleetx.spec.attention import LARGEST_FUSED_HEAD

_FLASH, _MASKED, _EFFICIENT = "flash_attn", "flashmask_attention", "memory_efficient_attention"


def kernel_for(qkv: Tensor, is_plain: bool) -> str | None:
    """The op's name, if there is one. Plain attention has whole rows, no window and no sinks."""
    if not gpu.holds(qkv) or qkv.shape[4] % 8 or qkv.shape[4] > LARGEST_FUSED_HEAD:
        return None
    flash = _FLASH if is_plain else _MASKED
    names = [flash] if _suits_flash(qkv) else []
    # It has no bfloat16 before sm_80, and does not launch after sm_90.
    if is_plain and qkv.dtype != paddle.bfloat16 and (7, 0) <= gpu.capability() <= (9, 0):
        names.append(_EFFICIENT)
    return next((name for name in names if gpu.fuses(name, qkv)), None)


def fused_attention(
    kernel: str,
    qkv: Tensor,
    mask: DropoutMask | None,
    window: int | None,
    starts: np.ndarray | None = None,
    sinks: Tensor | None = None,
    ends: np.ndarray | None = None,
) -> Tensor:
    """A tree has `ends` in place of `starts`: for each key, the first query that is blind to it."""
    (batch, length), group = qkv.shape[:2], qkv.shape[3] - 2
    queries, key, value = (x.contiguous().flatten(2, 3) for x in qkv.split([group, 1, 1], axis=3))
    if mask is not None:
        mask.seed_stock_dropout()
    dropout = 0.0 if mask is None else mask.probability
    if kernel == _FLASH:
        results = _C_ops.flash_attn(
            queries, key, value, None, None, dropout, True, False, False, ""
        )
    elif kernel == _MASKED:
        source, sizes = starts if ends is None else ends, (batch, length, window)
        rows = gpu.shared(source, sizes, lambda: to_device(_last_queries(starts, ends, *sizes)))
        if sinks is not None:
            wide = sinks.astype("float32").unsqueeze(1)
            return _WithSinks.apply(queries, key, value, wide, rows, dropout).flatten(2)
        results = _C_ops.flashmask_attention(
            queries, key, value, rows, None, dropout, True, False, False, ""
        )
    else:
        if group > 1:  # this kernel knows no grouped queries
            key, value = (paddle.stack([x] * group, 3).flatten(2, 3) for x in (key, value))
        unused, scale = [None] * 5, qkv.shape[4] ** -0.5
        results = _C_ops.memory_efficient_attention(
            queries, key, value, *unused, -1, -1, True, dropout, scale, False
        )
    return results[0].flatten(2)


class _WithSinks(paddle.autograd.PyLayer):
    """A sink only adds to the softmax's sum, and so scales the op's result down.

    The op's log of that sum has no gradient. But its backward kernel takes each weight to be
    exp(score - log sum), so with the new log and the new result it gives the exact gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,  # [heads, 1]
        ends: Tensor,
        dropout: float,
    ) -> Tensor:
        with paddle.amp.auto_cast(enable=False):
            # The logs are [batch, heads, length], and their last axis may have padding.
            out, _, without, seed = _C_ops.flashmask_attention(
                queries, key, value, ends, None, dropout, True, False, False, ""
            )
            log_sums = paddle.maximum(without, sinks) + (-(without - sinks).abs()).exp().log1p()
            shares = (without - log_sums)[:, :, : out.shape[1]].exp().transpose([0, 2, 1])
            out = (out.astype("float32") * shares.unsqueeze(3)).astype(out.dtype)
        inputs = [queries, key, value, sinks, ends]
        keep(ctx, inputs, queries, key, value, ends, out.detach(), log_sums, sinks)
        ctx.seed, ctx.dropout = seed, dropout
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, log_sums, sinks = take_saved(ctx)
        with paddle.amp.auto_cast(enable=False):
            gradients = _C_ops.flashmask_attention_grad(
                *inputs, out, log_sums, ctx.seed, d_out.contiguous(), ctx.dropout, True
            )
            means = (out.astype("float32") * d_out.astype("float32")).sum(3).transpose([0, 2, 1])
            weights = (sinks - log_sums[:, :, : out.shape[1]]).exp()
            d_sinks = -(weights * means).sum([0, 2]).unsqueeze(1)
        return hand_back(ctx, *gradients, d_sinks, None)


def _suits_flash(qkv: Tensor) -> bool:
    # The backward kernel for larger heads needs the shared memory of an A100 or an H100.
    largest_head = LARGEST_FUSED_HEAD if gpu.capability() in ((8, 0), (9, 0)) else 192
    is_16_bit = qkv.dtype in (paddle.float16, paddle.bfloat16)
    return is_16_bit and gpu.capability() >= (8, 0) and qkv.shape[4] <= largest_head


def _last_queries(
    starts: np.ndarray | None, ends: np.ndarray | None, batch: int, length: int, window: int | None
) -> np.ndarray:
    """[batch, 1, keys, 1]: for each key, the first query that no longer sees it."""
    if starts is not None:
        ends = np.repeat(starts[1:], np.diff(starts))
    rows = np.minimum(length if ends is None else ends, np.arange(length) + (window or length))
    return np.tile(rows.astype(np.int32)[:, None], (batch, 1, 1, 1))
