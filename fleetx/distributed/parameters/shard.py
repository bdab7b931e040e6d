"""The descriptor that tells a tensor what it is a piece of."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shard:
    """A rectangular slice of a named global tensor.

    The tensor that holds it has the slice's values first, in row-major order, and then any padding.
    """

    name: str
    global_shape: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> Shard:
        return cls(name, tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.offset, self.shape, strict=True))

    def narrow(self, axis: int, start: int, length: int) -> Shard:
        """Positions [start, start + length) of one axis of this shard, as far as they exist."""
        start = min(start, self.shape[axis])
        offset, shape = list(self.offset), list(self.shape)
        offset[axis] += start
        shape[axis] = min(length, shape[axis] - start)
        return replace(self, offset=tuple(offset), shape=tuple(shape))

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, Shard]]:
        """Its values from `start` to `stop` in row-major order, as slices with their first values.

        An end within a row takes a slice of its own, so there are fewer than two for each axis.
        """
        position, stop = max(start, 0), min(stop, self.size)
        while position < stop:
            piece = self
            for axis, length in enumerate(self.shape):
                stride = math.prod(self.shape[axis + 1 :])
                whole_steps = 0 if position % stride else (stop - position) // stride
                piece = piece.narrow(axis, position // stride % length, whole_steps or 1)
                if whole_steps:
                    break
            yield position, piece
            position += piece.size

    def overlap(self, other: Shard) -> Shard:
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        shape = tuple(max(0, stop - start) for start, stop in zip(starts, stops, strict=True))
        return replace(self, offset=starts, shape=shape)

    def within(self, outer: Shard) -> tuple[slice, ...]:
        """The index of this shard in an array that holds `outer`."""
        pairs = zip(self.slices, outer.offset, strict=True)
        return tuple(slice(own.start - origin, own.stop - origin) for own, origin in pairs)

    def renamed(self, name: str) -> Shard:
        return replace(self, name=name)
