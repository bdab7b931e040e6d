"""Which source each place of a run draws from, and which of that source's samples."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetx.data.samples import EarlierData, order_key, sample_indices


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


class BlendOrder:
    """Each source has epochs of its own, which a seed shuffles."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int | None) -> None:
        self.sizes, self.seed, self._blend = sizes, seed, Blend(weights)
        total = sum(weights)
        self.shares = [weight / total for weight in weights]
        self._orders, self._skipped = list(range(len(sizes))), [0] * len(sizes)

    def at(self, positions: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each place, its source and its sample within that source."""
        located = [self._blend.locate(position) for position in positions]
        owners, indices = np.array(located, np.int64).reshape(-1, 2).T
        for number in np.unique(owners).tolist():
            key = None if self.seed is None else order_key(self.seed, self._orders[number])
            places = indices[owners == number] + self._skipped[number]
            indices[owners == number] = sample_indices(places, self.sizes[number], key)
        return owners, indices

    def follow(
        self,
        identity: dict[str, Any],
        earlier: Sequence[EarlierData],
        sources_of: Callable[[dict[str, Any]], list[Any]],
    ) -> None:
        """A source that the run has read before goes on in the order that it first had.

        `sources_of` gives what decides each source's samples, from the identity of some data.
        """
        own = sources_of(identity)
        for data in reversed(earlier):
            taken = Blend(data.identity.get("weights", [1])).taken(data.taken)
            for order, source in enumerate(sources_of(data.identity)):
                if source in own:
                    self._orders[own.index(source)] = order
                    self._skipped[own.index(source)] += taken[order]

    @property
    def stored_weights(self) -> list[float]:
        return [round(share, 12) for share in self.shares]

    def epochs(self, taken: int) -> list[float]:
        """Of each source, in so many samples."""
        return [taken * x / size for x, size in zip(self.shares, self.sizes, strict=True)]
