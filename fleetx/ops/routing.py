"""Chooses each token's experts, and counts the choices. No value leaves its device."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops.heads import sigmoid_gate
from fleetx.ops.runtime import native
from fleetx.ops.runtime.operand import tensor_of
from fleetx.spec.block import MoeSpec


def sigmoid(logits: Tensor) -> Tensor:
    """On a CPU, Paddle's gives a tensor's last values other bits, so the batch would matter."""
    if not native.serves(logits):
        return F.sigmoid(logits)
    return tensor_of(sigmoid_gate(paddle.ones_like(logits), logits))


def choose(scores: Tensor, bias: Tensor | None, rule: MoeSpec) -> Tensor:
    """[tokens, experts] to the places [tokens, top k] of the highest scores + bias, in order.

    Only the best groups take part, by the sum of their two best. Of equals the first wins.
    """
    if not native.serves(scores):
        return reference_choose(scores, bias, rule)
    tokens, experts = scores.shape
    native.require_shape(bias, experts)
    assert experts % rule.n_group == 0 and rule.top_k <= experts and rule.topk_group > 0
    chosen = np.empty((tokens, rule.top_k), np.int64)
    sizes = tokens, experts, rule.top_k, rule.n_group, rule.topk_group
    native.call("choose", scores.contiguous(), bias, chosen, *sizes)
    return Tensor(chosen, scores.place, zero_copy=True)


def reference_choose(scores: Tensor, bias: Tensor | None, rule: MoeSpec) -> Tensor:
    scores = scores if bias is None else scores + bias
    if rule.topk_group < rule.n_group:
        by_group = scores.reshape([-1, rule.n_group, rule.num_experts // rule.n_group])
        groups = _highest(by_group.topk(2)[0].sum(-1), rule.topk_group)
        penalties = F.one_hot(groups, rule.n_group).sum(1).log()  # 0 or minus infinity
        scores = (by_group + penalties.unsqueeze(2)).flatten(1)
    return _highest(scores, rule.top_k)


def count(numbers: Tensor, size: int) -> Tensor:
    """How often each of 0 to size - 1 occurs. On a GPU, `bincount` would ask for the largest."""
    if numbers.place.is_cpu_place():
        return paddle.bincount(numbers.flatten(), minlength=size)
    flat = numbers.flatten()
    return paddle.zeros([size], "int64").index_add(flat, 0, paddle.ones_like(flat))


def _highest(scores: Tensor, how_many: int) -> Tensor:
    # `topk` leaves the order of equals open, and so may a descending sort.
    return paddle.argsort(-scores, axis=1, stable=True)[:, :how_many]
