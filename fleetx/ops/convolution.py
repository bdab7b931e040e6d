"""A causal depthwise convolution between two gates: y = C * (convolve(B * u) + bias).

x[batch, length, 3, channels] has B, C and u. The weight is [taps, channels] in any shape, and its
last tap meets the current token. A sequence's state is its history: the last values of B * u, as
[taps - 1, channels].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from fleetx.ops.carry import Carry
from fleetx.ops.gpu.recurrence import ConvolveRows, convolve_segments, keeping_inputs
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy
from fleetx.ops.segments import over_carry
from fleetx.ops.tree import Numbers, Tree, tree_over


def gated_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree | None = None
) -> Tensor | Operand:
    """Gives [batch, length, channels]. Without a tree, each row is a sequence."""
    if not native.serves(x):
        return stock_gated_convolution(x, weight, bias, tree)
    previous, y_copy = tree_over(x, tree).previous, bfloat16.empty_copy(*_result_shape(x))
    if tree is None:
        native.constant_on_replay(previous)
    return with_copy(_GatedConvolution.run(x, weight, bias, y_copy, previous), y_copy)


def carried_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor, carry: Carry
) -> Tensor | Operand:
    """The same without gradients, from and to the slots of `histories`."""
    if not native.serves(x):
        convolve = partial(over_carry, partial(reference_convolve, weight), histories, carry)
        return between_gates(x, bias, convolve)
    tokens, channels, taps = _checked_sizes(x, weight, bias)
    native.require_shape(histories, histories.shape[0], taps - 1, channels)
    carry.require_within(histories, tokens)
    y, y_copy = native.empty(*_result_shape(x)), bfloat16.empty_copy(*_result_shape(x))
    states = histories, *carry, len(carry.sources)
    native.call(
        "carried_convolution", x.contiguous(), weight, bias, y, y_copy, *states, channels, taps
    )
    return with_copy(y, y_copy)


def dense_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Sequence[Tensor] | None,
    real: Tensor | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """In stock ops, from each row's state to that after its tokens for which `real` is not 0."""
    convolve = ConvolveRows(weight, state[0] if state else None, real)
    y = between_gates(x, bias, convolve)
    return y, [convolve.state]


def stock_gated_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree | None
) -> Tensor:
    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return between_gates(x, bias, partial(convolve_segments, weight, tree))

    return keeping_inputs(run, x, weight, *([] if bias is None else [bias]))


def between_gates(x: Tensor, bias: Tensor | None, convolve: Callable[[Tensor], Tensor]) -> Tensor:
    """The op around any form of the convolution, which gets [batch, length, channels]."""
    with paddle.amp.auto_cast(enable=False):
        before, after, u = widened(x).unbind(2)
        mixed = convolve(before * u)
        if bias is not None:
            mixed = mixed + bias.astype(mixed.dtype)
        return (after * mixed).astype(x.dtype)


def reference_convolve(weight: Tensor, x: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, length, channels = x.shape
    weight = weight.astype(x.dtype).reshape([-1, channels])
    taps = weight.shape[0]
    if history is None:
        history = paddle.zeros([rows, taps - 1, channels], x.dtype)
    window = paddle.concat([history, x], 1)
    y = sum(window[:, tap : tap + length] * weight[tap] for tap in range(taps))
    return y, window[:, length:]


def widened(x: Tensor) -> Tensor:
    """In float32 at least."""
    return x if x.dtype == paddle.float64 else x.astype("float32")


def _result_shape(x: Tensor) -> tuple[int, int, int]:
    batch, length, _, channels = x.shape
    return batch, length, channels


def _checked_sizes(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, int, int]:
    """The tokens, channels and taps."""
    batch, length, channels = _result_shape(x)
    native.require_shape(x, batch, length, 3, channels)
    native.require_shape(bias, channels)
    return batch * length, channels, taps_of(weight, channels)


def taps_of(weight: Tensor, channels: int) -> int:
    taps, rest = divmod(math.prod(weight.shape), channels)
    if rest or not taps:
        raise ValueError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    return taps


class _GatedConvolution(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        y_copy: Tensor | None,
        previous: Numbers,
    ) -> Tensor:
        ctx.settings = previous, *_checked_sizes(x, weight, bias)
        y, x_copy = native.empty(*_result_shape(x)), bfloat16.empty_copy(*x.shape)
        native.call("convolution_forward", x, weight, bias, y, x_copy, y_copy, *ctx.settings)
        keep(ctx, [x, weight, bias, y_copy], x if x_copy is None else x_copy, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = take_saved(ctx)
        inputs = x, bfloat16.holds(x), weight, bias, dy.contiguous()
        gradients = [native.empty_like(tensor) for tensor in (x, weight, bias)]
        native.call("convolution_backward", *inputs, *gradients, *ctx.settings)
        return hand_back(ctx, *gradients, None)
