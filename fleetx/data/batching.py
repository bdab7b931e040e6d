"""Steps and micro-batches, all derived from one number: the samples consumed by the whole job."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeVar

import numpy as np

# What a loss is a mean over. The examples of a pair, or of a generated group, have one prompt.
Unit = Literal["targets", "examples", "prompts"]
Item = TypeVar("Item")
Result = TypeVar("Result")

_BURST = 4  # items requested at once, since waking a thread costs as much as a small batch


@dataclass(frozen=True)
class Timeline:
    """Which samples each step takes."""

    epoch_size: int
    batch_size: int
    epochs: float | None = None  # None lets batches run on across the ends of epochs
    drop_last: bool = False
    earlier_epochs: Fraction = Fraction(0)  # on other data; they count among `epochs`

    @property
    def end(self) -> int | None:
        """The position at which the epochs are done."""
        if self.epochs is None:
            return None
        left = max(Fraction(str(self.epochs)) - self.earlier_epochs, Fraction(0))
        return math.ceil(left * self.epoch_size)

    def epochs_at(self, position: int) -> float:
        return float(self.earlier_epochs) + position / self.epoch_size

    def batch_at(self, position: int) -> range:
        """The next batch after `position` samples were consumed."""
        if self.epochs is None:
            return range(position, position + self.batch_size)
        left = self.epoch_size - position % self.epoch_size
        if left < self.batch_size and self.drop_last:
            position, left = position + left, self.epoch_size
        return range(position, position + min(left, self.batch_size))

    def after(self, batch: range) -> int:
        """The position after a batch. Dropped samples count as consumed."""
        return self.batch_at(batch.stop).start

    def steps_left(self, position: int) -> int | None:
        """Steps until the epochs are done; a fractional epoch is rounded up to a whole step."""
        if (end := self.end) is None:
            return None
        position = self.batch_at(position).start
        size, wanted = self.epoch_size, max(0, end - position)
        left = size - position % size  # of this epoch
        whole, rest = divmod(max(0, wanted - left), size)
        later = whole * self._steps(size, size) + self._steps(rest, size)
        return self._steps(min(wanted, left), left) + later

    def _steps(self, wanted: int, available: int) -> int:
        steps = -(-wanted // self.batch_size)
        return min(steps, available // self.batch_size) if self.drop_last else steps


@dataclass(frozen=True)
class Share:
    """One rank's samples for one forward pass."""

    samples: range
    counts: bool = True  # false for a filler that only keeps the rank in step with the others


def shares_of(batch: range, micro_size: int, rank: int, ranks: int) -> list[Share]:
    """Divides a batch so that all ranks make the same number of passes, of the same sizes."""
    shares, start = [], batch.start
    while start < batch.stop:
        size = max(1, min(micro_size, (batch.stop - start) // ranks))
        own = start + rank * size
        counts = own < batch.stop
        shares.append(Share(range(own, own + size) if counts else batch[:1], counts))
        start += ranks * size
    return shares


def prefetched(
    read: Callable[[Item], Result], items: Iterable[Item], workers: int, are_large: bool = False
) -> Generator[Result, None, None]:
    """`map(read, items)` that stays a few items ahead. An error comes when its item is due."""
    if workers == 0:
        yield from map(read, items)
        return
    burst, most = (1, workers + 1) if are_large else (_BURST, 2 * workers + _BURST)
    with ThreadPoolExecutor(workers, thread_name_prefix="prefetch") as pool:
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(pool.submit(read, item))
            if len(ahead) == most:
                for _ in range(burst):
                    yield ahead.popleft().result()
        for future in ahead:
            yield future.result()


def padded(sequences: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """With zeros at the end, which under causal attention change nothing before them."""
    batch = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    for row, tokens in zip(batch, sequences, strict=True):
        row[: len(tokens)] = tokens
    return batch
