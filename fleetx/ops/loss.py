"""The output head, fused with what losses and scores need of its logits."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.frozen import BlockWeight, Frozen
from fleetx.ops.gpu import to_device
from fleetx.ops.gpu.loss import ChunkedHeadLoss
from fleetx.ops.linear import matmul, scale
from fleetx.ops.logits import VocabularyPart, head_logits, reference_cap, table_shape
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, gradient_target, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand

CHUNK_VALUES = 1 << 25  # the most logits that the kernel holds at once: 128 MiB
_KernelTable: TypeAlias = Tensor | PackedWeight
# Goes through the chunks, and yields each one's rows with their losses. If it is told to train, it
# has by then turned the logits into their gradient.
Criterion: TypeAlias = Callable[["ChunkedLogits", bool], Iterator[tuple[slice, np.ndarray]]]


def head_loss(
    x: Tensor | Operand, table: Tensor | Frozen, labels: np.ndarray, part: VocabularyPart
) -> Tensor:
    """The summed cross entropy of the logits `x table^T`. Negative labels do not count."""
    x, ids = Operand.of(x), labels.astype(np.int64).reshape(-1)
    hidden, training = x.tensor, paddle.is_grad_enabled()
    if takes_kernels(hidden, table):
        return HeadLoss.run(hidden, table, ids, part, training, ChunkedLogits.cross_entropies, 1)
    column = to_device(ids.reshape(-1, 1))
    if gpu.fuses("cross_entropy_with_softmax", hidden):
        own, counted = column - part.first, (column >= 0).astype("float32")
        values = table.dequantized() if isinstance(table, BlockWeight) else table
        return ChunkedHeadLoss.apply(
            hidden, values, own, counted, part, training, x.start_reduction
        )
    return reference_token_losses(hidden, table, column, part).sum()


def head_log_probs(
    hidden: Tensor, table: Tensor | Frozen, labels: np.ndarray, part: VocabularyPart
) -> Tensor:
    """[labels.size], under the logits `hidden table^T`. A negative label gets 0."""
    ids = labels.astype(np.int64).reshape(-1)
    if takes_kernels(hidden, table):
        trains_hidden = paddle.is_grad_enabled() and not hidden.stop_gradient
        op = _FrozenLogProbs if trains_hidden and table.stop_gradient else _LogProbs
        return op.run(hidden.flatten(0, -2), table, ids, part)
    return -reference_token_losses(hidden, table, to_device(ids), part).flatten()


def head_scores(
    hidden: Tensor, table: Tensor | Frozen, labels: np.ndarray, part: VocabularyPart
) -> tuple[np.ndarray, np.ndarray]:
    """Without a gradient: for each row, its label's log-probability and the likeliest token."""
    tokens = table_shape(table)[0]
    step, chunks = max(1, CHUNK_VALUES // tokens), []
    for start in range(0, len(labels), step):
        logits = head_logits(hidden[start : start + step], table, part.cap)
        if part.size < tokens:
            logits[:, part.size :] = -1e30
        statistics = _statistics if native.serves(hidden) else _reference_statistics
        own = statistics(logits, labels[start : start + step] - part.first, part.first)
        chunks.append(part.gather(own).numpy())
    tops, sums, picked, best = np.concatenate(chunks, 2, dtype=np.float64).transpose(1, 0, 2)
    likeliest = np.take_along_axis(best, tops.argmax(0)[None], 0)[0]
    return picked.sum(0) - log_sum_exp(tops, sums), likeliest.astype(np.int64)


def reference_token_losses(
    hidden: Tensor, table: Tensor | Frozen, labels: Tensor, part: VocabularyPart
) -> Tensor:
    if isinstance(table, Frozen):
        logits = table.matmul(hidden).flatten(0, -2)
    else:
        logits = paddle.matmul(hidden, table, transpose_y=True).flatten(0, -2)
    labels, tokens = labels.reshape([-1, 1]), table_shape(table)[0]
    with paddle.amp.auto_cast(enable=False):
        logits = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        # With a 1-D mask, the GPU's kernel would mask the rows of square logits.
        is_padding = paddle.arange(tokens).unsqueeze(0) >= part.size
        logits = reference_cap(logits, part.cap).masked_fill(is_padding, -1e30)
        column = (labels - part.first).clip(0, tokens - 1)
        held = (column + part.first == labels).astype(logits.dtype)
        target = logits.take_along_axis(column, 1, broadcast=False) * held
        # A CPU sums one value after the other, which in float32 would put 1% into the gradient.
        wide = "float64" if logits.place.is_cpu_place() else None
        top = logits.detach().max(1, keepdim=True)
        log_sum = top + (logits - top).exp().sum(1, wide, keepdim=True).log().astype(top.dtype)
        parts = part.gather(paddle.stack([log_sum, target]))
        losses = parts[:, 0].logsumexp(0) - parts[:, 1].sum(0)
        return losses * (labels >= 0).astype(losses.dtype)


class ChunkedLogits:
    """The logits of hidden[rows, width] for the kernels, one chunk of the rows at a time."""

    def __init__(
        self,
        hidden: Tensor,
        table: _KernelTable,
        labels: np.ndarray,
        part: VocabularyPart,
        rounds: bool,
        heads: int = 1,
    ) -> None:
        """So many `heads` hold a chunk at the same time."""
        tokens, width = table_shape(table)
        native.require_shape(hidden, labels.size, width)
        if part.size > tokens:
            raise ValueError(f"a table of {tokens} rows cannot hold {part.size} tokens")
        self._is_packed = isinstance(table, PackedWeight)  # to a matmul it is [width, tokens]
        self._hidden, self._table, self._labels = hidden, table, labels
        self.part, self._multiply = part, partial(matmul, rounds=rounds)
        # By the padded table, which is the same on all ranks that gather together.
        self.chunk_count = math.ceil(labels.size * tokens * heads / CHUNK_VALUES)
        self._step = math.ceil(labels.size / self.chunk_count)
        self.values = native.empty(self._step * part.size + 1)

    def __iter__(self) -> Iterator[slice]:
        """Computes the next chunk's logits, and yields its rows. The methods then work on those."""
        count, width = self._hidden.shape
        for start in range(0, count, self._step):
            rows = slice(start, min(start + self._step, count))
            self.chunk, self._own_labels = _rows(self._hidden, rows), self._labels[rows]
            sizes = rows.stop - start, self.part.size, width
            factors = self.chunk, self._table
            self._multiply(*factors, self.values, sizes, transpose_b=not self._is_packed)
            yield rows

    def cross_entropies(self, training: bool) -> Iterator[tuple[slice, np.ndarray]]:
        for rows in self:
            losses, log_sums = self.losses(own := self.exponentiate())
            if training:
                self.differentiate(own, log_sums, self._own_labels >= 0)
            yield rows, losses

    def exponentiate(self) -> Tensor:
        """Leaves exp(logit - largest). Returns each row's largest, sum and label's logit or 0."""
        labels, own = self._own_labels, native.empty(3, self._own_labels.size)
        targets = np.where(labels >= 0, labels - self.part.first, -1)
        arguments, sizes = (self.values, targets, own), (labels.size, self.part.size)
        self._slopes = np.ones(labels.size, np.float32)  # of the cap, at each label's logit
        if cap := self.part.cap:
            native.call("capped_softmax_statistics", *arguments, self._slopes, float(cap), *sizes)
        else:
            native.call("softmax_statistics", *arguments, *sizes)
        return own

    def losses(self, own: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """From what `exponentiate` gave: each row's loss, and its log-sum-exp over all ranks."""
        tops, sums, picked = self.part.gather(own).numpy().astype(np.float64).transpose(1, 0, 2)
        log_sums = log_sum_exp(tops, sums)
        with np.errstate(all="ignore"):
            return np.where(self._own_labels >= 0, log_sums - picked.sum(0), 0), log_sums

    def differentiate(self, own: Tensor, log_sums: np.ndarray, weights: np.ndarray) -> None:
        """Turns the exponentials into the gradient of the rows' weighted losses."""
        with np.errstate(all="ignore"):
            factors = np.stack([np.exp(own.numpy()[0] - log_sums), self._slopes]) * weights
            arguments = self._own_labels - self.part.first, factors.astype(np.float32)
        native.call("softmax_gradient", self.values, *arguments, len(weights), self.part.size)

    def write_hidden_gradient(self, out: Tensor) -> None:
        count, width = self.chunk.shape
        sizes = count, width, self.part.size
        self._multiply(self.values, self._table, out, sizes, transpose_b=self._is_packed)

    def write_table_gradient(self, chunk: Tensor, out: Tensor, add: bool) -> None:
        (count, width), size = chunk.shape, self.part.size
        if not add and size < out.shape[0]:
            out[size:].zero_()
        sizes = size, width, count
        self._multiply(self.values, chunk, out, sizes, transpose_a=True, accumulate=add)


class HeadLoss(KernelOp):
    """Takes each chunk's gradients while its logits exist, so backward only scales them.

    The last chunk's matmul for the table waits until then, and needs no buffer of its own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        table: _KernelTable,
        labels: np.ndarray,
        part: VocabularyPart,
        training: bool,
        criterion: Criterion,
        heads: int,
    ) -> Tensor:
        flat = hidden.detach().reshape(native.rows_and_width(hidden))
        logits, total = ChunkedLogits(flat, table, labels, part, bfloat16.is_on(), heads), 0.0
        d_hidden = native.empty(*hidden.shape) if training and not hidden.stop_gradient else None
        trains_table = training and not table.stop_gradient
        has_earlier = trains_table and logits.chunk_count > 1
        earlier = native.empty(*table_shape(table)) if has_earlier else None
        for rows, losses in criterion(logits, training):
            with np.errstate(all="ignore"):
                total += float(losses[labels[rows] >= 0].sum())
            if d_hidden is not None:
                logits.write_hidden_gradient(_rows(d_hidden, rows))
            if earlier is not None and rows.stop < labels.size:
                logits.write_table_gradient(logits.chunk, earlier, add=rows.start > 0)
        keep(ctx, [hidden, table])
        ctx.d_table = gradient_target(table)
        ctx.gradients = d_hidden, earlier, logits if trains_table else None
        return paddle.full([], total, paddle.float32)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, earlier, last), factor = ctx.gradients, d_total.item()
        del ctx.gradients

        def write_table(out: Tensor, accumulate: bool) -> None:
            if earlier is not None:
                scale(earlier, factor, out, accumulate)
            scaled = scale(last.chunk, factor, native.empty(*last.chunk.shape))
            last.write_table_gradient(scaled, out, add=accumulate or earlier is not None)

        if d_hidden is not None:
            scale(d_hidden, factor, d_hidden)
        d_table = None if last is None else ctx.d_table.write(write_table, spare=earlier)
        return hand_back(ctx, d_hidden, d_table)


class _LogProbs(KernelOp):
    """Each row's gradient has a factor of its own, so backward computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: _KernelTable, labels: np.ndarray, part: VocabularyPart
    ) -> Tensor:
        keep(ctx, [hidden, table], hidden, table)
        ctx.labels, ctx.part, ctx.rounds = labels, part, bfloat16.is_on()
        ctx.d_table, ctx.log_sums = gradient_target(table), np.empty(labels.size)
        logits = ChunkedLogits(hidden, table, labels, part, ctx.rounds)
        losses = np.empty(labels.size, np.float32)
        for rows in logits:
            losses[rows], ctx.log_sums[rows] = logits.losses(logits.exponentiate())
        return paddle.to_tensor(-losses)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, table), weights = take_saved(ctx), -dy.numpy() * (ctx.labels >= 0)
        d_hidden = native.empty(*hidden.shape) if ctx.wanted[0] else None

        def run(d_table: Tensor | None, accumulate: bool) -> None:
            logits = ChunkedLogits(hidden, table, ctx.labels, ctx.part, ctx.rounds)
            for rows in logits:
                logits.differentiate(logits.exponentiate(), ctx.log_sums[rows], weights[rows])
                if d_hidden is not None:
                    logits.write_hidden_gradient(_rows(d_hidden, rows))
                if d_table is not None:
                    logits.write_table_gradient(logits.chunk, d_table, accumulate or rows.start > 0)

        if ctx.wanted[1]:
            return hand_back(ctx, d_hidden, ctx.d_table.write(run))
        run(None, False)
        return hand_back(ctx, d_hidden, None)


class _FrozenLogProbs(KernelOp):
    """With a frozen table, forward takes each row's gradient, and backward only scales it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: _KernelTable, labels: np.ndarray, part: VocabularyPart
    ) -> Tensor:
        logits = ChunkedLogits(hidden, table, labels, part, bfloat16.is_on())
        losses, d_hidden = np.empty(labels.size, np.float32), native.empty(*hidden.shape)
        for rows, own in logits.cross_entropies(training=True):
            losses[rows] = own
            logits.write_hidden_gradient(_rows(d_hidden, rows))
        keep(ctx, [hidden, table], d_hidden)
        return paddle.to_tensor(-losses)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return hand_back(ctx, take_saved(ctx)[0] * -dy.unsqueeze(1), None)


def takes_kernels(hidden: Tensor, table: Tensor | Frozen) -> bool:
    return native.serves(hidden) and not isinstance(table, BlockWeight)


def _rows(x: Tensor, rows: slice) -> Tensor:
    is_all = rows.stop - rows.start == native.rows_and_width(x)[0]
    return x if is_all else x.flatten(0, -2)[rows]


def log_sum_exp(tops: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """From each rank's largest logits and its sums of exp(logit - largest), both [ranks, rows]."""
    with np.errstate(all="ignore"):  # a diverged model's NaN is the engine's to report
        top = tops.max(0)
        return top + np.log((sums * np.exp(tops - top)).sum(0))


def _reference_statistics(logits: Tensor, targets: np.ndarray, first: int) -> Tensor:
    """Each row's maximum, sum of exp(logit - maximum), target's logit or 0, and best token."""
    nearest = targets.clip(0, logits.shape[1] - 1)
    picked = logits.take_along_axis(paddle.to_tensor(nearest[:, None]), 1, broadcast=False)[:, 0]
    top, held = logits.max(1), paddle.to_tensor(nearest == targets).astype("float32")
    total = (logits - top.unsqueeze(1)).exp().sum(1, "float64")
    rows = top, total, picked * held, logits.argmax(1) + first
    return paddle.stack([row.astype("float32") for row in rows])


def _statistics(logits: Tensor, targets: np.ndarray, first: int) -> Tensor:
    own = np.empty((4, len(targets)), np.float32)
    own[3] = np.from_dlpack(logits).argmax(1) + first
    native.call("softmax_statistics", logits, targets, own, *logits.shape)
    return paddle.to_tensor(own)
