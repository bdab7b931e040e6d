"""The hashes behind initial weights, sample order, dropout and sampling. All runs rest on them."""

import hashlib

import numpy as np
from numpy.typing import NDArray

COLUMN_STEP, COLUMN_FACTORS = 0x9E3779B9, (0x85EBCA6B, 0xC2B2AE35)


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


def column_bits(keys: NDArray[np.uint64], columns: NDArray[np.integer]) -> NDArray[np.uint32]:
    """32 bits for each column of a row's key, with broadcasting. Kernels have it in hashing.h."""
    u32 = np.uint32
    x = columns.astype(u32) * u32(COLUMN_STEP) + keys.astype(u32)
    x = (x ^ (x >> u32(16))) * u32(COLUMN_FACTORS[0])
    x = (x ^ (x >> u32(13)) ^ (keys >> np.uint64(32)).astype(u32)) * u32(COLUMN_FACTORS[1])
    return x ^ (x >> u32(16))
