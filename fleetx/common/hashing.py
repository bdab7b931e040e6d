"""The hashes behind initial weights, sample order and dropout. Changing them changes every run."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def key_of(*parts: object) -> int:
    """A 64-bit key for a few names and numbers."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(keys: NDArray[np.uint64], counters: NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64's output number `counters` for the seeds `keys`, with broadcasting."""
    x = keys + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
