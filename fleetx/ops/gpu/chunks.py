"""Cuts a tree's segments into chunks, which make batches, and hands a state from chunk to chunk.

All indices are worked out on the host, so nothing waits for the device.
"""

from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.ops.gpu import to_device
from fleetx.ops.tree import Numbers, Tree

CHUNK = 64  # tokens
_SMALLER = 16, 4, 1  # the sizes for short segments that neither take a state nor hand one on
_LEAST_SAVING = 0.25  # of padding, per real token, for which another batch is worth its launches


class Lookup:
    """Takes a tensor's rows by their numbers, where -1 gives zeros."""

    def __init__(self, numbers: Numbers) -> None:
        self._has_zeros = bool(numbers.min() < 0)
        self._numbers = to_device(numbers + self._has_zeros)
        self._repeats = bool(np.bincount(numbers[numbers >= 0], minlength=1).max() > 1)

    def __call__(self, x: Tensor) -> Tensor:
        if self._has_zeros:
            x = paddle.concat([paddle.zeros([1, *x.shape[1:]], x.dtype), x])
        if not self._repeats:
            return x.gather(self._numbers)
        # Unlike that of `gather`, its gradient can be made to add up in a fixed order.
        return F.embedding(self._numbers, x.flatten(1)).reshape([-1, *x.shape[1:]])


class Scan:
    """For a forest of chunks, each of which ends in `transition @ its parent's state + addend`.

    Each chunk at an odd depth absorbs its parent. That halves the depth, so the number of steps
    grows with its logarithm. A matmul never mixes two trees, so not even a NaN passes between them.
    """

    def __init__(self, parents: Numbers, depths: Numbers) -> None:
        odd, even = np.flatnonzero(depths % 2), np.flatnonzero(depths % 2 == 0)
        self._halved: Scan | None = None
        if not len(odd):
            return
        among_odd = np.append(np.cumsum(depths % 2) - 1, -1)  # with an entry for no parent
        self._halved = Scan(among_odd[parents[parents[odd]]], depths[odd] // 2)
        self._odd, self._odd_parents = Lookup(odd), Lookup(parents[odd])
        self._even, self._even_parents = Lookup(even), Lookup(among_odd[parents[even]])
        self._in_order = Lookup(np.append(odd, even).argsort())

    def __call__(self, transitions: Tensor, addends: Tensor) -> Tensor:
        """The state at the end of each chunk."""
        if self._halved is None:
            return addends
        second = self._odd(transitions)
        odd = self._halved(
            second @ self._odd_parents(transitions),
            second @ self._odd_parents(addends) + self._odd(addends),
        )
        even = self._even(transitions) @ self._even_parents(odd) + self._even(addends)
        return self._in_order(paddle.concat([odd, even]))


class Batch(NamedTuple):
    """Chunks that are padded to one size."""

    # [chunks x size]. Padding repeats its chunk's first token, and must give it no gradient.
    tokens: Tensor
    real: Tensor  # [chunks, 1, size]: 0 for padding
    # Both are None if every chunk starts from zeros.
    scan: Scan | None
    parents: Lookup | None

    def of(self, x: Tensor) -> Tensor:
        """From [tokens, heads, ...] to [chunks, heads, size, ...]."""
        chunks, _, size = self.real.shape
        taken = x.gather(self.tokens).reshape([chunks, size, *x.shape[1:]])
        return taken.transpose([0, 2, 1, *range(3, taken.ndim)]).contiguous()


class Chunking:
    """A chunk lies within one segment. A batch of full size keeps the order of its chunks."""

    def __init__(self, tree: Tree) -> None:
        firsts, lengths, parents, depths = _cut(tree)
        is_alone = (parents < 0) & ~np.isin(np.arange(len(parents)), parents)
        sizes = np.full(len(firsts), CHUNK)
        for size in _SMALLER:
            fits = is_alone & (lengths <= size)
            if (sizes[fits] - size).sum() > _LEAST_SAVING * tree.size:
                sizes[fits] = size
        self.batches: list[Batch] = []
        places, done = np.empty(tree.size, np.int64), 0
        for size in np.unique(sizes):
            is_own, steps = sizes == size, np.arange(size)
            real = steps < lengths[is_own, None]
            tokens = firsts[is_own, None] + steps * real
            places[tokens[real]], done = done + np.flatnonzero(real), done + real.size
            scan = of_parents = None
            if depths[is_own].any():
                own_parents = np.append(np.cumsum(is_own) - 1, -1)[parents[is_own]]
                scan, of_parents = Scan(own_parents, depths[is_own]), Lookup(own_parents)
            mask = to_device(real[:, None].astype(np.float32))
            self.batches.append(Batch(to_device(tokens.ravel()), mask, scan, of_parents))
        self._places, self.padded_size = to_device(places), done

    def joined(self, results: list[Tensor]) -> Tensor:
        """From each batch's [chunks, heads, size, dim] to [tokens, heads, dim]."""
        rows = [x.transpose([0, 2, 1, 3]).flatten(0, 1) for x in results]
        return (rows[0] if len(rows) == 1 else paddle.concat(rows)).gather(self._places)


def _cut(tree: Tree) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    """Each chunk's first token, its length, its parent, and its number of ancestors."""
    counts = -(-np.diff(tree.starts) // CHUNK)
    ends, segments = np.cumsum(counts), np.repeat(np.arange(len(counts)), counts)
    steps = np.arange(ends[-1]) - (ends - counts)[segments]
    firsts = tree.starts[segments] + CHUNK * steps
    inherited = np.append(ends - 1, -1)[tree.parents]
    parents = np.where(steps > 0, np.arange(ends[-1]) - 1, inherited[segments])
    before = np.zeros(len(counts), np.int64)
    for segment in np.flatnonzero(tree.parents >= 0):
        parent = tree.parents[segment]
        before[segment] = before[parent] + counts[parent]
    return firsts, np.diff(firsts, append=tree.size), parents, before[segments] + steps
