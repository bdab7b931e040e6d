"""The linear layer's matmul, alone or with LoRA's update. Weights are stored as [in, out]."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.frozen import BlockWeight, Frozen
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
from fleetx.ops.runtime.operand import Operand, tensor_of

_FLOAT32, _BFLOAT16, _FIRST_PACKED = 0, 1, 2  # the types of csrc/cpu/product.h


def linear(x: Tensor | Operand, weight: Tensor | Frozen, bias: Tensor | None = None) -> Tensor:
    tensor = tensor_of(x)
    if has_own_matmul(weight):
        return weight.matmul(tensor, bias)
    if native.serves(tensor):
        x = Operand.of(x)
        return _Linear.run(x.tensor, weight, bias, x)
    # Paddle's own backward pass would keep all tokens of an input that can be gathered again.
    is_gathered = isinstance(x, Operand) and x.own_tokens is not None
    if (gpu.holds(tensor) or is_gathered) and paddle.is_grad_enabled():
        x = Operand.of(x)
        return _StockLinear.run(x.tensor, weight, bias, x)
    return reference_linear(tensor, weight, bias)


def lora_linear(
    x: Tensor | Operand,
    weight: Tensor | Frozen,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    factor: float,
    dropped: Tensor | None = None,
) -> Tensor:
    """x weight + bias + factor x a b. The update reads `dropped` instead, if x has had dropout."""
    is_frozen = weight.stop_gradient and (bias is None or bias.stop_gradient)
    if native.serves(tensor_of(x)) and is_frozen and dropped is None and not has_own_matmul(weight):
        x = Operand.of(x)
        return _LoraLinear.run(x.tensor, weight, bias, a, b, factor, x, paddle.is_grad_enabled())
    update = linear(linear(x if dropped is None else dropped, a) * factor, b)
    return linear(x, weight, bias) + update


def reference_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # For a bias, a GPU takes another matmul kernel.
    if bias is None or not gpu.holds(x) or gpu.fuses("linear_v2", x):
        return F.linear(x, weight, bias)
    y = F.linear(x, weight)
    return y + bias.astype(y.dtype)


def has_own_matmul(weight: Tensor | Frozen) -> bool:
    """Whether it takes its own `matmul`, in place of the kernels that multiply floats."""
    return isinstance(weight, Frozen) and (isinstance(weight, BlockWeight) or weight.rounds_inputs)


def shape_of(weight: Tensor | Frozen) -> tuple[int, ...]:
    """A linear layer's inputs and outputs."""
    return (weight.inputs, weight.outputs) if isinstance(weight, Frozen) else tuple(weight.shape)


def require_shape(weight: Tensor | Frozen, inputs: int, outputs: int) -> None:
    if (shape := shape_of(weight)) != (inputs, outputs):
        raise ValueError(f"expected a weight of shape {(inputs, outputs)}, got {shape}")


def kernel_factor(factor: Tensor | PackedWeight) -> tuple[Tensor | np.ndarray, int]:
    """Its memory, and the number by which the kernels know its type."""
    if not isinstance(factor, PackedWeight):
        return factor, _BFLOAT16 if bfloat16.holds(factor) else _FLOAT32
    native.constant_on_replay(memory := factor.memory)
    return memory, _FIRST_PACKED + factor.type_number


def matmul(
    a: Tensor,
    b: Tensor | PackedWeight,
    out: Tensor,
    sizes: tuple[int, int, int],
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    accumulate: bool = False,
    rounds: bool = False,
) -> Tensor:
    """The bare kernel: out[rows, cols] = a[rows, depth] b[depth, cols] for sizes in that order.

    It multiplies in bfloat16 if it `rounds`, or if a factor is a tensor of that type. A packed
    weight counts as [inputs, outputs].
    """
    (right, b_type), rest = kernel_factor(b), (transpose_b, bias, out, accumulate, *sizes)
    if (a_is_narrow := bfloat16.holds(a)) or b_type == _BFLOAT16 or rounds:
        native.call("matmul_bfloat16", a, transpose_a, right, *rest, a_is_narrow, b_type)
    elif b_type >= _FIRST_PACKED:
        assert not transpose_a
        native.call("matmul_dequantized", a, right, b_type, *rest)
    else:
        native.call("matmul", a, transpose_a, right, *rest)
    return out


def scale(x: Tensor, factor: float, out: Tensor, accumulate: bool = False) -> Tensor:
    """The bare kernel. `out` may be `x`."""
    native.call("scale", x, float(factor), out, accumulate, math.prod(x.shape))
    return out


def linear_forward(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None) -> Tensor:
    leading, (inputs, outputs) = x.shape[:-1], shape_of(weight)
    native.require_shape(x, *leading, inputs)
    native.require_shape(bias, outputs)
    sizes = math.prod(leading), outputs, inputs
    return matmul(x, weight, native.empty(*leading, outputs), sizes, bias=bias)


def input_gradient(dy: Tensor, weight: Tensor | PackedWeight, rounds: bool) -> Tensor:
    (*leading, outputs), inputs = dy.shape, shape_of(weight)[0]
    dx, sizes = native.empty(*leading, inputs), (math.prod(leading), inputs, outputs)
    return matmul(dy, weight, dx, sizes, transpose_b=True, rounds=rounds)


def weight_gradient(x: Tensor, dy: Tensor, target: WeightGradient, rounds: bool) -> Tensor | None:
    rows, outputs = native.rows_and_width(dy)
    sizes = target.shape[0], outputs, rows
    return target.write(
        lambda out, add: matmul(x, dy, out, sizes, transpose_a=True, accumulate=add, rounds=rounds)
    )


def add_product(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """In stock ops: the float32 `out` gets a^T b, for matrices of any type."""
    if not accumulate:
        out.zero_()
    if gpu.fuses("fused_linear_param_grad_add", a):
        paddle._C_ops.fused_linear_param_grad_add(a, b, out, None, True, False)  # in place
    else:
        out.add_(paddle.matmul(a, b, transpose_x=True).astype("float32"))


class _Linear(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None, operand: Operand
    ) -> Tensor:
        factor = operand.factor()
        keep(ctx, [x, weight, bias], weight, None if weight.stop_gradient else operand.kept(factor))
        ctx.gather, ctx.start_reduction = operand.gather, operand.start_reduction
        ctx.d_weight, ctx.rounds = gradient_target(weight), bfloat16.is_on()
        return linear_forward(factor, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, kept), dy = take_saved(ctx), dy.contiguous()
        wants_x, wants_weight, wants_bias = ctx.wanted
        x = ctx.gather(kept) if wants_weight else None
        d_bias = native.empty(dy.shape[-1]) if wants_bias else None
        if wants_bias:
            sizes = native.rows_and_width(dy)
            native.call("dropout_add_backward", dy, None, d_bias, None, 0.0, *sizes)
        dx = input_gradient(dy, weight, ctx.rounds) if wants_x else None
        if wants_x:
            ctx.start_reduction(dx)
        d_weight = weight_gradient(x, dy, ctx.d_weight, ctx.rounds) if wants_weight else None
        return hand_back(ctx, dx, d_weight, d_bias)


class _StockLinear(KernelOp):
    """Adds the weight's gradient up in float32, and keeps no 16-bit cast of a float32 weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, operand: Operand
    ) -> Tensor:
        y, kept = reference_linear(x, weight, bias), None  # y's type is AMP's choice
        if not weight.stop_gradient:
            kept = x.astype(y.dtype) if operand.own_tokens is None else operand.own_tokens
        keep(ctx, [x, weight, bias], weight, kept)
        ctx.gather, ctx.start_reduction = operand.gather, operand.start_reduction
        ctx.d_weight = WeightGradient(weight)
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, kept), (wants_x, wants_weight, wants_bias) = take_saved(ctx), ctx.wanted
        x = ctx.gather(kept) if wants_weight else None
        rows, dx, d_weight, d_bias = dy.contiguous().flatten(0, -2), None, None, None
        if wants_x:
            dx = paddle.matmul(dy, weight.astype(dy.dtype), transpose_y=True).astype(ctx.dtypes[0])
            ctx.start_reduction(dx)
        if x is not None:
            inputs = x.astype(dy.dtype).flatten(0, -2)
            d_weight = ctx.d_weight.write(partial(add_product, inputs, rows))
        if wants_bias:
            d_bias = rows.sum(0).astype(ctx.dtypes[1])
        return hand_back(ctx, dx, d_weight, d_bias)


class _LoraLinear(KernelOp):
    """A frozen layer and its update, whose matmuls add into one result."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | PackedWeight,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        factor: float,
        operand: Operand,
        training: bool,
    ) -> Tensor:
        (*leading, inputs), (rank, outputs) = x.shape, b.shape
        require_shape(weight, inputs, outputs)
        native.require_shape(bias, outputs)
        native.require_shape(a, inputs, rank)
        rows, rounded = math.prod(leading), operand.factor()
        y, narrow = native.empty(*leading, outputs), native.empty(rows, rank) if training else None
        keep(ctx, [x, weight, bias, a, b], operand.kept(rounded), narrow, weight, a, b)
        ctx.d_a, ctx.d_b, ctx.gather = WeightGradient(a), WeightGradient(b), operand.gather
        ctx.settings = float(factor), bfloat16.is_on(), rows, inputs, outputs, rank
        factors = *kernel_factor(rounded), *kernel_factor(weight)
        native.call("lora_forward", *factors, bias, a, b, narrow, y, *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kept, narrow, weight, a, b), dy = take_saved(ctx), dy.contiguous()
        wants_x, _, _, wants_a, wants_b = ctx.wanted
        x, d_b = ctx.gather(kept), None
        dx = native.empty(*dy.shape[:-1], a.shape[0]) if wants_x else None
        factors = *kernel_factor(x), *(kernel_factor(weight) if wants_x else (None, _FLOAT32))

        def run(*targets: Tensor | bool | None) -> None:
            native.call("lora_backward", *factors, a, b, narrow, dy, dx, *targets, *ctx.settings)

        def write_both(out: Tensor | None, add: bool) -> None:
            nonlocal d_b
            d_b = _written(ctx.d_b, wants_b, partial(run, out, add))

        d_a = _written(ctx.d_a, wants_a, write_both)
        return hand_back(ctx, dx, None, None, d_a, d_b)


def _written(
    target: WeightGradient, is_wanted: bool, kernel: Callable[[Tensor | None, bool], None]
) -> Tensor | None:
    """`target.write`, for a kernel that has to run even if this gradient is not wanted."""
    if is_wanted:
        return target.write(kernel)
    kernel(None, False)
    return None
