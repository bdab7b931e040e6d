"""The recurrent ops over a tree, one segment and one token at a time."""

from functools import partial
from itertools import pairwise

import paddle

from fleetx.ops.convolution import between_gates, reference_convolve
from fleetx.ops.delta_rule import around_recurrence, reference_recurrence


def reference_gated_convolution(x, weight, bias, tree):
    return between_gates(x, bias, partial(over_tree, partial(reference_convolve, weight), tree))


def reference_gated_delta_rule(qkvz, ba, weights, epsilon, tree):
    convolve = partial(over_tree, partial(reference_convolve, weights.convolution), tree)
    recur = partial(over_tree, reference_recurrence, tree)
    return around_recurrence(qkvz, ba, weights, epsilon, convolve, recur)


def over_tree(recurrence, tree, *inputs):
    """Without a tree, each row is a sequence."""
    if tree is None:
        return recurrence(*inputs, None)[0]
    rows = [x.reshape([1, tree.size, *x.shape[2:]]) for x in inputs]
    outputs, states = [], {}
    for segment, (start, stop) in enumerate(pairwise(tree.starts.tolist())):
        parts = (x[:, start:stop] for x in rows)
        output, states[segment] = recurrence(*parts, states.get(tree.parents[segment]))
        outputs.append(output)
    return paddle.concat(outputs, 1).reshape([*inputs[0].shape[:2], *outputs[0].shape[2:]])
