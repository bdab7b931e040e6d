"""What the hardware can do, as PyTorch's simplest operations show it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.turns import PEER_ALLOCATOR, Contestant, end_turn
from fleetx.common.machine import thread_count

_SECONDS_PER_TURN = 0.5
_STREAMED_VALUES = 1 << 27  # far more than any cache holds


@dataclass(frozen=True)
class Limit:
    name: str
    unit: str  # 1e9 of what `measure` counts, per second
    measure: Callable[[], None]

    def contestant(self) -> Contestant:
        huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"}
        return Contestant(self.name, self.measure, environment=PEER_ALLOCATOR | huge_pages)


def multiply() -> None:
    import torch

    size = 2000  # no power of two, whose rows would share cache sets
    a, b, c = torch.randn(3, size, size)
    _repeat(lambda: torch.mm(a, b, out=c), 2 * size**3)


def read() -> None:
    import torch

    rows, vector = torch.ones(_STREAMED_VALUES // 1024, 1024), torch.ones(1024)
    _repeat(lambda: torch.mv(rows, vector), 4 * _STREAMED_VALUES)


def update() -> None:
    import torch

    a, b = torch.ones(2, _STREAMED_VALUES)
    _repeat(lambda: a.add_(b), 12 * _STREAMED_VALUES)


def _repeat(operation: Callable[[], object], work: int) -> None:
    import torch

    torch.set_num_threads(thread_count())
    while True:
        stop, done = time.perf_counter() + _SECONDS_PER_TURN, 0
        while time.perf_counter() < stop:
            operation()
            done += work
        end_turn(done)


PRODUCTS = Limit("matrix product", "GFLOP/s", multiply)
READING = Limit("reading memory", "GB/s", read)
UPDATING = Limit("updating memory", "GB/s", update)
