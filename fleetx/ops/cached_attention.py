"""Attention of one new token per sequence to a KV cache. It has no gradient."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.attention import biased_attention, by_head, query_heads

Slots = NDArray[np.int64]


def cached_attention(
    qkv: Tensor, store: Tensor, table: Slots, lengths: Slots, window: int | None = None
) -> Tensor:
    """qkv[batch, 1, key heads, group + 2, dim] to [batch, 1, heads x dim].

    `store` is [slots, key heads, 2, dim]. Row b of `table` starts with the slots of that
    sequence's `lengths[b]` tokens. The last of them receives the new key and value.
    """
    if not native.serves(qkv):
        return reference_cached_attention(qkv, store, table, lengths, window)
    (batch, width), (slots, key_heads, _, dim), group = table.shape, store.shape, qkv.shape[3] - 2
    native.require_shape(qkv, batch, 1, key_heads, group + 2, dim)
    if not (
        0 <= table.min() <= table.max() < slots and 0 < lengths.min() <= lengths.max() <= width
    ):
        raise ValueError("a slot lies outside the cache")
    out = native.empty(batch, 1, query_heads(qkv) * dim)
    sizes = batch, width, key_heads, group, dim, window or 0
    native.call("cached_attention", qkv.contiguous(), store, table, lengths, out, *sizes)
    return out


def reference_cached_attention(
    qkv: Tensor, store: Tensor, table: Slots, lengths: Slots, window: int | None
) -> Tensor:
    (batch, width), (_, heads, _, dim) = table.shape, store.shape
    newest = paddle.to_tensor(table[np.arange(batch), lengths - 1])
    store.scatter_(newest, qkv[:, 0, :, -2:].contiguous())
    known = store.gather(paddle.to_tensor(table.reshape(-1))).reshape([batch, width, heads, 2, dim])
    key, value = known.transpose([3, 0, 2, 1, 4]).unbind()  # [batch, key heads, width, dim]
    ages = lengths[:, None, None, None, None] - 1 - np.arange(width)
    unseen = np.where((ages >= 0) & (ages < (window or width)), 0, -np.inf)
    return biased_attention(by_head(qkv)[0], key, value, paddle.to_tensor(unseen, qkv.dtype))
