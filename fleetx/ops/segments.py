"""How a recurrent op goes through segments, each of which starts from the state of another."""

from collections.abc import Callable
from itertools import pairwise

import paddle
from paddle import Tensor

from fleetx.ops.carry import Carry
from fleetx.ops.tree import Tree

# From inputs [rows, tokens, ...] and a state [rows, ...], or None for zeros, to the outputs and
# the last state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


def over_tree(recurrence: Recurrence, tree: Tree | None, *inputs: Tensor) -> Tensor:
    """Without a tree, each row is a sequence."""
    if tree is None:
        return recurrence(*inputs, None)[0]
    outputs: list[Tensor] = []
    states: dict[int, Tensor] = {}
    for segment, parts in enumerate(_segments(inputs, tree.starts.tolist())):
        output, states[segment] = recurrence(*parts, states.get(tree.parents[segment]))
        outputs.append(output)
    return _joined(outputs, like=inputs[0])


def over_carry(recurrence: Recurrence, store: Tensor, carry: Carry, *inputs: Tensor) -> Tensor:
    carry.require_within(store, inputs[0].shape[0] * inputs[0].shape[1])
    outputs = []
    segments = _segments(inputs, carry.starts.tolist())
    slots = zip(carry.sources.tolist(), carry.targets.tolist(), strict=True)
    for parts, (source, target) in zip(segments, slots, strict=True):
        output, state = recurrence(*parts, None if source < 0 else store[source : source + 1])
        store[target : target + 1] = state
        outputs.append(output)
    return _joined(outputs, like=inputs[0])


def _segments(inputs: tuple[Tensor, ...], starts: list[int]) -> list[list[Tensor]]:
    rows = [x.reshape([1, starts[-1], *x.shape[2:]]) for x in inputs]
    return [[x[:, start:stop] for x in rows] for start, stop in pairwise(starts)]


def _joined(outputs: list[Tensor], like: Tensor) -> Tensor:
    return paddle.concat(outputs, 1).reshape([*like.shape[:2], *outputs[0].shape[2:]])
