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
    """Where a pass's sequences lie in a store. The functions below explain the three."""

    table: Slots
    lengths: Slots
    starts: Slots | None  # None unless it is a prefill


def window_bias(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """From their positions, each [batch or 1, tokens], the mask for `biased_attention`."""
    ages = paddle.subtract(queries.unsqueeze([1, 2, 4]), keys.unsqueeze([1, 2, 3]))
    is_unseen = paddle.logical_or(ages < 0, ages >= window) if window else ages < 0
    return is_unseen.astype("float32") * -1e30  # which 16 bits round to minus infinity


def cached_attention(
    qkv: Tensor, store: Tensor, table: Slots, lengths: Slots, window: int | None = None
) -> Tensor:
    """qkv[batch, 1, key heads, group + 2, dim] to [batch, 1, heads x dim].

    `store` is [slots, key heads, 2, dim]. Row b of `table` starts with the slots of that
    sequence's `lengths[b]` tokens. The last of them receives the new key and value.
    """
    if not native.serves(qkv):
        return reference_cached_attention(qkv, store, table, lengths, window)
    native.require_shape(qkv, len(table), 1, *qkv.shape[2:])
    out, sizes = _result(qkv), (*_sizes(qkv, store, table, lengths), window or 0)
    native.call("cached_attention", qkv.contiguous(), store, table, lengths, out, *sizes)
    return out


def prefill_attention(
    qkv: Tensor, starts: Slots, store: Tensor, table: Slots, lengths: Slots, window: int | None
) -> Tensor:
    """The same for one row, in which sequence i adds the tokens from `starts[i]` to the next."""
    counts = np.diff(starts)
    if (
        qkv.shape[:2] != [1, starts[-1]]
        or starts[0]
        or not ((counts > 0) & (counts <= lengths)).all()
    ):
        raise ValueError("the sequences do not divide the row")
    if not native.serves(qkv):
        spans = zip(qkv.split(counts.tolist(), 1), table, lengths, strict=True)
        parts = [
            reference_cached_attention(x, store, row[None], n[None], window) for x, row, n in spans
        ]
        return paddle.concat(parts, 1)
    out, sizes = _result(qkv), (*_sizes(qkv, store, table, lengths), window or 0)
    native.call("prefill_attention", qkv.contiguous(), starts, store, table, lengths, out, *sizes)
    return out


def _result(qkv: Tensor) -> Tensor:
    return native.empty(*qkv.shape[:2], query_heads(qkv) * qkv.shape[4])


def _sizes(qkv: Tensor, store: Tensor, table: Slots, lengths: Slots) -> tuple[int, ...]:
    (batch, width), (key_heads, members, dim) = table.shape, qkv.shape[2:]
    native.require_shape(store, slots := store.shape[0], key_heads, 2, dim)
    has_slots = 0 <= table.min() <= table.max() < slots and len(lengths) == batch
    if not (has_slots and 0 < lengths.min() <= lengths.max() <= width):
        raise ValueError("a slot lies outside the cache")
    return batch, width, key_heads, members - 2, dim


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
