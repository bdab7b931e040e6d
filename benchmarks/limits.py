"""What the hardware can do, as the simplest operations show it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.turns import PEER_SETTINGS, Contestant, end_turn

_SECONDS_PER_TURN = 0.5
_SIDE = 1536
_STREAMED_VALUES = 1 << 27  # far more than any cache holds


@dataclass(frozen=True)
class Limit:
    unit: str  # 1e9 of what is counted, per second
    measures: list[Callable[..., None]]  # the fastest counts
    settings: dict[str, str] = field(default_factory=dict)

    def contestants(self) -> list[Contestant]:
        return [Contestant(f.__name__, f, self.settings, PEER_SETTINGS) for f in self.measures]


def multiply_torch(dtype: str = "float32") -> None:
    import torch

    a, b, c = torch.randn(3, _SIDE, _SIDE, dtype=getattr(torch, dtype))
    _repeat(lambda: torch.mm(a, b, out=c), 2 * _SIDE**3)


def multiply_fleetx(dtype: str = "float32") -> None:
    import paddle

    from fleetx.ops.linear import matmul

    a, b, c = paddle.randn([3, _SIDE, _SIDE])
    a, b = a.astype(dtype), b.astype(dtype)
    _repeat(lambda: matmul(a, b, c, (_SIDE, _SIDE, _SIDE)), 2 * _SIDE**3)


def read() -> None:
    import torch

    rows, vector = torch.ones(_STREAMED_VALUES // 1024, 1024), torch.ones(1024)
    _repeat(lambda: torch.mv(rows, vector), 4 * _STREAMED_VALUES)


def update() -> None:
    import torch

    a, b = torch.ones(2, _STREAMED_VALUES)
    _repeat(lambda: a.add_(b), 12 * _STREAMED_VALUES)


def _repeat(operation: Callable[[], object], work: int) -> None:
    while True:
        stop, done = time.perf_counter() + _SECONDS_PER_TURN, 0
        while time.perf_counter() < stop:
            operation()
            done += work
        end_turn(done)


MATMULS = Limit("GFLOP/s", [multiply_torch, multiply_fleetx])
BFLOAT16_MATMULS = Limit(MATMULS.unit, MATMULS.measures, {"dtype": "bfloat16"})
READING = Limit("GB/s", [read])
UPDATING = Limit("GB/s", [update])
