"""One RMSNorm across all queries of qkv[batch, length, key heads, group + 2, dim], and one across
all its keys."""

from typing import Any

import paddle
from paddle import Tensor

from fleetx.ops.norm import norm
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import Function, KernelOp, hand_back, keep, take_saved


def norm_across_heads(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, epsilon: float, average: Function | None = None
) -> Tensor:
    """Where ranks divide the heads, the weights are those of this rank's.

    `average` then gives a tensor's mean over the ranks, and does the same to its gradient.
    """
    if native.serves(qkv):
        return _NormAcrossHeads.run(qkv, q_weight, k_weight, epsilon, average)
    return reference_norm_across_heads(qkv, q_weight, k_weight, epsilon, average)


def reference_norm_across_heads(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, epsilon: float, average: Function | None
) -> Tensor:
    """On a GPU that has all heads, `norm` is a fused op."""
    with paddle.amp.auto_cast(enable=False):
        *parts, value = qkv.split([qkv.shape[3] - 2, 1, 1], axis=3)
        rows, weights = [x.flatten(2) for x in parts], (q_weight, k_weight)
        if average is None:
            rows = [norm(x, w, None, epsilon) for x, w in zip(rows, weights, strict=True)]
        else:
            wide = [x.astype(q_weight.dtype) for x in rows]
            squares = average(paddle.stack([x.square().mean(2, keepdim=True) for x in wide]))
            factors = zip(wide, (squares + epsilon).rsqrt().unbind(), weights, strict=True)
            rows = [(x * scale * w).astype(qkv.dtype) for x, scale, w in factors]
        normed = (x.reshape([0, 0, *part.shape[2:]]) for x, part in zip(rows, parts, strict=True))
        return paddle.concat([*normed, value], 3)


class _NormAcrossHeads(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        epsilon: float,
        average: Function | None,
    ) -> Tensor:
        (batch, length, heads, members, dim), weights = qkv.shape, (q_weight, k_weight)
        native.require_shape(q_weight, heads * (members - 2) * dim)
        native.require_shape(k_weight, heads * dim)
        ctx.epsilon, ctx.sizes = float(epsilon), (batch * length, heads, members - 2, dim)
        ctx.average, squares = average or (lambda means: means), native.empty(batch * length, 2)
        native.call("qk_squares", qkv, squares, *ctx.sizes)
        squares = ctx.average(squares)
        y, copy = native.empty(*qkv.shape), bfloat16.empty_copy(*qkv.shape)
        native.call("qk_norm_forward", qkv, *weights, squares, y, copy, ctx.epsilon, *ctx.sizes)
        keep(ctx, [qkv, *weights], qkv if copy is None else copy, squares, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, squares, *weights), dy = take_saved(ctx), dy.contiguous()
        inputs, slopes = (qkv, bfloat16.holds(qkv), *weights, dy), native.empty(*squares.shape)
        native.call("qk_slopes", *inputs, slopes, *ctx.sizes)
        means = squares, ctx.average(slopes)
        gradients = [native.empty_like(tensor) for tensor in (dy, *weights)]
        native.call("qk_norm_backward", *inputs, *means, *gradients, ctx.epsilon, *ctx.sizes)
        return hand_back(ctx, *gradients)
