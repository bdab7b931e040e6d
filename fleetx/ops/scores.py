"""The output head where no gradient is wanted: logits, and the scores of given labels."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops.linear import matmul
from fleetx.ops.loss import CHUNK_VALUES, VocabularyPart, log_sum_exp
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import native

Ids = NDArray[np.int64]


def head_logits(hidden: Tensor, table: Tensor | PackedWeight) -> Tensor:
    """hidden[rows, width] table^T, in float32."""
    if isinstance(table, PackedWeight):
        return table.matmul(hidden)
    if not native.serves(hidden):
        return paddle.matmul(hidden, table, transpose_y=True).astype("float32")
    (rows, width), size = hidden.shape, table.shape[0]
    native.require_shape(table, size, width)
    out = native.empty(rows, size)
    return matmul(hidden.contiguous(), table, out, (rows, size, width), transpose_b=True)


def head_scores(
    hidden: Tensor, table: Tensor | PackedWeight, labels: Ids, part: VocabularyPart
) -> tuple[NDArray[np.float64], Ids]:
    """For each row, its label's log-probability and the likeliest token."""
    tokens = table.outputs if isinstance(table, PackedWeight) else table.shape[0]
    step, chunks = max(1, CHUNK_VALUES // tokens), []
    for start in range(0, len(labels), step):
        logits = head_logits(hidden[start : start + step], table)
        if part.size < tokens:
            logits[:, part.size :] = -1e30
        statistics = _statistics if native.serves(hidden) else _reference_statistics
        own = statistics(logits, labels[start : start + step] - part.first, part.first)
        chunks.append(part.gather(own).numpy())
    tops, sums, picked, best = np.concatenate(chunks, 2, dtype=np.float64).transpose(1, 0, 2)
    likeliest = np.take_along_axis(best, tops.argmax(0)[None], 0)[0]
    return picked.sum(0) - log_sum_exp(tops, sums), likeliest.astype(np.int64)


def _reference_statistics(logits: Tensor, targets: Ids, first: int) -> Tensor:
    """Each row's maximum, sum of exp(logit - maximum), target's logit or 0, and best token."""
    nearest = targets.clip(0, logits.shape[1] - 1)
    picked = logits.take_along_axis(paddle.to_tensor(nearest[:, None]), 1, broadcast=False)[:, 0]
    top, held = logits.max(1), paddle.to_tensor(nearest == targets).astype("float32")
    total = (logits - top.unsqueeze(1)).exp().sum(1, "float64")
    rows = top, total, picked * held, logits.argmax(1) + first
    return paddle.stack([row.astype("float32") for row in rows])


def _statistics(logits: Tensor, targets: Ids, first: int) -> Tensor:
    own = np.empty((4, len(targets)), np.float32)
    own[3] = np.from_dlpack(logits).argmax(1) + first
    native.call("softmax_statistics", logits, targets, own, *logits.shape)
    return paddle.to_tensor(own)
