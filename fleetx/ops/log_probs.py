"""The output head fused with each label's log-probability, for losses other than cross entropy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import bfloat16, loss
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved
from fleetx.ops.gpu import to_device
from fleetx.ops.linear import matmul
from fleetx.ops.loss import VocabularyPart, reference_token_losses, softmax_losses
from fleetx.ops.runtime import native


def head_log_probs(
    hidden: Tensor, table: Tensor, labels: np.ndarray, part: VocabularyPart
) -> Tensor:
    """[labels.size], under the logits `hidden table^T`. A negative label gets 0."""
    ids = labels.astype(np.int64).reshape(-1)
    if native.serves(hidden):
        return _LogProbs.run(hidden.flatten(0, -2), table, ids, part)
    return -reference_token_losses(hidden, table, to_device(ids), part).flatten()


class _LogProbs(KernelOp):
    """Each row's gradient has a factor of its own, so backward computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: Tensor, labels: np.ndarray, part: VocabularyPart
    ) -> Tensor:
        native.require_shape(hidden, labels.size, table.shape[1])
        native.require_shape(table, max(part.size, table.shape[0]), table.shape[1])
        keep(ctx, [hidden, table], hidden, table)
        ctx.labels, ctx.part, ctx.d_table = labels, part, WeightGradient(table)
        ctx.matmul, ctx.log_sums = partial(matmul, rounds=bfloat16.is_on()), np.empty(labels.size)
        found = np.empty(labels.size, np.float32)
        for rows, logits in _logits(ctx, hidden, table):
            losses, ctx.log_sums[rows], _ = softmax_losses(logits, labels[rows], part)
            found[rows] = -losses
        return paddle.to_tensor(found)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, table), size = take_saved(ctx), ctx.part.size
        weights, width = -dy.numpy() * (ctx.labels >= 0), table.shape[1]
        d_hidden = native.empty(*hidden.shape) if ctx.wanted[0] else None

        def run(d_table: Tensor | None, accumulate: bool) -> None:
            for rows, logits in _logits(ctx, hidden, table):
                count, targets = len(weights[rows]), ctx.labels[rows] - ctx.part.first
                own = np.empty((3, count), np.float32)
                native.call("softmax_statistics", logits, targets, own, count, size)
                loss.softmax_gradient(
                    logits, targets, own[0] - ctx.log_sums[rows], weights[rows], size
                )
                if d_hidden is not None:
                    ctx.matmul(logits, table, d_hidden[rows], (count, width, size))
                if d_table is not None:
                    adds = accumulate or rows.start > 0
                    loss.table_gradient(ctx.matmul, logits, hidden[rows], size, d_table, adds)

        if ctx.wanted[1]:
            return hand_back(ctx, d_hidden, ctx.d_table.write(run))
        run(None, False)
        return hand_back(ctx, d_hidden, None)


def _logits(ctx: Any, hidden: Tensor, table: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A chunk of the rows at a time, in one buffer."""
    (count, width), size = hidden.shape, ctx.part.size
    step = loss.rows_per_chunk(count, table)
    logits = native.empty(step * size + 1)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        sizes = rows.stop - start, size, width
        yield rows, ctx.matmul(hidden[rows], table, logits, sizes, transpose_b=True)
