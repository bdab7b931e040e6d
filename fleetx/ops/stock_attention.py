"""Attention in stock ops: the reference, and a GPU's form of it where no fused op serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops.dropout import DropoutMask
from fleetx.ops.runtime.differentiable import hand_back, keep, take_saved
from fleetx.spec.attention import QUERY_BLOCK


def by_head(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [batch, key heads, group, length, dim], and keys and values without the group."""
    parts = qkv.transpose([0, 2, 3, 1, 4]).split([qkv.shape[3] - 2, 1, 1], axis=2)
    return parts[0], parts[1].squeeze(2), parts[2].squeeze(2)


def reference_attention(
    qkv: Tensor, mask: DropoutMask | None, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    never = paddle.full([qkv.shape[1]] * 2, float("-inf"), qkv.dtype)  # [queries, keys]
    unseen = never.triu(1) + never.tril(-window) if window else never.triu(1)
    return biased_attention(*by_head(qkv), unseen, mask, sinks)


def biased_attention(
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: "DropoutMask | _StockDropout | None" = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """In stock ops, for what `by_head` gives. `bias` is added to the scores, which are
    [batch, key heads, group, queries, keys]."""
    group, dim = queries.shape[2], queries.shape[4]

    def times(x: Tensor, y: Tensor, transpose_y: bool) -> Tensor:
        """A group's rows share one matmul, so no key or value is repeated."""
        rows = paddle.matmul(x.flatten(2, 3), y, transpose_y=transpose_y)
        return paddle.stack(rows.split(group, axis=2), 2) if group > 1 else rows.unsqueeze(2)

    scores = times(queries * dim**-0.5, key, True)
    scores = scores + bias.astype(scores.dtype)
    weights = F.softmax(scores) if sinks is None else _softmax_with_sinks(scores, sinks, group)
    weights = weights if mask is None else mask.apply(weights)
    return times(weights, value, False).transpose([0, 3, 1, 2, 4]).flatten(2)


def _softmax_with_sinks(scores: Tensor, sinks: Tensor, group: int) -> Tensor:
    zeros = scores[..., :1].detach().astype("float32").clip(0, 0)  # zeros_like warns in a graph
    column = (zeros + sinks.astype("float32").reshape([-1, group, 1, 1])).astype(scores.dtype)
    return F.softmax(paddle.concat([scores, column], 4))[..., :-1]


def blockwise_attention(
    qkv: Tensor, mask: DropoutMask | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    """A block of queries at a time, with only the keys that it sees. Backward computes it again.

    So the scores take memory in proportion to the length, and only while their layer runs.
    """
    return _Blockwise.apply(*by_head(qkv), sinks, _Blocks(qkv.shape[1], window, mask))


@dataclass(frozen=True)
class _StockDropout:
    """Each call draws on from the generator's state."""

    probability: float

    def apply(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability)


@dataclass(frozen=True)
class _Blocks:
    length: int
    window: int | None
    mask: DropoutMask | None

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """The queries and the keys of each. Every pass through them has the same dropout."""
        if self.mask is not None:
            self.mask.seed_stock_dropout()
        for start in range(0, self.length, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, self.length)
            first = max(start + 1 - self.window, 0) if self.window else 0
            yield slice(start, stop), slice(first, stop)

    def attend(self, parts: list[Tensor], sinks: Tensor | None) -> Tensor:
        queries, key, value = parts
        rows, columns = queries.shape[3], key.shape[2]
        never, past = paddle.full([rows, columns], float("-inf"), key.dtype), columns - rows
        unseen = never.triu(past + 1)
        unseen = unseen + never.tril(past - self.window) if self.window else unseen
        dropout = None if self.mask is None else _StockDropout(self.mask.probability)
        with paddle.amp.auto_cast(enable=False):
            return biased_attention(queries, key, value, unseen, dropout, sinks)


class _Blockwise(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: _Blocks
    ) -> Tensor:
        ctx.blocks, inputs = blocks, [queries, key, value, sinks]
        keep(ctx, inputs, *inputs)
        results = [blocks.attend(_parts(queries, key, value, *x), sinks) for x in blocks]
        return paddle.concat(results, 1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value, sinks = take_saved(ctx)
        # A key has a term from many blocks, which 16 bits would round each time.
        d_key, d_value = (paddle.zeros(x.shape, "float32") for x in (key, value))
        d_queries, d_sinks = [], []
        for rows, columns in ctx.blocks:
            parts = [x.detach() for x in _parts(queries, key, value, rows, columns)]
            parts += [] if sinks is None else [sinks.detach()]
            for part in parts:
                part.stop_gradient = False
            with paddle.enable_grad():
                out = ctx.blocks.attend(parts[:3], None if sinks is None else parts[3])
            terms = paddle.grad([out], parts, [d_out[:, rows].contiguous()])
            d_queries.append(terms[0])
            d_key[:, :, columns] += terms[1].astype("float32")
            d_value[:, :, columns] += terms[2].astype("float32")
            d_sinks += terms[3:]
        gradients = paddle.concat(d_queries, 3), d_key.astype(key.dtype), d_value.astype(key.dtype)
        return hand_back(ctx, *gradients, paddle.add_n(d_sinks) if d_sinks else None)


def _parts(
    queries: Tensor, key: Tensor, value: Tensor, rows: slice, columns: slice
) -> list[Tensor]:
    parts = queries[:, :, :, rows], key[:, :, columns], value[:, :, columns]
    return [part.contiguous() for part in parts]
