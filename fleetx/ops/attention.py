"""Causal self-attention, from qkv to [batch, length, heads x dim].

qkv is [batch, length, key heads, group + 2, dim]: each key head has its group of queries, then its
key, then its value. With a `window`, a query sees only so many keys, its own included.
`sinks` has a score for each query head, which joins its softmax but has no value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.dropout import DropoutMask, kernel_arguments
from fleetx.ops.gpu import to_device
from fleetx.ops.gpu.attention import fused_attention, kernel_for
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, tensor_of, with_copy
from fleetx.ops.stock_attention import (
    biased_attention,
    blockwise_attention,
    by_head,
    reference_attention,
)
from fleetx.ops.tree import Paths, Tree, repeated_tokens
from fleetx.spec.attention import LARGEST_FUSED_HEAD, QUERY_BLOCK

MaskOf = Callable[[np.ndarray], DropoutMask | None]  # for the tokens at [sequences, length]
Slots = NDArray[np.int64]


def causal_attention(
    qkv: Tensor | Operand,
    mask: DropoutMask | None,
    flash: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor | Operand:
    """`mask` has a row per sample, head and query. `flash` spares a GPU the matrix of scores."""
    if native.serves(tensor_of(qkv)):
        return _run_kernel(Operand.of(qkv), mask, None, window, sinks)
    qkv = tensor_of(qkv)
    is_plain = sinks is None and (not window or window >= qkv.shape[1])
    if kernel := flash and kernel_for(qkv, is_plain):
        return fused_attention(kernel, qkv, mask, window, sinks=sinks)
    # From three blocks on, skipping the future pays for computing the scores twice.
    is_large = qkv.shape[4] > LARGEST_FUSED_HEAD or qkv.shape[1] > 2 * QUERY_BLOCK
    if flash and gpu.holds(qkv) and is_large:
        return blockwise_attention(qkv, mask, window, sinks)
    return reference_attention(qkv, mask, window, sinks)


def packed_attention(
    qkv: Tensor | Operand,
    starts: np.ndarray,
    mask_of: MaskOf,
    flash: bool,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor | Operand:
    """For one row of sequences. Sequence i has the tokens from `starts[i]` to `starts[i + 1]`."""
    batch, length = qkv.shape[:2]
    if batch != 1:
        raise ValueError("the sequences do not divide the row")
    starts = checked_starts(starts, length)
    if native.serves(tensor_of(qkv)):
        mask = mask_of(np.arange(length)[None])
        return _run_kernel(Operand.of(qkv), mask, starts, window, sinks)
    qkv = tensor_of(qkv)
    if kernel := flash and kernel_for(qkv, is_plain=False):
        return fused_attention(kernel, qkv, mask_of(np.arange(length)[None]), window, starts, sinks)
    return reference_packed_attention(qkv, starts, mask_of, flash, window, sinks)


def tree_attention(
    qkv: Tensor | Operand,
    tree: Tree,
    flash: bool,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor | Operand:
    """For one row, in which a query sees its ancestors and itself. It has no dropout."""
    native.require_shape(tensor_of(qkv), 1, tree.size, *qkv.shape[2:])
    if native.serves(tensor_of(qkv)):
        return _run_kernel(Operand.of(qkv), None, tree.paths(window, in_pieces=True), window, sinks)
    qkv = tensor_of(qkv)
    # The fused op shows a key to one range of queries, and a window would leave one in each branch.
    if kernel := flash and tree.depth <= (window or tree.depth) and kernel_for(qkv, is_plain=False):
        return fused_attention(kernel, qkv, None, None, sinks=sinks, ends=tree.ends)
    return reference_tree_attention(qkv, tree.paths(window), flash, window, sinks)


def reference_tree_attention(
    qkv: Tensor, paths: Paths, flash: bool, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Each path is a sequence of its own."""
    apart = repeated_tokens(qkv, paths.tokens)
    mixed = packed_attention(apart, paths.starts, lambda _: None, flash, window, sinks)
    return tensor_of(mixed).squeeze(0).gather(to_device(paths.own_places)).unsqueeze(0)


def sequence_arguments(starts: np.ndarray | Paths | None, batch: int) -> tuple[Any, ...]:
    """For the kernels' `Sequences`, up to its length."""
    if isinstance(starts, Paths):
        return *starts, len(starts.own_starts) - 1
    return starts, None, None, batch if starts is None else len(starts) - 1


def checked_starts(starts: np.ndarray, tokens: int) -> np.ndarray:
    if starts[0] != 0 or starts[-1] != tokens or np.diff(starts).min() < 1:
        raise ValueError("the sequences do not divide the row")
    return np.ascontiguousarray(starts, np.int64)


def query_heads(qkv: Tensor | Operand) -> int:
    return qkv.shape[2] * (qkv.shape[3] - 2)


def reference_packed_attention(
    qkv: Tensor,
    starts: np.ndarray,
    mask_of: MaskOf,
    flash: bool,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Sequences of like length make a batch, so that padding at most doubles them."""
    lengths, outputs, tokens = np.diff(starts), [], []
    classes = np.log2(lengths).astype(int)
    for alike in (classes == size for size in np.unique(classes)):
        steps = np.arange(lengths[alike].max())
        is_real = steps < lengths[alike, None]
        index = starts[:-1][alike, None] + steps * is_real
        padded = qkv[0].gather(to_device(index.ravel())).unflatten(0, index.shape)
        mixed = tensor_of(causal_attention(padded, mask_of(index), flash, window, sinks))
        outputs.append(mixed.flatten(0, 1).gather(to_device(np.flatnonzero(is_real))))
        tokens.append(index[is_real])
    order = to_device(np.concatenate(tokens).argsort())
    return paddle.concat(outputs).gather(order).unsqueeze(0)


def _run_kernel(
    qkv: Operand,
    mask: DropoutMask | None,
    starts: np.ndarray | Paths | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor | Operand:
    (batch, length, key_heads, members, dim), heads = qkv.shape, query_heads(qkv)
    native.require_shape(sinks, heads)
    shape = *sequence_arguments(starts, batch), length, key_heads, members - 2, dim, window or 0
    settings = (*kernel_arguments(mask, batch * heads * length), *shape)
    copy = bfloat16.empty_copy(batch, length, heads * dim)
    return with_copy(_Attention.run(qkv.tensor, sinks, copy, qkv, settings), copy)


class _Attention(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        sinks: Tensor | None,
        copy: Tensor | None,
        operand: Operand,
        settings: tuple[Any, ...],
    ) -> Tensor:
        (batch, length, _, _, dim), heads = qkv.shape, query_heads(qkv)
        out, log_sums = native.empty(batch, length, heads * dim), native.empty(batch, heads, length)
        factors, ctx.settings = operand.factor(), settings
        native.call("attention_forward", factors, sinks, out, copy, log_sums, *ctx.settings)
        # A detached view, because saving the output itself would form a reference cycle.
        keep(
            ctx,
            [qkv, sinks, copy],
            factors,
            out.detach() if copy is None else copy,
            sinks,
            log_sums,
        )
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, out, sinks, log_sums), d_out = take_saved(ctx), d_out.contiguous()
        saved = qkv, out, bfloat16.holds(qkv), sinks, log_sums
        gradients = native.empty(*qkv.shape), native.empty_like(sinks)
        native.call("attention_backward", *saved, d_out, *gradients, *ctx.settings)
        return hand_back(ctx, *gradients, None)


class Pages(NamedTuple):
    """Where a pass's sequences lie in a store."""

    table: Slots  # row i starts with the slots of sequence i; the last ones are for its new tokens
    lengths: Slots  # with the new tokens
    # In a prefill there is one row, in which sequence i adds the tokens from starts[i] to the next.
    starts: Slots | None = None

    def require_within(self, store: Tensor) -> None:
        table, lengths = self.table, self.lengths
        has_slots = 0 <= table.min() <= table.max() < store.shape[0] and len(lengths) == len(table)
        if not (has_slots and 0 < lengths.min() <= lengths.max() <= table.shape[1]):
            raise ValueError("a slot lies outside the cache")


def window_bias(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """From their positions, each [batch or 1, tokens], the mask for `biased_attention`."""
    ages = paddle.subtract(queries.unsqueeze([1, 2, 4]), keys.unsqueeze([1, 2, 3]))
    is_unseen = paddle.logical_or(ages < 0, ages >= window) if window else ages < 0
    return is_unseen.astype("float32") * -1e30  # which 16 bits round to minus infinity


def cached_attention(
    qkv: Tensor, store: Tensor, pages: Pages, window: int | None, sinks: Tensor | None = None
) -> Tensor:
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
            return reference_cached_attention(qkv, store, table, lengths, window, sinks)
        spans = zip(qkv.split(counts.tolist(), 1), table[:, None], lengths[:, None], strict=True)
        parts = [reference_cached_attention(x, store, row, n, window, sinks) for x, row, n in spans]
        return paddle.concat(parts, 1)
    native.require_shape(store, store.shape[0], key_heads, 2, dim)
    native.require_shape(sinks, query_heads(qkv))
    pages.require_within(store)
    out = native.empty(batch, tokens, query_heads(qkv) * dim)
    rest = sinks, store, table, lengths, out, *table.shape, key_heads, members - 2, dim, window or 0
    if starts is None:
        native.call("cached_attention", qkv.contiguous(), *rest)
    else:
        native.call("prefill_attention", qkv.contiguous(), starts, *rest)
    return out


def reference_cached_attention(
    qkv: Tensor,
    store: Tensor,
    table: Slots,
    lengths: Slots,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, width), (_, heads, _, dim) = table.shape, store.shape
    positions = lengths[:, None] + np.arange(-qkv.shape[1], 0)
    newest = paddle.to_tensor(np.take_along_axis(table, positions, 1).ravel())
    store.scatter_(newest, qkv[:, :, :, -2:].contiguous().flatten(0, 1))
    known = store.gather(paddle.to_tensor(table.reshape(-1))).reshape([batch, width, heads, 2, dim])
    key, value = known.transpose([3, 0, 2, 1, 4]).unbind()  # [batch, key heads, width, dim]
    bias = window_bias(paddle.to_tensor(positions), paddle.arange(width)[None], window)
    return biased_attention(by_head(qkv)[0], key, value, bias, sinks=sinks)
