"""The KL divergence between a student's and a teacher's next tokens, fused with both heads."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.frozen import Frozen
from fleetx.ops.gpu import to_device
from fleetx.ops.gpu.divergence import ChunkedHeadDivergence, dequantized
from fleetx.ops.logits import Divergence, Head, reference_cap, table_shape
from fleetx.ops.loss import ChunkedLogits, HeadLoss, log_sum_exp, takes_kernels
from fleetx.ops.runtime import bfloat16, native


class DivergenceSums(NamedTuple):
    """Over the rows. Only the loss has a gradient."""

    loss: Tensor
    divergence: Tensor  # times the temperature's square
    cross_entropy: Tensor


def head_divergence(
    student: Head, teacher: Head, labels: np.ndarray, label_weights: np.ndarray, how: Divergence
) -> DivergenceSums:
    """A row's loss is (1 - w) divergence + w cross entropy. A negative label's does not count.

    The teacher's table is divided and padded as the student's, but may have fewer tokens. The
    divergence is then between the softmaxes over those.
    """
    ours, theirs = student.part, teacher.part
    is_alike = table_shape(student.table)[0] == table_shape(teacher.table)[0]
    if not is_alike or theirs.first != ours.first or theirs.size > ours.size:
        raise ValueError("the teacher's vocabulary is not divided as the student's")
    ids, training = labels.astype(np.int64), paddle.is_grad_enabled()
    weights = np.stack([1 - label_weights, label_weights]) * (ids >= 0)
    if all(takes_kernels(x.hidden, x.table) for x in (student, teacher)):
        sums = np.zeros(2)
        criterion = partial(_criterion, teacher, ids, weights, how, sums)
        loss = HeadLoss.run(student.hidden, student.table, ids, ours, training, criterion, 2)
        return DivergenceSums(loss, *paddle.to_tensor(sums))
    column, factors = to_device(ids[:, None]), to_device(weights.T.astype(np.float32, order="C"))
    if gpu.holds(student.hidden):
        table = dequantized(student.table)
        given = column, factors, ours, teacher, how, training
        loss, terms = ChunkedHeadDivergence.apply(student.hidden, table, *given)
        return DivergenceSums(loss, *terms)
    terms = reference_divergences(student, teacher, column, how)
    loss = (terms * factors.astype(terms.dtype)).sum().astype(student.hidden.dtype)
    return DivergenceSums(loss, *terms.detach().sum(0))


def reference_divergences(student: Head, teacher: Head, labels: Tensor, how: Divergence) -> Tensor:
    """[rows, 2]: the divergence times the temperature's square, and the cross entropy."""
    logits, part = _reference_logits(student), student.part
    others = _reference_logits(teacher).detach()
    columns = paddle.arange(logits.shape[1]).unsqueeze(0)
    is_target = (columns + part.first == labels).astype(logits.dtype)

    def log_softmax(x: Tensor, size: int) -> Tensor:
        x = x.masked_fill(columns >= size, -1e30)
        top = part.gather(x.detach().max(1, keepdim=True)).max(0)
        own = (x - top).exp().sum(1)
        # Each rank uses the sum for other tokens, so its gradient is the sum of theirs.
        return x - top - part.add_up(own).log().unsqueeze(1)

    q, p = (log_softmax(x / how.temperature, teacher.part.size) for x in (logits, others))
    kl = (q.exp() * (q - p) if how.is_reverse else p.exp() * (p - q)).sum(1)
    picked = (log_softmax(logits, part.size) * is_target).sum(1)
    terms = part.gather(paddle.stack([kl * how.temperature**2, -picked], 1)).sum(0)
    return terms * (labels >= 0).astype(terms.dtype)


def _reference_logits(head: Head) -> Tensor:
    if isinstance(head.table, Frozen):
        logits = head.table.matmul(head.hidden)
    else:
        logits = paddle.matmul(head.hidden, head.table, transpose_y=True)
    # A CPU sums one value after the other, which float32 would not bear.
    return reference_cap(logits.astype("float64"), head.part.cap)


def _criterion(
    teacher: Head,
    labels: np.ndarray,
    weights: np.ndarray,
    how: Divergence,
    sums: np.ndarray,
    logits: ChunkedLogits,
    training: bool,
) -> Iterator[tuple[slice, np.ndarray]]:
    """`HeadLoss`'s criterion. It adds the divergences and the cross entropies to `sums`."""
    hidden, part, temperature = teacher.hidden.contiguous(), logits.part, float(how.temperature)
    others = ChunkedLogits(hidden, teacher.table, labels, teacher.part, bfloat16.is_on(), 2)
    for rows, _ in zip(logits, others, strict=True):
        count = rows.stop - rows.start
        for x in (x for x in (logits, others) if x.part.cap):
            native.call("soft_cap", x.values, float(x.part.cap or 0), count * x.part.size)
        targets = np.where(labels[rows] >= 0, labels[rows] - part.first, -1)
        arguments = logits.values, others.values, targets, (own := native.empty(8, count))
        sizes = how.is_reverse, count, part.size, teacher.part.size
        native.call("divergence_statistics", *arguments, temperature, *sizes)
        with np.errstate(all="ignore"):  # a diverged model's NaN is the engine's to report
            kl, cross_entropy, offsets = _combined(own, part.gather(own), how)
            terms = np.where(labels[rows] >= 0, [kl * temperature**2, cross_entropy], 0)
            sums += terms.sum(1)
            factors = [*offsets, kl, weights[0, rows] * temperature**2, weights[1, rows]]
            losses, narrow = (terms * weights[:, rows]).sum(0), np.array(factors, np.float32)
        if training:
            cap = float(part.cap or 0)
            native.call("divergence_gradient", *arguments, narrow, temperature, cap, *sizes)
        yield rows, losses


def _combined(
    own: Tensor, of_ranks: Tensor, how: Divergence
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the kernel's statistics: each row's divergence, cross entropy, and this rank's offsets.

    Each of its three softmaxes has a top, a sum and an offset: see csrc/cpu/divergence.cc.
    """
    ranks = of_ranks.numpy().astype(np.float64)
    scales = 1 / np.array([[how.temperature], [how.temperature], [1]])
    tops, sums, picked, gaps = ranks[:, 0:6:2] * scales, ranks[:, 1:6:2], ranks[:, 6], ranks[:, 7]
    log_sums = log_sum_exp(tops, sums)
    offsets = tops - log_sums
    a, b = (0, 1) if how.is_reverse else (1, 0)
    kl = np.exp(offsets[:, a]) * (gaps + sums[:, a] * (offsets[:, a] - offsets[:, b]))
    return kl.sum(0), log_sums[2] - picked.sum(0), own.numpy()[0:6:2] * scales - log_sums
