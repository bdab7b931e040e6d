"""Gated DeltaNet's token mixing: all that lies between its projections.

The inputs are [batch, length, key heads, ...]. A key head serves a `group` of value heads, and has

    in qkvz: q[key size], k[key size], v[group, value size], z[group, value size]
    in ba: b[group], a[group]

q, k and v pass a causal convolution and SiLU, and q and k an L2 norm. Each value head then keeps a
matrix S[key size, value size]. For each token:

    S *= exp(-exp(a_log) * softplus(a + dt_bias))
    S += outer(k, sigmoid(b) * (v - k S))
    y = RMSNorm(q S / sqrt(key size)) * silu(z)

A sequence's state has two parts: the convolution's history [taps - 1, channels], and the matrices
[value heads, key size, value size].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.pir import Value

from fleetx.ops.carry import Carry
from fleetx.ops.convolution import reference_convolve, taps_of, widened
from fleetx.ops.gpu import recurrence
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy
from fleetx.ops.segments import over_carry
from fleetx.ops.tree import Numbers, Tree, tree_over
from fleetx.spec.recurrent import DELTA_EPSILON


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [taps, channels] in any shape. The channels are each key head's q, k, v.
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]


class _Sizes(NamedTuple):
    key_heads: int
    group: int
    key_size: int
    value_size: int
    taps: int

    @classmethod
    def of(cls, qkvz: Tensor, weights: DeltaWeights) -> "_Sizes":
        key_heads, width = qkvz.shape[2:]
        group, value_size = weights.a_log.shape[0] // key_heads, weights.norm.shape[0]
        key_size = width // 2 - group * value_size
        taps = taps_of(weights.convolution, key_heads * (width - group * value_size))
        return cls(key_heads, group, key_size, value_size, taps)

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        channels = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size
        return [(self.taps - 1, channels), (self.value_heads, self.key_size, self.value_size)]

    def result_shape(self, qkvz: Tensor) -> tuple[int, ...]:
        return *qkvz.shape[:2], self.value_heads * self.value_size

    def checked(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Numbers:
        """As the kernels take them, once the tensors are known to agree with them."""
        by_head, values = (*qkvz.shape[:2], self.key_heads), self.group * self.value_size
        native.require_shape(qkvz, *by_head, 2 * (max(self.key_size, 1) + values))
        native.require_shape(ba, *by_head, 2 * self.group)
        native.require_shape(weights.a_log, self.value_heads)
        native.require_shape(weights.dt_bias, self.value_heads)
        native.constant_on_replay(array := np.array(self, np.int64))
        return array


def gated_delta_rule(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, epsilon: float, tree: Tree | None = None
) -> Tensor | Operand:
    """Gives [batch, length, value heads * value size]. Without a tree, each row is a sequence."""
    if not native.serves(qkvz):
        return stock_gated_delta_rule(qkvz, ba, weights, epsilon, tree)
    stretches = tree_over(qkvz, tree).stretches
    if tree is None:
        native.constant_on_replay(stretches)
    y_copy = bfloat16.empty_copy(*_Sizes.of(qkvz, weights).result_shape(qkvz))
    return with_copy(_GatedDeltaRule.run(qkvz, ba, *weights, y_copy, stretches, epsilon), y_copy)


def carried_delta_rule(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    epsilon: float,
    stores: Sequence[Tensor],
    carry: Carry,
) -> Tensor | Operand:
    """The same without gradients, from and to the slots of a store for each part of the state."""
    histories, matrices = stores
    if not native.serves(qkvz):
        convolve = partial(reference_convolve, weights.convolution)
        recur = partial(over_carry, reference_recurrence, matrices, carry)
        return around_recurrence(
            qkvz, ba, weights, epsilon, partial(over_carry, convolve, histories, carry), recur
        )
    sizes = _Sizes.of(qkvz, weights)
    for store, shape in zip(stores, sizes.state_shapes, strict=True):
        native.require_shape(store, histories.shape[0], *shape)
    carry.require_within(histories, qkvz.shape[0] * qkvz.shape[1])
    inputs, shape = (qkvz.contiguous(), ba.contiguous(), *weights), sizes.result_shape(qkvz)
    y, y_copy = native.empty(*shape), bfloat16.empty_copy(*shape)
    settings = len(carry.sources), sizes.checked(qkvz, ba, weights), float(epsilon)
    native.call("carried_delta_rule", *inputs, y, y_copy, *stores, *carry, *settings)
    return with_copy(y, y_copy)


def dense_delta_rule(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    epsilon: float,
    state: Sequence[Tensor] | None,
    real: Tensor | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """In stock ops, from each row's state to that after its tokens for which `real` is not 0."""
    history, matrices = state or (None, None)

    def run(qkvz: Tensor, ba: Tensor, *own: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        convolve = recurrence.ConvolveRows(own[0], history, real)
        recur = recurrence.RecurRows(matrices, real)
        y = around_recurrence(qkvz, ba, DeltaWeights(*own), epsilon, convolve, recur)
        return y, (convolve.state, recur.state)

    if state is not None or type(qkvz) is Value:
        return run(qkvz, ba, *weights)
    with paddle.amp.auto_cast(enable=False):
        ys, states = zip(*(run(*x) for x in _some_heads(qkvz, ba, weights, None)), strict=True)
        histories, own_matrices = zip(*states, strict=True)
        return _joined(ys, 2), (_joined(histories, 2), _joined(own_matrices, 1))


def stock_gated_delta_rule(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, epsilon: float, tree: Tree | None
) -> Tensor:
    def run(qkvz: Tensor, ba: Tensor, *own: Tensor) -> Tensor:
        convolve = partial(recurrence.convolve_segments, own[0], tree)
        recur = partial(recurrence.recur_segments, tree)
        return around_recurrence(qkvz, ba, DeltaWeights(*own), epsilon, convolve, recur)

    with paddle.amp.auto_cast(enable=False):
        parts = _some_heads(qkvz, ba, weights, tree)
        return _joined([recurrence.keeping_inputs(run, *x) for x in parts], 2)


def _some_heads(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, tree: Tree | None
) -> list[tuple[Tensor, ...]]:
    """The inputs for runs of heads, since stock ops' intermediates are many times as large."""
    sizes = _Sizes.of(qkvz, weights)
    if (count := recurrence.parts_of_heads(tree, qkvz, sizes.group)) == 1:
        return [(qkvz, ba, *weights)]
    filters = weights.convolution.reshape([sizes.taps, -1]).split(count, 1)
    own = filters, weights.a_log.split(count), weights.dt_bias.split(count), [weights.norm] * count
    return [*zip(qkvz.split(count, 2), ba.split(count, 2), *own, strict=True)]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts, axis)


def around_recurrence(
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    epsilon: float,
    convolve: Callable[[Tensor], Tensor],
    recur: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """The op around any form of its two recurrent parts.

    `convolve` gets [batch, length, channels]. `recur` gets what `reference_recurrence` does,
    except for the state.
    """
    key_heads, group, key_size, value_size, _ = _Sizes.of(qkvz, weights)
    values, by_head = group * value_size, [0, 0, key_heads * group, value_size]
    with paddle.amp.auto_cast(enable=False):
        qkv, z = widened(qkvz).split([2 * key_size + values, values], axis=3)
        b, a = widened(ba).split(2, axis=3)
        qkv = F.silu(convolve(qkv.flatten(2))).reshape([0, 0, key_heads, 2 * key_size + values])
        q, k, v = qkv.split([key_size, key_size, values], axis=3)
        q, k = _unit(q) * key_size**-0.5, _unit(k)
        rate = widened(weights.a_log).exp()
        log_decay = -rate * F.softplus(a.flatten(2) + widened(weights.dt_bias))
        o = recur(q, k, v.reshape(by_head), log_decay, F.sigmoid(b.flatten(2)))
        normed = o * (o.square().mean(-1, keepdim=True) + epsilon).rsqrt() * widened(weights.norm)
        return (normed * F.silu(z.reshape(by_head))).flatten(2).astype(qkvz.dtype)


def reference_recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """q and k are [batch, length, key heads, key size], and the others have the value heads."""
    batch, _, heads, value_size = v.shape
    q, k = (x.repeat_interleave(heads // x.shape[2], axis=2).unsqueeze(-1) for x in (q, k))
    if state is None:
        state = paddle.zeros([batch, heads, k.shape[3], value_size], v.dtype)
    outputs = []
    inputs = q, k, v, log_decay.exp()[..., None, None], beta.unsqueeze(-1)
    for query, key, value, decay, strength in zip(*(x.unbind(1) for x in inputs), strict=True):
        state = state * decay
        state = state + key * (strength * (value - (key * state).sum(-2))).unsqueeze(-2)
        outputs.append((query * state).sum(-2))
    return paddle.stack(outputs, 1), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + DELTA_EPSILON).rsqrt()


class _GatedDeltaRule(KernelOp):
    """Besides its inputs, it keeps only the state after each stretch that is continued."""

    @staticmethod
    def forward(ctx: Any, qkvz: Tensor, ba: Tensor, *rest: Any) -> Tensor:
        *parts, y_copy, stretches, epsilon = rest
        weights = DeltaWeights(*parts)
        sizes, slots = _Sizes.of(qkvz, weights), int(stretches[:, -1].max()) + 1
        ctx.settings = stretches, len(stretches), sizes.checked(qkvz, ba, weights), float(epsilon)
        states = native.empty(slots, sum(map(math.prod, sizes.state_shapes))) if slots else None
        y, copy = native.empty(*sizes.result_shape(qkvz)), bfloat16.empty_copy(*qkvz.shape)
        results = y, copy, y_copy, states
        native.call("delta_rule_forward", qkvz, ba, *weights, *results, *ctx.settings)
        keep(
            ctx, [qkvz, ba, *weights, y_copy], qkvz if copy is None else copy, ba, *weights, states
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        qkvz, *others, states = take_saved(ctx)
        inputs = qkvz, bfloat16.holds(qkvz), *others, states, dy.contiguous()
        gradients = [native.empty_like(tensor) for tensor in (qkvz, *others)]
        native.call("delta_rule_backward", *inputs, *gradients, *ctx.settings)
        return hand_back(ctx, *gradients, None)
