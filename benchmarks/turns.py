"""Lets processes take short turns, so that a machine whose speed drifts slows them all alike.

A contestant is a function that calls `end_turn` after each piece of work, for as long as that
returns. It runs in a process of its own, and sleeps while the others have their turns.
"""

import importlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from fleetx.common.machine import hush_paddle_import, peak_resident_bytes, thread_count

ROOT = Path(__file__).resolve().parents[1]
# fleetx makes these settings for itself.
PEER_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "OMP_NUM_THREADS": str(thread_count()),
    "RAYON_NUM_THREADS": str(thread_count()),
}
_SETTLE_SECONDS = 0.25  # idle OpenMP threads spin for 0.2 s before they sleep
_ENVIRONMENT = dict(os.environ)  # before an import of Paddle limits it to one thread
hush_paddle_import()

_line: IO[str]
_started = 0.0


@dataclass(frozen=True)
class Contestant:
    name: str
    function: Callable[..., None]
    settings: dict[str, Any] = field(default_factory=dict)  # its arguments, as JSON
    environment: dict[str, str] = field(default_factory=dict)
    ranks: int = 1


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)  # work per second, in each timed turn
    peak_bytes: int = 0  # of the fullest rank
    answer: Any = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def median_round(self, other: "Result") -> tuple[float, float]:
        """Both rates in the round with the median ratio. A round's turns lie closest in time."""
        rounds = sorted(zip(self.rates, other.rates, strict=True), key=lambda x: x[0] / x[1])
        return rounds[(len(rounds) - 1) // 2]

    def ratio_to(self, other: "Result") -> float:
        own, others = self.median_round(other)
        return own / others


def end_turn(work: float, answer: Any = None) -> None:
    """Reports the work since the last call, and waits for the next turn."""
    report_turn(work / (time.perf_counter() - _started), peak_resident_bytes(), answer)


def report_turn(rate: float, peak_bytes: int, answer: Any = None) -> None:
    """`end_turn` for a contestant that times only a part of its turn, or another program."""
    global _started
    print(json.dumps([rate, peak_bytes, answer]), file=_line, flush=True)
    if not _line.readline():
        os._exit(0)  # spares a training run its last checkpoint
    _started = time.perf_counter()


def take_turns(contestants: Sequence[Contestant], rounds: int) -> dict[str, Result]:
    """Each one's first turn is a warm-up, and is not timed."""
    results = {contestant.name: Result() for contestant in contestants}
    with ExitStack() as stack:
        turns = {one.name: stack.enter_context(_running(one)) for one in contestants}
        for _ in range(rounds):
            for name, result in results.items():
                time.sleep(_SETTLE_SECONDS)
                rates, peaks, answers = zip(*turns[name](), strict=True)
                result.rates.append(min(rates))
                result.peak_bytes, result.answer = max(peaks), answers[0]
    return results


@contextmanager
def _running(contestant: Contestant) -> Iterator[Callable[[], list[Any]]]:
    """Yields a function that gives the contestant a turn, and returns each rank's report."""
    function, ranks = contestant.function, str(contestant.ranks)
    launch = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", ranks]
    command = [sys.executable, *(launch if contestant.ranks > 1 else []), __file__]
    command += [function.__module__, function.__name__, json.dumps(contestant.settings)]
    environment = _ENVIRONMENT | contestant.environment | {"PYTHONPATH": str(ROOT)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(folder / "turns"))
        server.listen()
        log = stack.enter_context((folder / "output.txt").open("w"))
        process = stack.enter_context(
            subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        )
        lines: list[IO[str]] = []

        def fail() -> None:
            process.wait()
            sys.exit(f"{contestant.name} failed:\n{(folder / 'output.txt').read_text()[-4000:]}")

        def reports() -> list[Any]:
            return [json.loads(line.readline() or fail()) for line in lines]

        def turn() -> list[Any]:
            for line in lines:
                print(file=line, flush=True)
            return reports()

        server.settimeout(1)
        while len(lines) < contestant.ranks:
            try:
                connection = stack.enter_context(server.accept()[0])
                lines.append(stack.enter_context(connection.makefile("rw")))
            except TimeoutError:
                if process.poll() is not None:
                    fail()
        reports()
        yield turn


def _compete(module: str, function: str, settings: str) -> None:
    global _line
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("turns")
        _line = connection.makefile("rw")
        getattr(importlib.import_module(module), function)(**json.loads(settings))


if __name__ == "__main__":
    from benchmarks import turns  # the copy that the contestants import

    turns._compete(*sys.argv[1:])
