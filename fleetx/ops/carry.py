"""Where a pass of decoding finds and leaves the states that recurrent ops have per sequence."""

from typing import NamedTuple

from paddle import Tensor

from fleetx.ops.tree import Numbers


class Carry(NamedTuple):
    """Segment i has the tokens from `starts[i]` to the next, counted through the batch.

    Segments run in order, so one may start from the state that an earlier one leaves.
    """

    starts: Numbers
    sources: Numbers  # the slot of the state that each starts from, or -1 for zeros
    targets: Numbers  # the slot that gets its last state; a source that differs stays as it is

    def require_within(self, store: Tensor, tokens: int) -> None:
        starts, sources, targets = self
        is_whole = len(starts) - 1 == len(sources) == len(targets) and starts[-1] == tokens
        if not (is_whole and starts[0] == 0 and (starts[1:] > starts[:-1]).all()):
            raise ValueError("the segments do not divide the tokens")
        last = max(sources.max(), targets.max())
        if sources.min() < -1 or targets.min() < 0 or last >= store.shape[0]:
            raise ValueError("a slot lies outside the cache")
