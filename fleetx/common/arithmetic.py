"""Ways to divide a number of ranks, heads or samples."""

import math
from collections.abc import Iterator

import numpy as np


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, min(math.isqrt(number), 1 << 16) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def factorisations(number: int, factors: int) -> Iterator[tuple[int, ...]]:
    if factors == 1:
        yield (number,)
        return
    for first in divisors(number):
        yield from ((first, *rest) for rest in factorisations(number // first, factors - 1))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the longest beginning that two sequences have in common."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
