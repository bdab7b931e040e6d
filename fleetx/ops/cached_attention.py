"""Attention of one new token per sequence to a KV cache. It has no gradient."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops import native
from fleetx.ops.attention import biased_attention

Slots = NDArray[np.int64]


def cached_attention(qkv: Tensor, store: Tensor, table: Slots, lengths: Slots) -> Tensor:
    """qkv[batch, 1, heads, 3, dim] to [batch, 1, heads x dim].

    `store` is [slots, heads, 2, dim]. Row b of `table` starts with the slots of that sequence's
    `lengths[b]` tokens. The last of them receives the new key and value.
    """
    if not native.serves(qkv):
        return reference_cached_attention(qkv, store, table, lengths)
    (batch, width), (slots, heads, _, dim) = table.shape, store.shape
    native.require_shape(qkv, batch, 1, heads, 3, dim)
    if not (
        0 <= table.min() <= table.max() < slots and 0 < lengths.min() <= lengths.max() <= width
    ):
        raise ValueError("a slot lies outside the cache")
    out = native.empty(batch, 1, heads * dim)
    sizes = batch, width, heads, dim
    native.call("cached_attention", qkv.contiguous(), store, table, lengths, out, *sizes)
    return out


def reference_cached_attention(qkv: Tensor, store: Tensor, table: Slots, lengths: Slots) -> Tensor:
    (batch, width), (_, heads, _, dim) = table.shape, store.shape
    newest = paddle.to_tensor(table[np.arange(batch), lengths - 1])
    store.scatter_(newest, qkv[:, 0, :, 1:].contiguous())
    known = store.gather(paddle.to_tensor(table.reshape(-1))).reshape([batch, width, heads, 2, dim])
    key, value = known.transpose([3, 0, 2, 1, 4]).unbind()  # [batch, heads, width, dim]
    query = qkv[:, :, :, 0].transpose([0, 2, 1, 3])
    beyond = np.where(np.arange(width) < lengths[:, None, None, None], 0, -np.inf)
    return biased_attention(query, key, value, paddle.to_tensor(beyond, query.dtype))
