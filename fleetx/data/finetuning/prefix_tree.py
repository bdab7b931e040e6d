"""Finds the prefixes that a micro-batch's examples share."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fleetx.common.arithmetic import shared_length
from fleetx.data.finetuning.packing import Numbers, PackedBatch

# A shorter prefix, such as a role's header, saves little, and ties all examples to one block of a
# GPU's keys.
LEAST_PREFIX = 8
LEAST_SAVING = 1 / 16  # of a micro-batch's tokens; a tree costs some copies


class PrefixTree(NamedTuple):
    """Its nodes are the tokens that remain, in depth-first order.

    Segment i has the nodes from `starts[i]` to `starts[i + 1]`, and branches only at its end.
    """

    starts: Numbers
    parents: Numbers  # of each segment; -1 for a root
    sources: Numbers  # for each node, one of the batch's tokens that it stands for
    nodes: Numbers  # for each of the batch's tokens
    repeats: int  # the tokens that it saves

    def padded(self, unit: int) -> "PrefixTree":
        """To a multiple of `unit`, with roots that are copies of the batch's first token."""
        count = -len(self.sources) % unit
        return self._replace(
            starts=np.append(self.starts, self.starts[-1] + 1 + np.arange(count)),
            parents=np.append(self.parents, np.full(count, -1)),
            sources=np.append(self.sources, np.zeros(count, np.int64)),
        )


def prefix_tree(batch: PackedBatch, border: int | None = None) -> PrefixTree | None:
    """None if too little is shared. No example longer than `border` shares with a shorter one."""
    size = batch.unpadded_size
    bounds = [*np.flatnonzero(batch.positions[:size] == 0).tolist(), size]
    examples = [batch.tokens[start:stop] for start, stop in pairwise(bounds)]
    # In this order, an example shares no more with any earlier one than with the one before it.
    keys = [(border is not None and len(x) > border, x.tobytes()) for x in examples]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    shared = [0] + [
        _prefix_length(examples[a], examples[b]) if keys[a][0] == keys[b][0] else 0
        for a, b in pairwise(order)
    ]
    if (repeats := sum(shared)) < LEAST_SAVING * size:
        return None

    nodes, sources = np.empty(len(batch.tokens), np.int64), np.empty(size - repeats, np.int64)
    count = previous = 0
    for number, length in zip(order, shared, strict=True):
        start, own = bounds[number], np.arange(bounds[number] + length, bounds[number + 1])
        nodes[start : start + length] = nodes[previous : previous + length]
        nodes[own] = count + np.arange(len(own))
        sources[count : count + len(own)] = own
        count, previous = count + len(own), start
    nodes[size:] = nodes[0]  # padding repeats the first token
    before = np.where(batch.positions[sources] > 0, nodes[sources - 1], -1)
    return PrefixTree(*_segments(before), sources, nodes, repeats)


def _prefix_length(first: Numbers, second: Numbers) -> int:
    length = shared_length(first, second)
    return length if length >= LEAST_PREFIX else 0


def _segments(before: Numbers) -> tuple[Numbers, Numbers]:
    """Their starts and their parents, from the node before each node, which is -1 for a root."""
    is_start = before != np.arange(len(before)) - 1
    is_start[0] = True
    is_start[before[is_start] + 1] = True  # the first branch, too
    starts = np.flatnonzero(is_start)
    return np.append(starts, len(before)), starts.searchsorted(before[starts], "right") - 1
