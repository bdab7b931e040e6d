"""Attention of new tokens to a KV cache. It has no gradient."""

from typing import NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops.attention import biased_attention, by_head, query_heads
from fleetx.ops.runtime import native

Slots = NDArray[np.int64]


class Pages(NamedTuple):
    """Where a pass's sequences lie in a store."""

    table: Slots  # row i starts with the slots of sequence i; the last ones are for its new tokens
    lengths: Slots  # with the new tokens
    # In a prefill there is one row, in which sequence i adds the tokens from starts[i] to the next.
    starts: Slots | None = None


def window_bias(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """From their positions, each [batch or 1, tokens], the mask for `biased_attention`."""
    ages = paddle.subtract(queries.unsqueeze([1, 2, 4]), keys.unsqueeze([1, 2, 3]))
    is_unseen = paddle.logical_or(ages < 0, ages >= window) if window else ages < 0
    return is_unseen.astype("float32") * -1e30  # which 16 bits round to minus infinity


def cached_attention(qkv: Tensor, store: Tensor, pages: Pages, window: int | None) -> Tensor:
    """qkv[batch, tokens, key heads, group + 2, dim] to [batch, tokens, heads x dim].

    `store` is [slots, key heads, 2, dim], and receives the new keys and values.
    """
    (table, lengths, starts), (batch, tokens, key_heads, members, dim) = pages, qkv.shape
    if starts is None:
        native.require_shape(qkv, len(table), 1, key_heads, members, dim)
    else:
        counts = np.diff(starts)
        is_whole = (batch, starts[0], starts[-1]) == (1, 0, tokens)
        if not (is_whole and ((counts > 0) & (counts <= lengths)).all()):
            raise ValueError("the sequences do not divide the row")
    if not native.serves(qkv):
        if starts is None:
            return reference_cached_attention(qkv, store, table, lengths, window)
        spans = zip(qkv.split(counts.tolist(), 1), table[:, None], lengths[:, None], strict=True)
        parts = [reference_cached_attention(x, store, row, n, window) for x, row, n in spans]
        return paddle.concat(parts, 1)
    native.require_shape(store, slots := store.shape[0], key_heads, 2, dim)
    has_slots = 0 <= table.min() <= table.max() < slots and len(lengths) == len(table)
    if not (has_slots and 0 < lengths.min() <= lengths.max() <= table.shape[1]):
        raise ValueError("a slot lies outside the cache")
    out = native.empty(batch, tokens, query_heads(qkv) * dim)
    rest = store, table, lengths, out, *table.shape, key_heads, members - 2, dim, window or 0
    if starts is None:
        native.call("cached_attention", qkv.contiguous(), *rest)
    else:
        native.call("prefill_attention", qkv.contiguous(), starts, *rest)
    return out


def reference_cached_attention(
    qkv: Tensor, store: Tensor, table: Slots, lengths: Slots, window: int | None
) -> Tensor:
    (batch, width), (_, heads, _, dim) = table.shape, store.shape
    positions = lengths[:, None] + np.arange(-qkv.shape[1], 0)
    newest = paddle.to_tensor(np.take_along_axis(table, positions, 1).ravel())
    store.scatter_(newest, qkv[:, :, :, -2:].contiguous().flatten(0, 1))
    known = store.gather(paddle.to_tensor(table.reshape(-1))).reshape([batch, width, heads, 2, dim])
    key, value = known.transpose([3, 0, 2, 1, 4]).unbind()  # [batch, key heads, width, dim]
    bias = window_bias(paddle.to_tensor(positions), paddle.arange(width)[None], window)
    return biased_attention(by_head(qkv)[0], key, value, bias)
