"""A frozen linear layer and its LoRA update as one op, whose matmuls add into one result."""

from typing import Any

from paddle import Tensor

from fleetx.ops import bfloat16
from fleetx.ops.differentiable import KernelOp, WeightGradient, hand_back, keep, take_saved
from fleetx.ops.linear import input_gradient, linear, linear_forward, scale, weight_gradient
from fleetx.ops.operand import Operand, tensor_of
from fleetx.ops.runtime import native


def lora_linear(
    x: Tensor | Operand,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    factor: float,
    dropped: Tensor | None = None,
) -> Tensor:
    """x weight + bias + factor x a b. The update reads `dropped` instead, if x has had dropout."""
    is_frozen = weight.stop_gradient and (bias is None or bias.stop_gradient)
    if native.serves(tensor_of(x)) and is_frozen and dropped is None:
        x = Operand.of(x)
        return _LoraLinear.run(x.tensor, weight, bias, a, b, factor, x)
    update = linear(linear(x if dropped is None else dropped, a) * factor, b)
    return linear(x, weight, bias) + update


class _LoraLinear(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        factor: float,
        operand: Operand,
    ) -> Tensor:
        narrow = linear_forward(rounded := operand.factor(), a, None)
        narrow = bfloat16.rounded(scale(narrow, factor, narrow))
        keep(ctx, [x, weight, bias, a, b], operand.kept(rounded), narrow, weight, a, b)
        ctx.d_a, ctx.d_b = WeightGradient(a), WeightGradient(b)
        ctx.factor, ctx.gather = factor, operand.gather
        return linear_forward(narrow, b, None, onto=linear_forward(rounded, weight, bias))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (kept, narrow, weight, a, b), dy = take_saved(ctx), dy.contiguous()
        (wants_x, _, _, wants_a, wants_b), rounds = ctx.wanted, bfloat16.holds(narrow)
        d_narrow, dx = input_gradient(dy, b, rounds), None
        scale(d_narrow, ctx.factor, d_narrow)
        d_b = weight_gradient(narrow, dy, ctx.d_b, rounds) if wants_b else None
        if wants_x:
            dx = input_gradient(d_narrow, a, rounds, onto=input_gradient(dy, weight, rounds))
        d_a = weight_gradient(ctx.gather(kept), d_narrow, ctx.d_a, rounds) if wants_a else None
        return hand_back(ctx, dx, None, None, d_a, d_b)
