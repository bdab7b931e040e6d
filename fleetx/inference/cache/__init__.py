"""What a model remembers of the sequences that it decodes.

A cache keeps the books: which sequences there are, and where their tokens lie. Each mixer has its
own state in it, by its layer's name and in a shape of its choice.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from paddle import Tensor

from fleetx.inference.search import Search
from fleetx.nn.context import Context


class Cache(Context, ABC):
    reused: list[int]  # for each prompt of the latest `prefills`, the tokens that no pass computes

    @abstractmethod
    def prefills(
        self, prompts: list[list[int]], joins: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each pass, its tokens, and the places among them at which prompts end."""

    @abstractmethod
    def extend(self, parents: list[int], tokens: list[int]) -> np.ndarray | Tensor:
        """In the next pass, sequence i adds `tokens[i]` to `parents[i]`. Returns its input."""

    @abstractmethod
    def most_bytes(self, searches: Sequence[Search]) -> int:
        """That these need with their reserved tokens. It knows the sizes after a prefill."""

    def run(self, step: Callable[[Tensor], Tensor], x: Tensor, weights: list[Tensor]) -> Tensor:
        """`step(x)`, for a pass after `extend` whose layers allow a replay."""
        return step(x)
