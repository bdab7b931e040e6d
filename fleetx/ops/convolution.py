"""A causal depthwise convolution between two gates: y = C * (convolve(B * u) + bias).

x[batch, length, 3, channels] has B, C and u. The weight is [taps, channels] in any shape, and its
last tap meets the current token. A sequence's state is its history: the last values of B * u, as
[taps - 1, channels].
"""

from collections.abc import Callable, Sequence
from functools import partial

import paddle
from paddle import Tensor

from fleetx.ops.carry import Carry
from fleetx.ops.gpu.recurrence import ConvolveRows, convolve_segments, keeping_inputs
from fleetx.ops.runtime.operand import Operand
from fleetx.ops.segments import over_carry, over_tree
from fleetx.ops.tree import Tree


def gated_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree | None = None
) -> Tensor | Operand:
    """Gives [batch, length, channels]. Without a tree, each row is a sequence."""
    return stock_gated_convolution(x, weight, bias, tree)


def carried_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor, carry: Carry
) -> Tensor | Operand:
    """The same without gradients, from and to the slots of `histories`."""
    convolve = partial(over_carry, partial(reference_convolve, weight), histories, carry)
    return between_gates(x, bias, convolve)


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


def reference_gated_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tree: Tree | None
) -> Tensor:
    return between_gates(x, bias, partial(over_tree, partial(reference_convolve, weight), tree))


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
