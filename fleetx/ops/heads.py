"""What attention does with its heads besides attending: it regroups them, and gates its result.

A projection's result is [batch, length, key heads, members, dim]. The members of a key head are its
queries, perhaps each with a gate, and what the block itself computes of its key and its value.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops.channels import join_channels, split_channels
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, tensor_of, with_copy


def pick_members(x: Tensor, *choices: Sequence[int]) -> Sequence[Tensor]:
    """For each choice, those members of x. One may be chosen several times."""
    if not all(0 <= member < x.shape[3] for choice in choices for member in choice):
        raise ValueError(f"there are only {x.shape[3]} members")
    if native.serves(x):
        return _Pick.run(x, [_as_array(tuple(choice)) for choice in choices])
    return reference_pick_members(x, *choices)


def reference_pick_members(x: Tensor, *choices: Sequence[int]) -> Sequence[Tensor]:
    members = x.split(x.shape[3], axis=3)
    return [paddle.concat([members[number] for number in choice], 3) for choice in choices]


def join_members(first: Tensor, second: Tensor) -> Tensor:
    if native.serves(first):
        return _Join.run(first, second)
    return paddle.concat([first, second.astype(first.dtype)], 3)


def sigmoid_gate(x: Tensor | Operand, gates: Tensor) -> Tensor | Operand:
    """x times the sigmoid of as many `gates`."""
    if not native.serves(tensor_of(x)):
        return reference_sigmoid_gate(tensor_of(x), gates)
    x, copy = Operand.of(x), bfloat16.empty_copy(*x.shape)
    native.require_shape(gates, *x.shape)
    return with_copy(_SigmoidGate.run(x.tensor, gates, copy, x), copy)


def reference_sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    return x * F.sigmoid(gates).astype(x.dtype)


@cache
def _as_array(choice: tuple[int, ...]) -> np.ndarray:
    return np.array(choice, np.int64)


class _Pick(KernelOp):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: list[np.ndarray]) -> list[Tensor]:
        batch, length, heads, count, dim = ctx.shape = x.shape
        ctx.settings = [(own, batch * length * heads, count, len(own), dim) for own in choices]
        results = [native.empty(batch, length, heads, len(own), dim) for own in choices]
        for y, settings in zip(results, ctx.settings, strict=True):
            native.constant_on_replay(settings[0])
            native.call("pick_members", x, y, *settings)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        dx = native.empty(*ctx.shape)
        for number, (dy, settings) in enumerate(zip(gradients, ctx.settings, strict=True)):
            native.call("add_members", dy.contiguous(), dx, number > 0, *settings)
        return dx


class _Join(KernelOp):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        keep(ctx, [first, second])
        ctx.shapes, (*heads, _, dim) = (first.shape, second.shape), first.shape
        return join_channels(first.flatten(3), second.flatten(3)).reshape([*heads, -1, dim])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.shapes
        left, right = split_channels(dy.contiguous().flatten(3), first[3] * first[4])
        return hand_back(ctx, left.reshape(first), right.reshape(second))


class _SigmoidGate(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, y_copy: Tensor | None, operand: Operand
    ) -> Tensor:
        y, copy = native.empty(*x.shape), bfloat16.empty_copy(*x.shape)
        native.call("sigmoid_gate_forward", x, gates, y, copy, y_copy, *native.rows_and_width(x))
        keep(ctx, [x, gates, y_copy], operand.factor(), gates if copy is None else copy)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, gates), dy = take_saved(ctx), dy.contiguous()
        gradients, sizes = (native.empty_like(dy), native.empty_like(dy)), native.rows_and_width(dy)
        native.call("sigmoid_gate_backward", x, gates, bfloat16.holds(x), dy, *gradients, *sizes)
        return hand_back(ctx, *gradients, None)
