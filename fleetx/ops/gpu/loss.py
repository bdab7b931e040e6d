"""The output head and its cross entropy on a GPU, a chunk of the tokens at a time.

Paddle's c_softmax_with_cross_entropy takes three all-reduces, and counts padded rows as tokens.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, _C_ops

from fleetx.ops.linear import add_product
from fleetx.ops.logits import VocabularyPart
from fleetx.ops.runtime.differentiable import WeightGradient, hand_back, keep

CHUNK_VALUES = 1 << 27  # the most logits that exist in float32 at once: 512 MiB
_NEVER = -6e4  # added to the padding's logits; float16 still holds it


class ChunkedHeadLoss(paddle.autograd.PyLayer):
    """Keeps only the logits' gradient for backward, in the matmuls' type.

    Each rank runs Paddle's fused softmax on its own part of the vocabulary. One all-gather of two
    numbers per token then gives the factor that makes it a part of the whole softmax.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        table: Tensor,
        labels: Tensor,  # [rows, 1], counted from the table's first row
        counted: Tensor,  # [rows, 1], 1.0 or 0.0
        part: VocabularyPart,
        training: bool,
        start_reduction: Callable[[Tensor], None],  # of the gradient of `hidden`
    ) -> Tensor:
        size, cap = part.size, part.cap
        flat, weight = hidden.detach().flatten(0, -2), table.detach()
        dtype = paddle.matmul(flat[:1], weight[:1], transpose_y=True).dtype  # as AMP has it
        with paddle.amp.auto_cast(enable=False):
            flat, weight = flat.astype(dtype), weight.astype(dtype)
            rows, tokens = len(flat), len(table)
            is_padding = paddle.arange(tokens).unsqueeze(0) >= size
            padding = is_padding.astype("float32" if cap else dtype) * _NEVER
            columns = labels.clip(0, max(size - 1, 0))
            held = ((labels >= 0) & (labels < size)).astype("float32") * counted
            step = -(-rows // -(-rows * tokens // CHUNK_VALUES))
            losses, d_hidden, ctx.chunks = [], [], []
            for span in (slice(start, start + step) for start in range(0, rows, step)):
                logits = paddle.matmul(flat[span], weight, transpose_y=True)
                if cap:
                    logits = logits.astype("float32").scale_(1 / cap).tanh_().scale_(cap)
                logits = (logits.add_(padding) if size < tokens else logits).astype("float32")
                softmax, own_loss = _C_ops.cross_entropy_with_softmax(
                    logits, columns[span], False, True, True, -100, -1
                )
                picked = _C_ops.take_along_axis(logits, columns[span], 1)
                own_log_sum = own_loss + picked
                parts = part.gather(paddle.stack([own_log_sum, picked * held[span]]))
                log_sum = parts[:, 0].logsumexp(0)
                losses.append(((log_sum - parts[:, 1].sum(0)) * counted[span]).sum())
                if not training:
                    continue
                softmax.multiply_((own_log_sum - log_sum).exp() * counted[span])
                _C_ops.put_along_axis_(softmax, columns[span], -held[span], 1, "add", True)
                if cap:  # its slope
                    softmax.multiply_(logits.multiply_(logits).scale_(-1 / cap**2, 1.0))
                d_logits = softmax.astype(dtype)
                if not hidden.stop_gradient:
                    d_hidden.append(paddle.matmul(d_logits, weight))
                if not table.stop_gradient:
                    ctx.chunks.append((d_logits, flat[span]))
            keep(ctx, [hidden, table, labels, counted])
            ctx.d_hidden = paddle.concat(d_hidden).reshape(hidden.shape) if d_hidden else None
            ctx.d_table, ctx.dtype = WeightGradient(table), hidden.dtype
            ctx.start_reduction = start_reduction
            return paddle.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, chunks = ctx.d_hidden, ctx.chunks
        del ctx.d_hidden, ctx.chunks

        def scaled(x: Tensor, dtype: Any) -> Tensor:
            return (x.astype("float32") * d_total).astype(dtype)

        def write_table(out: Tensor, accumulate: bool) -> None:
            for number, (d_logits, chunk) in enumerate(chunks):
                add_product(d_logits, scaled(chunk, chunk.dtype), out, accumulate or number > 0)

        if d_hidden is not None:
            ctx.start_reduction(d_hidden := scaled(d_hidden, ctx.dtype))
        d_table = ctx.d_table.write(write_table) if chunks else None
        return hand_back(ctx, d_hidden, d_table, None, None)
