"""Two output heads and the divergence between them on a GPU, a chunk of the tokens at a time."""

from typing import Any

import paddle
from paddle import Tensor, _C_ops

from fleetx.ops.frozen import BlockWeight, Frozen
from fleetx.ops.gpu import loss
from fleetx.ops.linear import add_product
from fleetx.ops.logits import Divergence, Head, VocabularyPart
from fleetx.ops.runtime.differentiable import WeightGradient, hand_back, keep

_NEVER = -1e30  # added to the padding's logits, which are in float32
_SHARE = 2  # of the cross entropy's chunk, since twice as many copies exist


class ChunkedHeadDivergence(paddle.autograd.PyLayer):
    """Takes each chunk's gradients while its logits exist, so backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [rows, width]
        table: Tensor,
        labels: Tensor,  # [rows, 1]
        weights: Tensor,  # [rows, 2], of the divergence and of the cross entropy
        part: VocabularyPart,
        teacher: Head,
        how: Divergence,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the sums of those two terms."""
        ours, theirs = _Logits(Head(hidden, table, part)), _Logits(teacher)
        rows, tokens = len(hidden), len(table)
        step = -(-rows // -(-rows * tokens * _SHARE // loss.CHUNK_VALUES))
        trains_table = training and not table.stop_gradient
        terms, d_hidden = [], []
        with paddle.amp.auto_cast(enable=False):
            ctx.summed = paddle.zeros(table.shape, "float32") if trains_table else None
            for span in (slice(start, start + step) for start in range(0, rows, step)):
                given = labels[span], weights[span], part, teacher.part.size, how, training
                own, d_logits = _chunk(ours.of(span), theirs.of(span), *given)
                terms.append(own)
                if d_logits is None:
                    continue
                d_logits = d_logits.astype(ours.table.dtype)
                if not hidden.stop_gradient:
                    d_hidden.append(paddle.matmul(d_logits, ours.table))
                if trains_table:
                    add_product(d_logits, ours.hidden[span], ctx.summed, accumulate=True)
            keep(ctx, [hidden, table, labels, weights])
            ctx.d_hidden = paddle.concat(d_hidden) if d_hidden else None
            ctx.d_table, ctx.dtype = WeightGradient(table), hidden.dtype
            each = paddle.concat(terms)
            sums = (each * (labels >= 0).astype("float32")).sum(0)
            ctx.mark_non_differentiable(sums)
            return (each * weights).sum(), sums

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, summed = ctx.d_hidden, ctx.summed
        del ctx.d_hidden, ctx.summed

        def write_table(out: Tensor, accumulate: bool) -> None:
            if not accumulate:
                out.zero_()
            out.add_(summed.multiply_(d_total))

        if d_hidden is not None:
            d_hidden = (d_hidden.astype("float32") * d_total).astype(ctx.dtype)
        d_table = None if summed is None else ctx.d_table.write(write_table)
        return hand_back(ctx, d_hidden, d_table, None, None)


def dequantized(table: Tensor | Frozen) -> Tensor:
    return table.dequantized() if isinstance(table, BlockWeight) else table


class _Logits:
    """A head's factors in the type of its matmul."""

    def __init__(self, head: Head) -> None:
        hidden, table = head.hidden.detach(), dequantized(head.table).detach()
        self._cap, dtype = head.part.cap, table.dtype
        if dtype == paddle.float32:  # as AMP has it
            dtype = paddle.matmul(table[:1], table[:1], transpose_y=True).dtype
        with paddle.amp.auto_cast(enable=False):
            self.hidden, self.table = hidden.astype(dtype), table.astype(dtype)

    def of(self, rows: slice) -> Tensor:
        logits = paddle.matmul(self.hidden[rows], self.table, transpose_y=True).astype("float32")
        return logits.scale_(1 / self._cap).tanh_().scale_(self._cap) if self._cap else logits


def _chunk(
    logits: Tensor,
    others: Tensor,
    labels: Tensor,
    weights: Tensor,
    part: VocabularyPart,
    shared: int,
    how: Divergence,
    training: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each row's two terms, and the gradient of the logits before their cap."""
    temperature, own = how.temperature, labels - part.first
    columns, held = own.clip(0, max(part.size - 1, 0)), (own >= 0) & (own < part.size)
    log_q, log_p = (_log_softmax(x, temperature, shared, part) for x in (logits, others))
    first, second = (log_q, log_p) if how.is_reverse else (log_p, log_q)
    probabilities, gaps = first.exp(), first - second
    plain = _log_softmax(logits, 1, part.size, part)
    picked = _C_ops.take_along_axis(plain, columns, 1) * held.astype("float32")
    own_terms = [(probabilities * gaps).sum(1, keepdim=True), -picked]
    kl, cross_entropy = part.gather(paddle.stack(own_terms)).sum(0)
    terms = paddle.concat([kl * temperature**2, cross_entropy], 1)
    if not training:
        return terms, None
    if how.is_reverse:
        gradient = gaps.subtract_(kl).multiply_(probabilities)
    else:
        gradient = log_q.exp_().subtract_(probabilities)
    of_divergence, of_label = weights.split(2, 1)
    gradient.multiply_(of_divergence * temperature).add_(plain.exp_().multiply_(of_label))
    _C_ops.put_along_axis_(gradient, columns, -of_label * held.astype("float32"), 1, "add", True)
    if part.cap:  # its slope
        gradient.multiply_(logits.multiply_(logits).scale_(-1 / part.cap**2, 1.0))
    return terms, gradient


def _log_softmax(logits: Tensor, temperature: float, size: int, part: VocabularyPart) -> Tensor:
    """Over the first `size` tokens of each rank."""
    logits = logits if temperature == 1 else logits.scale(1 / temperature)
    if size < (tokens := logits.shape[1]):
        logits = logits + (paddle.arange(tokens).unsqueeze(0) >= size).astype("float32") * _NEVER
    own = _C_ops.log_softmax(logits, 1)
    own_log_sum = logits[:, :1] - own[:, :1]
    return own.add_(own_log_sum - part.gather(own_log_sum).logsumexp(0))
