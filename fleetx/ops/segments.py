"""How a recurrent op in stock ops goes through segments whose states lie in a store's slots."""

from collections.abc import Callable
from itertools import pairwise

import paddle
from paddle import Tensor

from fleetx.ops.carry import Carry

# From inputs [rows, tokens, ...] and a state [rows, ...], or None for zeros, to the outputs and
# the last state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


def over_carry(recurrence: Recurrence, store: Tensor, carry: Carry, *inputs: Tensor) -> Tensor:
    carry.require_within(store, inputs[0].shape[0] * inputs[0].shape[1])
    outputs = []
    starts = carry.starts.tolist()
    rows = [x.reshape([1, starts[-1], *x.shape[2:]]) for x in inputs]
    segments = [[x[:, start:stop] for x in rows] for start, stop in pairwise(starts)]
    slots = zip(carry.sources.tolist(), carry.targets.tolist(), strict=True)
    for parts, (source, target) in zip(segments, slots, strict=True):
        output, state = recurrence(*parts, None if source < 0 else store[source : source + 1])
        store[target : target + 1] = state
        outputs.append(output)
    return paddle.concat(outputs, 1).reshape([*inputs[0].shape[:2], *outputs[0].shape[2:]])
