"""Initial values as a function of the seed, the tensor's name and the global position."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fleetx.common.hashing import key_of
from fleetx.common.machine import thread_count
from fleetx.distributed.parameters.shard import Shard

_TILE = 256


def normal_values(shard: Shard, seed: int, std: float) -> NDArray[np.float32]:
    """Each tile of a global matrix has its own stream, so a rank draws only the tiles it meets."""
    whole = Shard.whole(shard.name, shard.global_shape)
    steps = [_TILE, max(1, _TILE // math.prod(shard.global_shape[2:]))]
    if len(shard.shape) == 3:  # a gated MLP's matrix, whose last axis is the long one
        steps.append(_TILE)
    key = key_of(seed, "initial", shard.name)
    values = np.empty(shard.shape, np.float32)

    def draw(place: tuple[int, ...]) -> None:
        tile = whole
        for axis, (number, step) in enumerate(zip(place, steps, strict=True)):
            tile = tile.narrow(axis, number * step, step)
        counter = [0] * (4 - len(place)) + list(reversed(place))
        stream = np.random.Generator(np.random.Philox(key=key, counter=counter))
        shared = tile.overlap(shard)
        drawn = stream.standard_normal(tile.shape, np.float32)[shared.within(tile)]
        values[shared.within(shard)] = drawn * np.float32(std)

    tiles = (
        range(span.start // step, -(-span.stop // step))
        for span, step in zip(shard.slices, steps, strict=False)
    )
    with ThreadPoolExecutor(thread_count()) as pool:
        list(pool.map(draw, product(*tiles)))
    return values
