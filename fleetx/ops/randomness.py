"""Counter-based randomness: a hash of the seed and of a place in the run.

No generator state exists, so recompute, resume and every parallel layout see the same values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from paddle.base import core

from fleetx.common.hashing import key_of
from fleetx.ops import gpu


@dataclass(frozen=True)
class Place:
    """Where the running micro-batch lies."""

    seed: int = 0
    first_sample: int = 0  # counted over the whole run and job


_current = Place()


def current_place() -> Place:
    return _current


@contextmanager
def at(place: Place) -> Iterator[None]:
    """Runs a forward pass at `place`."""
    global _current
    previous, _current = _current, place
    try:
        yield
    finally:
        _current = previous


def seed_paddle(*parts: object) -> None:
    """Makes Paddle's own random ops, from here on, a function of `parts`."""
    for generator in generators():
        generator.manual_seed(key_of(*parts) >> 1)


def generators() -> list[Any]:
    """The CPU's and this rank's GPU's. `paddle.seed` would visit every GPU of the host."""
    index, of_cpu = gpu.index(), core.default_cpu_generator()
    return [of_cpu] if index is None else [of_cpu, core.default_cuda_generator(index)]


def paddle_seed() -> int:
    """The seed that Paddle's own random ops were last given."""
    return core.default_cpu_generator().initial_seed()
