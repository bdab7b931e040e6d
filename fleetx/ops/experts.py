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
from fleetx.ops.frozen import Frozen
from fleetx.ops.linear import has_own_matmul, kernel_factor, linear, require_shape, shape_of
from fleetx.ops.moe import Numbers
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import (
    KernelOp,
    WeightGradient,
    gradient_target,
    hand_back,
    keep,
    take_saved,
)


class MlpWeights(NamedTuple):
    up: Tensor | Frozen
    up_bias: Tensor | None
    down: Tensor | Frozen
    down_bias: Tensor | None


def grouped_mlp(
    tokens: Tensor, ids: Numbers, sizes: Numbers, mlps: Sequence[MlpWeights], kind: Activation
) -> Tensor:
    """MLP n takes the next sizes[n] rows of tokens[ids], at least one. An id of -1 reads zeros."""
    if isinstance(up := mlps[0].up, PackedWeight) and has_own_matmul(up):
        return _packed_mlp(tokens, ids, sizes, mlps, kind)
    if native.serves(tokens) and not has_own_matmul(up):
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


def _packed_mlp(
    tokens: Tensor, ids: Numbers, sizes: Numbers, mlps: Sequence[MlpWeights], kind: Activation
) -> Tensor:
    """For decoding, which has no gradient."""
    (count, width), ids = tokens.shape, np.ascontiguousarray(ids, np.int64)
    inner, y = _inner_size(width, ids, sizes, mlps, kind), native.empty(len(ids), width)
    given = _table(sizes, mlps), len(mlps), tokens.contiguous(), count, ids
    native.call("packed_experts", *given, y, *kind.kernel_arguments(), width, inner)
    return y


class _GroupedMlp(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, ids: Numbers, sizes: Numbers, kind: Activation, tokens: Tensor, *weights: Any
    ) -> Tensor:
        mlps, width = _by_expert(weights), tokens.shape[1]
        inner = _inner_size(width, ids, sizes, mlps, kind)
        wide = inner * (2 if kind.gated else 1)
        ctx.ids, ctx.sizes = np.ascontiguousarray(ids, np.int64), sizes
        ctx.settings = *kind.kernel_arguments(), width, inner
        ctx.targets = [(gradient_target(mlp.up), gradient_target(mlp.down)) for mlp in mlps]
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


def _inner_size(
    width: int, ids: Numbers, sizes: Numbers, mlps: Sequence[MlpWeights], kind: Activation
) -> int:
    """The inputs of each second matrix. It checks all shapes, which the kernels trust."""
    inner = shape_of(mlps[0].down)[0]
    wide = inner * (2 if kind.gated else 1)
    assert len(mlps) == len(sizes) and sizes.min() > 0 and sizes.sum() == len(ids)
    for mlp in mlps:
        require_shape(mlp.up, width, wide)
        native.require_shape(mlp.up_bias, wide)
        require_shape(mlp.down, inner, width)
        native.require_shape(mlp.down_bias, width)
    return inner


def _by_expert(weights: Sequence[Any]) -> list[MlpWeights]:
    return [MlpWeights(*weights[first : first + 4]) for first in range(0, len(weights), 4)]


def _inputs(ctx: Any, mlps: list[MlpWeights], tokens: Tensor, kept: Tensor) -> tuple[Any, ...]:
    """The first arguments of both kernels. ZeRO-3 gathers the weights elsewhere for backward."""
    table = _table(ctx.sizes, mlps)
    return table, len(mlps), tokens, tokens.shape[0], ctx.ids, kept, bfloat16.holds(kept)


def _table(sizes: Numbers, mlps: Sequence[MlpWeights]) -> np.ndarray:
    weights = np.array([*map(_described, mlps)], np.int64)
    return np.column_stack([sizes.cumsum() - sizes, sizes, weights])


def _described(mlp: MlpWeights) -> list[int]:
    (up, up_type), (down, down_type) = kernel_factor(mlp.up), kernel_factor(mlp.down)
    return [*map(_address, (up, mlp.up_bias, down, mlp.down_bias)), up_type, down_type]


def _address(memory: native.Memory | None) -> int:
    return 0 if memory is None else native.address(memory)


def _opened(target: WeightGradient | None) -> list[int]:
    """The address of a parameter's gradient, and whether the kernel is to add to that."""
    if target is None:
        return [0, False]
    found: list[int] = []
    rest = target.write(lambda buffer, adds: found.extend([buffer.data_ptr(), adds]))
    assert rest is None, "the matrices must be parameters, which keep their gradients' buffers"
    return found
