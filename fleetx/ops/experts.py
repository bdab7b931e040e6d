"""The MLPs of all experts as one op of the CPU.

It keeps no copy of the tokens for each expert, and threads take whole experts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx.ops.activation import Activation, activate_linear
from fleetx.ops.embedding import embedding
from fleetx.ops.linear import linear
from fleetx.ops.moe import Numbers
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved


class MlpWeights(NamedTuple):
    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


def grouped_mlp(
    tokens: Tensor, ids: Numbers, sizes: Numbers, mlps: Sequence[MlpWeights], kind: Activation
) -> Tensor:
    """MLP n takes the next sizes[n] rows of tokens[ids], at least one. An id of -1 reads zeros."""
    if native.serves(tokens):
        return _GroupedMlp.run(ids, sizes, kind, tokens, *(x for mlp in mlps for x in mlp))
    return reference_grouped_mlp(tokens, ids, sizes, mlps, kind)


def reference_grouped_mlp(
    tokens: Tensor, ids: Numbers, sizes: Numbers, mlps: Sequence[MlpWeights], kind: Activation
) -> Tensor:
    results = []
    for rows, mlp in zip(embedding(tokens, ids).split(sizes.tolist()), mlps, strict=True):
        y = activate_linear(linear(rows, mlp.up), mlp.up_bias, mlp.down, kind)
        results.append(y if mlp.down_bias is None else y + mlp.down_bias)
    return paddle.concat(results)


class _GroupedMlp(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, ids: Numbers, sizes: Numbers, kind: Activation, tokens: Tensor, *weights: Any
    ) -> Tensor:
        mlps, width = _by_expert(weights), tokens.shape[1]
        inner, wide = mlps[0].down.shape[0], mlps[0].down.shape[0] * (2 if kind.gated else 1)
        assert len(mlps) == len(sizes) and sizes.min() > 0 and sizes.sum() == len(ids)
        for mlp in mlps:
            native.require_shape(mlp.up, width, wide)
            native.require_shape(mlp.up_bias, wide)
            native.require_shape(mlp.down, inner, width)
            native.require_shape(mlp.down_bias, width)
            assert mlp.up.dtype == mlp.down.dtype == mlps[0].up.dtype
        ctx.ids, ctx.sizes = np.ascontiguousarray(ids, np.int64), sizes
        ctx.settings = *kind.kernel_arguments(), width, inner
        ctx.targets = [(_target(mlp.up), _target(mlp.down)) for mlp in mlps]
        dtype = paddle.bfloat16 if bfloat16.is_on() else paddle.float32
        kept, y = native.empty(len(ids), wide, dtype=dtype), native.empty(len(ids), width)
        native.call("experts_forward", *_inputs(ctx, mlps, tokens, kept), y, *ctx.settings)
        keep(ctx, [tokens, *weights], tokens, kept, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, kept, *weights), dy = take_saved(ctx), dy.contiguous()
        mlps, table, results = _by_expert(weights), [], []
        for mlp, (up, down) in zip(mlps, ctx.targets, strict=True):
            d_up_bias, d_down_bias = map(native.empty_like, (mlp.up_bias, mlp.down_bias))
            table.append([*_opened(up), _address(d_up_bias), *_opened(down), _address(d_down_bias)])
            results += [None, d_up_bias, None, d_down_bias]
        d_rows = native.empty(*dy.shape) if ctx.wanted[0] else None
        given = *_inputs(ctx, mlps, tokens, kept), dy, d_rows, np.array(table, np.int64)
        native.call("experts_backward", *given, *ctx.settings)
        d_tokens = None
        if d_rows is not None:
            d_tokens, sizes = native.empty(*tokens.shape), (len(ctx.ids), *tokens.shape)
            native.call("embedding_backward", d_rows, ctx.ids, d_tokens, False, *sizes)
        return hand_back(ctx, d_tokens, *results)


def _by_expert(weights: Sequence[Any]) -> list[MlpWeights]:
    return [MlpWeights(*weights[first : first + 4]) for first in range(0, len(weights), 4)]


def _inputs(ctx: Any, mlps: list[MlpWeights], tokens: Tensor, kept: Tensor) -> tuple[Any, ...]:
    """The first arguments of both kernels. ZeRO-3 gathers the weights elsewhere for backward."""
    addresses = np.array([[*map(_address, mlp)] for mlp in mlps], np.int64)
    table = np.column_stack([ctx.sizes.cumsum() - ctx.sizes, ctx.sizes, addresses])
    experts = table, len(mlps), bfloat16.holds(mlps[0].up)
    return *experts, tokens, tokens.shape[0], ctx.ids, kept, bfloat16.holds(kept)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _target(weight: Tensor) -> WeightGradient | None:
    return None if weight.stop_gradient else WeightGradient(weight)


def _opened(target: WeightGradient | None) -> list[int]:
    """The address of a parameter's gradient, and whether the kernel is to add to that."""
    if target is None:
        return [0, False]
    found: list[int] = []
    rest = target.write(lambda buffer, adds: found.extend([buffer.data_ptr(), adds]))
    assert rest is None, "the matrices must be parameters, which keep their gradients' buffers"
    return found
