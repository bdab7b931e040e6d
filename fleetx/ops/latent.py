"""The ops of latent attention, in which all heads' keys end in the same channels.

Training attends to keys and values that were expanded from each token's latent. Decoding attends to
the latents themselves, since `per_head_matmul` can move the expansion to the queries and results.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops.attention import (
    MaskOf,
    Pages,
    causal_attention,
    checked_starts,
    packed_attention,
    sequence_arguments,
    tree_attention,
    window_bias,
)
from fleetx.ops.dropout import DropoutMask, kernel_arguments
from fleetx.ops.frozen import BlockWeight, Frozen
from fleetx.ops.linear import shape_of
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, tensor_of, with_copy
from fleetx.ops.stock_attention import biased_attention
from fleetx.ops.tree import Paths, Tree


class ExpandedHeads(NamedTuple):
    queries: Tensor  # [batch, length, heads, own + shared]
    expanded: Tensor  # [batch, length, heads, own + value size]: a head's key and its value
    key: Tensor  # [batch, length, shared]
    scale: float  # of the scores

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of a key's own channels, of its shared ones, and of a value."""
        own = self.queries.shape[3] - self.key.shape[2]
        return own, self.key.shape[2], self.expanded.shape[3] - own


def latent_attention(
    heads: ExpandedHeads, mask: DropoutMask | None, flash: bool = True
) -> Tensor | Operand:
    """[batch, length, heads x value size]. In decoding, one row may lack its first queries."""
    if native.serves(heads.queries):
        return _run_kernel(heads, mask, None)
    past = heads.key.shape[1] - heads.queries.shape[1]
    if past:
        absent = paddle.zeros([1, past, *heads.queries.shape[2:]], heads.queries.dtype)
        heads = heads._replace(queries=paddle.concat([absent, heads.queries], 1))
    mixed = _without_padding(causal_attention(_as_qkv(heads), mask, flash), heads)
    return mixed[:, past:] if past else mixed


def packed_latent_attention(
    heads: ExpandedHeads, starts: np.ndarray, mask_of: MaskOf, flash: bool
) -> Tensor | Operand:
    """Sequence i has the tokens from `starts[i]` to `starts[i + 1]`, counted through the batch."""
    batch, length = heads.queries.shape[:2]
    if native.serves(heads.queries):
        mask = mask_of(np.arange(batch * length)[None])
        return _run_kernel(heads, mask, checked_starts(starts, batch * length))
    mixed = packed_attention(_as_qkv(heads).flatten(0, 1).unsqueeze(0), starts, mask_of, flash)
    return _without_padding(mixed, heads).reshape([batch, length, -1])


def tree_latent_attention(heads: ExpandedHeads, tree: Tree, flash: bool) -> Tensor | Operand:
    """For one row, in which a query sees its ancestors and itself."""
    native.require_shape(heads.queries, 1, tree.size, *heads.queries.shape[2:])
    if native.serves(heads.queries):
        return _run_kernel(heads, None, tree.paths(None, in_pieces=True))
    return _without_padding(tree_attention(_as_qkv(heads), tree, flash), heads)


def _as_qkv(heads: ExpandedHeads) -> Tensor:
    """The reference is plain attention. Its fused ops want one size, which 8 divides."""
    (queries, expanded, key, scale), (own, shared, value_size) = heads, heads.sizes
    size, leading = -(-max(own + shared, value_size) // 8) * 8, queries.shape[:3]

    def padding(filled: int) -> list[Tensor]:
        return [paddle.zeros([*leading, size - filled], queries.dtype)] if filled < size else []

    keys, values = expanded.split([own, value_size], 3)
    shared_keys = key.astype(queries.dtype).unsqueeze(2).expand([*leading, shared])
    parts = [queries * (scale * math.sqrt(size)), *padding(own + shared)]
    parts += [keys, shared_keys, *padding(own + shared), values, *padding(value_size)]
    return paddle.concat(parts, 3).reshape([*leading, 3, size])


def _without_padding(mixed: Tensor | Operand, heads: ExpandedHeads) -> Tensor:
    by_head = tensor_of(mixed).reshape([0, 0, heads.queries.shape[2], -1])
    return by_head[..., : heads.sizes[2]].contiguous().flatten(2)


def _run_kernel(
    heads: ExpandedHeads, mask: DropoutMask | None, starts: np.ndarray | Paths | None
) -> Tensor | Operand:
    (queries, expanded, key, scale), (own, shared, value_size) = heads, heads.sizes
    (batch, length, count, _), keys = queries.shape, key.shape[1]
    native.require_shape(expanded, batch, keys, count, own + value_size)
    native.require_shape(key, batch, keys, shared)
    is_decoding = batch == 1 and starts is None and mask is None and queries.stop_gradient
    if keys < length or (keys > length and not is_decoding):
        raise ValueError(f"{length} queries met {keys} keys")
    sequences = *sequence_arguments(starts, batch), keys if starts is None else batch * keys
    dropout = kernel_arguments(mask, batch * count * length)
    settings = *dropout, float(scale), *sequences, count, own, shared, value_size
    copy = bfloat16.empty_copy(batch, length, count * value_size)
    return with_copy(_LatentAttention.run(queries, expanded, key, copy, settings), copy)


class _LatentAttention(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        expanded: Tensor,
        key: Tensor,
        copy: Tensor | None,
        settings: tuple[Any, ...],
    ) -> Tensor:
        (batch, length, heads, _), keys, ctx.settings = queries.shape, key.shape[1], settings
        out = native.empty(batch, length, heads * settings[-1])
        log_sums = native.empty(batch, heads, keys)
        factors = [bfloat16.rounded(x) for x in (queries, expanded, key)]
        native.call(
            "latent_attention_forward", *factors, out, copy, log_sums, keys - length, *settings
        )
        result = out.detach() if copy is None else copy  # the output itself would form a cycle
        keep(ctx, [queries, expanded, key, copy], *factors, result, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, out, log_sums), d_out = take_saved(ctx), d_out.contiguous()
        saved = *inputs, out, bfloat16.holds(out), log_sums
        gradients = [native.empty_like(x) for x in inputs]
        native.call("latent_attention_backward", *saved, d_out, *gradients, *ctx.settings)
        return hand_back(ctx, *gradients, None)


def attend_to_states(
    queries: Tensor, states: Tensor, bias: Tensor, rank: int, scale: float
) -> Tensor:
    """In stock ops, from queries[batch, tokens, heads, dim] to [batch, tokens, heads, rank].

    states[batch, 1, keys, dim] are all heads' keys, and their first `rank` channels the values.
    """
    heads, dim = queries.shape[2:]
    grouped = (queries * (scale * math.sqrt(dim))).transpose([0, 2, 1, 3]).unsqueeze(1)
    # Mixing all channels costs less than a copy of the values would.
    return biased_attention(grouped, states, states, bias).reshape([0, 0, heads, dim])[..., :rank]


def cached_latent_attention(
    queries: Tensor, new: Tensor, store: Tensor, pages: Pages, rank: int, scale: float
) -> Tensor:
    """The same for one token per sequence. store[slots, 1, 1, dim] gets the `new` states."""
    (batch, width), (_, _, heads, dim) = pages.table.shape, queries.shape
    native.require_shape(queries, batch, 1, heads, dim)
    native.require_shape(new, batch, 1, dim)
    native.require_shape(store, store.shape[0], 1, 1, dim)
    pages.require_within(store)
    if native.serves(queries):
        out = native.empty(batch, 1, heads, rank)
        arrays = queries.contiguous(), new.contiguous(), store, pages.table, pages.lengths, out
        sizes = batch, width, heads, dim, rank
        native.call("cached_latent_attention", *arrays, float(scale), *sizes)
        return out
    positions = pages.lengths[:, None] - 1
    newest = np.take_along_axis(pages.table, positions, 1).ravel()
    store.scatter_(paddle.to_tensor(newest), new.unsqueeze(1))
    states = store.gather(paddle.to_tensor(pages.table.ravel())).reshape([batch, 1, width, dim])
    bias = window_bias(paddle.to_tensor(positions), paddle.arange(width)[None], None)
    return attend_to_states(queries, states, bias, rank, scale)


def per_head_matmul(x: Tensor, weight: Tensor | Frozen, columns: range, transposed: bool) -> Tensor:
    """Each head of x[batch, tokens, heads, :] times its `columns` of weight[inputs, heads x size].

    The kernels have no gradient.
    """
    if isinstance(weight, BlockWeight):
        return reference_per_head_matmul(x, weight.dequantized().T, columns, transposed)
    if not (isinstance(weight, PackedWeight) or native.serves(x)):
        return reference_per_head_matmul(x, weight, columns, transposed)
    (batch, tokens, heads, _), x = x.shape, x.contiguous()
    inputs, outputs = shape_of(weight)
    if outputs % heads or not 0 <= columns.start < columns.stop <= outputs // heads:
        raise ValueError(f"{heads} heads of {outputs} outputs lack the columns of {columns}")
    depth, width = (len(columns), inputs) if transposed else (inputs, len(columns))
    native.require_shape(x, batch, tokens, heads, depth)
    y = native.empty(batch, tokens, heads, width)
    sizes = batch * tokens, inputs, heads, outputs // heads, columns.start, len(columns), transposed
    if isinstance(weight, PackedWeight):
        weight.call("packed_per_head_matmul", x, y, *sizes)
    else:
        native.call("per_head_matmul", x, weight, bfloat16.holds(weight), y, *sizes)
    return y


def reference_per_head_matmul(
    x: Tensor, weight: Tensor, columns: range, transposed: bool
) -> Tensor:
    _, tokens, heads, _ = x.shape
    by_head = weight.reshape([weight.shape[0], heads, -1]).transpose([1, 0, 2])
    rows = x.flatten(0, 1).transpose([1, 0, 2])
    y = paddle.matmul(rows, by_head[:, :, columns.start : columns.stop], transpose_y=transposed)
    tokens = paddle.shape(x)[1] if tokens < 0 else tokens  # unknown in a static graph
    return y.transpose([1, 0, 2]).reshape([-1, tokens, heads, y.shape[2]])
