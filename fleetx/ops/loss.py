"""The output head fused with its cross entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import bfloat16, gpu
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep
from fleetx.ops.gpu import to_device
from fleetx.ops.gpu.loss import ChunkedHeadLoss
from fleetx.ops.linear import matmul, scale
from fleetx.ops.operand import Operand
from fleetx.ops.runtime import native

CHUNK_VALUES = 1 << 25  # the most logits that the kernel holds at once: 128 MiB


def _alone(values: Tensor) -> Tensor:
    return values.unsqueeze(0)


@dataclass(frozen=True)
class VocabularyPart:
    """The first `size` rows of the table are the tokens from `first` on; the rest is padding."""

    size: int
    first: int = 0
    # Stacks a tensor from each of the ranks that divide the vocabulary.
    gather: Callable[[Tensor], Tensor] = _alone


def head_loss(
    x: Tensor | Operand, table: Tensor, labels: np.ndarray, part: VocabularyPart
) -> Tensor:
    """The summed cross entropy of the logits `x table^T`. Negative labels do not count."""
    x, ids = Operand.of(x), labels.astype(np.int64).reshape(-1)
    hidden, training = x.tensor, paddle.is_grad_enabled()
    if native.serves(hidden):
        return _HeadLoss.run(hidden, table, ids, part, training)
    column = to_device(ids.reshape(-1, 1))
    if gpu.fuses("cross_entropy_with_softmax", hidden):
        own, counted = column - part.first, (column >= 0).astype("float32")
        return ChunkedHeadLoss.apply(
            hidden, table, own, counted, part.size, part.gather, training, x.start_reduction
        )
    return reference_head_loss(hidden, table, column, part)


def reference_head_loss(
    hidden: Tensor, table: Tensor, labels: Tensor, part: VocabularyPart
) -> Tensor:
    return reference_token_losses(hidden, table, labels, part).sum()


def reference_token_losses(
    hidden: Tensor, table: Tensor, labels: Tensor, part: VocabularyPart
) -> Tensor:
    logits = paddle.matmul(hidden, table, transpose_y=True).flatten(0, -2)
    labels = labels.reshape([-1, 1])
    with paddle.amp.auto_cast(enable=False):
        logits = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        # With a 1-D mask, the GPU's kernel would mask the rows of square logits.
        is_padding = paddle.arange(table.shape[0]).unsqueeze(0) >= part.size
        logits = logits.masked_fill(is_padding, -1e30)
        column = (labels - part.first).clip(0, table.shape[0] - 1)
        held = (column + part.first == labels).astype(logits.dtype)
        target = logits.take_along_axis(column, 1, broadcast=False) * held
        # A CPU sums one value after the other, which in float32 would put 1% into the gradient.
        wide = "float64" if logits.place.is_cpu_place() else None
        top = logits.detach().max(1, keepdim=True)
        log_sum = top + (logits - top).exp().sum(1, wide, keepdim=True).log().astype(top.dtype)
        parts = part.gather(paddle.stack([log_sum, target]))
        losses = parts[:, 0].logsumexp(0) - parts[:, 1].sum(0)
        return losses * (labels >= 0).astype(losses.dtype)


class _HeadLoss(KernelOp):
    """Takes each chunk's gradients while its logits exist, so backward only scales them.

    The last chunk's matmul for the table waits until then, and needs no buffer of its own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        table: Tensor,
        labels: np.ndarray,
        part: VocabularyPart,
        training: bool,
    ) -> Tensor:
        (rows, width), size = native.rows_and_width(hidden), part.size
        flat = hidden.detach().reshape([rows, width])
        native.require_shape(flat, labels.size, table.shape[1])
        native.require_shape(table, max(size, table.shape[0]), width)
        step = rows_per_chunk(rows, table)
        logits = native.empty(step * size + 1)
        d_hidden = native.empty(*hidden.shape) if training and not hidden.stop_gradient else None
        ctx.d_table, ctx.size = WeightGradient(table), size
        trains_table = training and not table.stop_gradient
        earlier = native.empty(*table.shape) if trains_table and step < rows else None

        total, ctx.matmul = 0.0, partial(matmul, rounds=bfloat16.is_on())
        for start in range(0, rows, step):
            count = min(step, rows - start)
            chunk = _rows(flat, start, count)
            ctx.matmul(chunk, table, logits, (count, size, width), transpose_b=True)
            total += _loss_in_place(logits, labels[start : start + count], part, training)
            if d_hidden is not None:
                ctx.matmul(logits, table, _rows(d_hidden, start, count), (count, width, size))
            if earlier is not None and start + count < rows:
                table_gradient(ctx.matmul, logits, chunk, size, earlier, start > 0)

        keep(ctx, [hidden, table])
        ctx.gradients = d_hidden, earlier, logits if trains_table else None, chunk
        return paddle.full([], total, paddle.float32)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden, earlier, d_logits, chunk), factor = ctx.gradients, d_total.item()
        del ctx.gradients

        def write_table(out: Tensor, accumulate: bool) -> None:
            if earlier is not None:
                scale(earlier, factor, out, accumulate)
            scaled = scale(chunk, factor, native.empty(*chunk.shape))
            adds = accumulate or earlier is not None
            table_gradient(ctx.matmul, d_logits, scaled, ctx.size, out, adds)

        if d_hidden is not None:
            scale(d_hidden, factor, d_hidden)
        d_table = None if d_logits is None else ctx.d_table.write(write_table, spare=earlier)
        return hand_back(ctx, d_hidden, d_table)


def _rows(x: Tensor, start: int, count: int) -> Tensor:
    return x if count == native.rows_and_width(x)[0] else x.flatten(0, -2)[start : start + count]


def rows_per_chunk(rows: int, table: Tensor) -> int:
    """By the padded table, which is the same on all ranks that gather together."""
    return -(-rows // -(-rows * table.shape[0] // CHUNK_VALUES))


def table_gradient(
    multiply: Callable[..., Tensor],
    d_logits: Tensor,
    chunk: Tensor,
    size: int,
    out: Tensor,
    add: bool,
) -> None:
    if not add and size < out.shape[0]:
        out[size:].zero_()
    count, width = chunk.shape
    multiply(d_logits, chunk, out, (size, width, count), transpose_a=True, accumulate=add)


def log_sum_exp(tops: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """From each rank's largest logits and its sums of exp(logit - largest), both [ranks, rows]."""
    with np.errstate(all="ignore"):  # a diverged model's NaN is the engine's to report
        top = tops.max(0)
        return top + np.log((sums * np.exp(tops - top)).sum(0))


def softmax_losses(
    logits: Tensor, labels: np.ndarray, part: VocabularyPart
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's loss, its log-sum-exp over all ranks, and this rank's largest logit.

    It leaves exp(logit - largest) in `logits`.
    """
    own, targets = native.empty(3, labels.size), np.where(labels >= 0, labels - part.first, -1)
    native.call("softmax_statistics", logits, targets, own, labels.size, part.size)
    tops, sums, picked = part.gather(own).numpy().astype(np.float64).transpose(1, 0, 2)
    log_sum = log_sum_exp(tops, sums)
    with np.errstate(all="ignore"):
        return np.where(labels >= 0, log_sum - picked.sum(0), 0), log_sum, own.numpy()[0]


def softmax_gradient(
    exponentials: Tensor, targets: np.ndarray, shifts: np.ndarray, weights: np.ndarray, size: int
) -> None:
    """Turns them into the gradient of the rows' weighted losses. `shifts` make them a softmax."""
    with np.errstate(all="ignore"):
        factors = np.stack([np.exp(shifts) * weights, weights]).astype(np.float32)
    native.call("softmax_gradient", exponentials, targets, factors, len(targets), size)


def _loss_in_place(logits: Tensor, labels: np.ndarray, part: VocabularyPart, grad: bool) -> float:
    """Returns a chunk's summed loss and, if `grad`, leaves its gradient in `logits`."""
    losses, log_sum, tops = softmax_losses(logits, labels, part)
    with np.errstate(all="ignore"):
        if grad:
            softmax_gradient(logits, labels - part.first, tops - log_sum, labels >= 0, part.size)
        return float(losses[labels >= 0].sum())
