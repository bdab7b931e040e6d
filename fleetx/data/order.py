"""The order of samples, computed on demand. Nothing here grows with the data or the run."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fleetx.common.hashing import key_of, mix

_FEISTEL_ROUNDS = 6


def sample_order(positions: range, count: int, seed: int | None) -> NDArray[np.int64]:
    """Which of `count` samples each position takes. With a seed, each epoch has its own order."""
    return sample_indices(np.array(positions), count, None if seed is None else order_key(seed, 0))


def sample_indices(positions: NDArray[np.int64], size: int, key: int | None) -> NDArray[np.int64]:
    """The samples at these places of an endless run, in which each epoch has all `size` once.

    With a key, each epoch has its own random order: a Feistel network permutes the numbers below
    a power of four, and is applied again until the result falls below `size`.
    """
    epochs, indices = np.divmod(positions, size)
    if key is None:
        return indices
    half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    epoch_keys = mix(np.array([key], np.uint64), epochs)
    round_keys = mix(epoch_keys, np.arange(_FEISTEL_ROUNDS)[:, None])
    values, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & mask
        for keys in round_keys[:, pending]:
            left, right = right, left ^ (mix(keys, right) & mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def order_key(seed: int, source: int) -> int:
    return key_of(seed, "order", source)


class Blend:
    """Interleaves sources so that every part of the run mixes them nearly by their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each source's share of what the sources before it leave.
        self._shares = [(w / sum(exact[i:])).as_integer_ratio() for i, w in enumerate(exact)]

    def taken(self, count: int) -> list[int]:
        """How many of the first `count` places each source has."""
        counts = []
        for part, whole in self._shares:
            counts.append((2 * count * part + whole) // (2 * whole))
            count -= counts[-1]
        return counts

    def locate(self, position: int) -> tuple[int, int]:
        """The source of a place in the run, and how many samples that source has given before."""
        for source, (part, whole) in enumerate(self._shares):
            taken = (2 * position * part + whole) // (2 * whole)
            if (2 * (position + 1) * part + whole) // (2 * whole) > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")
