"""Counter-based randomness: a hash of the seed and of a place in the run.

No generator state exists, so recompute, resume and every parallel layout see the same values.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from paddle.base import core

from fleetx.common.hashing import key_of
from fleetx.ops import gpu
from fleetx.ops.runtime import assigned


@dataclass(frozen=True)
class Place:
    """Where the running micro-batch lies."""

    seed: int = 0
    first_sample: int = 0  # counted over the whole run and job


_current = ContextVar("place", default=Place())  # noqa: B039  # it is frozen


def current_place() -> Place:
    return _current.get()


def at(place: Place) -> AbstractContextManager[object]:
    """Runs a forward pass at `place`."""
    return assigned(_current, place)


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
