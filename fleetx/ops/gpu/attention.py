"""Paddle's fused attention. fleetx chooses the kernel, since Paddle's own choice can crash."""

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from fleetx.ops import gpu
from fleetx.ops.dropout import DropoutMask
from fleetx.ops.gpu import to_device

_FLASH, _MASKED, _EFFICIENT = "flash_attn", "flashmask_attention", "memory_efficient_attention"


def kernel_for(qkv: Tensor, is_plain: bool) -> str | None:
    """The op's name, if there is one. Plain attention has whole rows and no window."""
    if not gpu.holds(qkv) or qkv.shape[4] % 8:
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
) -> Tensor:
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
        sizes = batch, length, window
        ends = gpu.shared(starts, sizes, lambda: to_device(_last_queries(starts, *sizes)))
        results = _C_ops.flashmask_attention(
            queries, key, value, ends, None, dropout, True, False, False, ""
        )
    else:
        if group > 1:  # this kernel knows no grouped queries
            key, value = (paddle.stack([x] * group, 3).flatten(2, 3) for x in (key, value))
        unused, scale = [None] * 5, qkv.shape[4] ** -0.5
        results = _C_ops.memory_efficient_attention(
            queries, key, value, *unused, -1, -1, True, dropout, scale, False
        )
    return results[0].flatten(2)


def _suits_flash(qkv: Tensor) -> bool:
    # The backward kernel for larger heads needs the shared memory of an A100 or an H100.
    largest_head = 256 if gpu.capability() in ((8, 0), (9, 0)) else 192
    is_16_bit = qkv.dtype in (paddle.float16, paddle.bfloat16)
    return is_16_bit and gpu.capability() >= (8, 0) and qkv.shape[4] <= largest_head


def _last_queries(
    starts: np.ndarray | None, batch: int, length: int, window: int | None
) -> np.ndarray:
    """[batch, 1, keys, 1]: for each key, the first query that no longer sees it."""
    ends = length if starts is None else np.repeat(starts[1:], np.diff(starts))
    ends = np.minimum(ends, np.arange(length) + (window or length))
    return np.tile(ends.astype(np.int32)[:, None], (batch, 1, 1, 1))
