"""A row of tokens that form trees, in which a token follows its ancestors and no others."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops.embedding import embedding
from fleetx.ops.gpu import to_device
from fleetx.ops.runtime import native
from fleetx.spec.recurrent import STRETCH

Numbers = NDArray[np.int64]

# One long trunk would occupy only a thread for each head, so the CPU's kernels get it in pieces.
_PIECES, _LEAST_PIECE = 8, 256


class Paths(NamedTuple):
    """Plain sequences that cover a tree. Each has some ancestors, and then tokens of its own."""

    own_starts: Numbers  # path i owns the tree's tokens from own_starts[i] to the next
    starts: Numbers  # path i is tokens[starts[i] : starts[i + 1]]
    tokens: Numbers

    @property
    def own_places(self) -> Numbers:
        """For each token of the tree, its place in `tokens` within the path that owns it."""
        shifts = np.repeat((self.starts - self.own_starts)[1:], np.diff(self.own_starts))
        return np.arange(len(shifts)) + shifts


class Tree:
    """Segment i has the tokens from `starts[i]` to `starts[i + 1]`.

    It continues the whole segment `parents[i]`, or nothing if that is -1. The segments are in
    depth-first order, so all that descend from one follow it without a gap.
    """

    def __init__(self, starts: Numbers, parents: Numbers) -> None:
        if starts[0] != 0 or len(starts) != len(parents) + 1 or np.diff(starts).min() < 1:
            raise ValueError("the segments do not divide the row")
        self.starts, self.parents, self.size = starts, parents, int(starts[-1])
        self._paths: dict[tuple[int | None, int], Paths] = {}
        self.depth = max(len(line) for _, line in self._lines())  # the longest sequence's tokens

    @cached_property
    def ends(self) -> Numbers:
        """For each token, the first later one that does not descend from it."""
        ends = self.starts[1:].tolist()
        for segment, parent in reversed([*enumerate(self.parents.tolist())]):
            if parent >= 0:
                ends[parent] = max(ends[parent], ends[segment])
        return np.repeat(ends, np.diff(self.starts))

    @cached_property
    def previous(self) -> Numbers:
        """For each token, the one that it follows, or -1."""
        previous = np.arange(-1, self.size - 1)
        previous[self.starts[:-1]] = self.starts[self.parents + 1] - 1
        return previous

    @cached_property
    def stretches(self) -> Numbers:
        """The segments, cut into a tree of short ones: rows of first token, count, parent and slot.

        The slots number the stretches that others continue, and are -1 for the rest.
        """
        bounds = pairwise(self.starts.tolist())
        firsts = np.concatenate([np.arange(start, stop, STRETCH) for start, stop in bounds])
        parents = np.searchsorted(firsts, self.previous[firsts], side="right") - 1
        is_continued = np.isin(np.arange(len(firsts)), parents)
        slots = np.where(is_continued, is_continued.cumsum() - 1, -1)
        return np.stack([firsts, np.diff(firsts, append=self.size), parents, slots], axis=1)

    def paths(self, window: int | None, in_pieces: bool = False) -> Paths:
        """With a `window`, they lack the ancestors that none of their own tokens sees."""
        most = max(-(-self.size // _PIECES), _LEAST_PIECE) if in_pieces else self.size
        if (window, most) not in self._paths:
            own_starts, paths = [], []
            for own, line in self._lines():
                for first in range(len(line) - own, len(line), most):
                    own_starts.append(line[first])
                    seen = max(first + 1 - window, 0) if window else 0
                    paths.append(line[seen : first + most])
            starts = np.cumsum([0, *map(len, paths)])
            found = Paths(np.array([*own_starts, self.size]), starts, np.concatenate(paths))
            self._paths[window, most] = found
        return self._paths[window, most]

    def _lines(self) -> Iterator[tuple[int, Numbers]]:
        """For each leaf: how many of its tokens no earlier leaf has, and all from its root on."""
        parents, line, own = [*self.parents.tolist(), -1], np.empty(self.size, np.int64), 0
        depths = {-1: 0}  # at the ends of the latest segment and of its ancestors
        for segment, (start, stop) in enumerate(pairwise(self.starts.tolist())):
            if (parent := parents[segment]) not in depths:
                raise ValueError("the segments are not in depth-first order")
            while next(reversed(depths)) != parent:
                depths.popitem()
            depths[segment] = depths[parent] + stop - start
            line[depths[parent] : depths[segment]] = np.arange(start, stop)
            own += stop - start
            if parents[segment + 1] != segment:
                yield own, line[: depths[segment]].copy()
                own = 0


def tree_over(x: Tensor, tree: Tree | None) -> Tree:
    """`tree`, which must have the tokens of x[batch, length, ...], or else one with x's rows."""
    batch, length = x.shape[:2]
    if tree is None:
        return _rows(batch, length)
    if tree.size != batch * length:
        raise ValueError(f"a tree of {tree.size} tokens does not fit {batch} x {length}")
    return tree


@lru_cache(maxsize=8)
def _rows(batch: int, length: int) -> Tree:
    return Tree(np.arange(batch + 1) * length, np.full(batch, -1))


def repeated_tokens(x: Tensor, places: Numbers) -> Tensor:
    """From x[1, tokens, ...] to [1, places, ...], for places that may repeat.

    On a GPU, `gather` would add their gradients up in 16 bits, and never in a fixed order.
    """
    rows = x.reshape([x.shape[1], -1])
    if native.serves(rows):
        taken = embedding(rows, places)
    else:
        with paddle.amp.auto_cast(enable=False):
            taken = F.embedding(to_device(places), rows.astype("float32")).astype(x.dtype)
    return taken.reshape([1, len(places), *x.shape[2:]])
