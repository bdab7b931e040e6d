"""Names the rank that a job is waiting for, and ends the job after `Distributed.stall_timeout`.

Each rank sums up its part of the tree in a pulse to its neighbours. Rank 0 judges the whole job,
and the others judge only a parent that has fallen silent. Time is counted in rounds of this
thread, so a job that was suspended as a whole does not wake up stalled.
"""

import math
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from fleetx.common.console import log
from fleetx.common.heartbeat import START_UP, heartbeat
from fleetx.distributed.control.plane import FAILURE, ControlPlane
from fleetx.distributed.control.sentinel import sentinel

BUSY_TIMEOUTS = 10  # a rank that computes but finishes nothing gets so many
_STALL, _NO_RANK = "stall", -1
_WARNING_SECONDS = 60
_ROUND_SECONDS = 5
_SILENT_ROUNDS = 3
_STACK_SECONDS = 3
_SENTINEL_GRACE_SECONDS = 20  # in which the ranks end by themselves, with a better message
_BUSY_CORES, _BUSY_BYTES_PER_SECOND = 0.2, 1 << 16
_IDLE_FILES = ("threading.py", "queue.py", "thread.py")


class State(IntEnum):
    """The higher, the likelier that the others are waiting for this rank."""

    WAITING = 0
    WORKING = 1
    SILENT = 2


class Suspect(NamedTuple):
    state: int
    seconds: float  # since it last finished something, or answered
    rank: int
    activity: str

    def __str__(self) -> str:
        if self.state == State.SILENT:
            return f"rank {self.rank}, which has not answered for {self.seconds:.0f} s"
        return f"rank {self.rank}, which is in {self.activity}"


class Pulse(NamedTuple):
    """Of a rank and all below it."""

    quiet: float  # seconds since any of them finished a piece of work
    idle: float  # since any of them did so, computed, or moved data
    suspect: Suspect


@contextmanager
def watching(control: ControlPlane, timeout: float, on_gpu: bool = False) -> Iterator[None]:
    """A stall becomes a failure of the job. With a negative `timeout` it only gets a warning."""
    timeout = timeout if timeout > 0 else math.inf
    watchdog, done = Watchdog(control, timeout, on_gpu), threading.Event()

    def watch() -> None:
        while not done.wait(watchdog.round_seconds):
            feed()
            if watchdog.ends_the_job():
                return

    heartbeat.begin(START_UP)
    with sentinel(control.rank, timeout + _SENTINEL_GRACE_SECONDS) as feed:
        threading.Thread(target=watch, name="control-watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()


class Watchdog:
    def __init__(self, control: ControlPlane, timeout: float, on_gpu: bool) -> None:
        self._control, self._timeout, self._on_gpu = control, timeout, on_gpu
        self.round_seconds = min(timeout / 10, _ROUND_SECONDS)
        self._beats, self._quiet, self._idle = heartbeat.count, 0.0, 0.0
        self._usage: np.ndarray | None = None
        self._silence = {peer.rank: 0.0 for peer in control.neighbours}
        self._heard: dict[int, Pulse] = {}
        self._warn_at = self._first_warning = min(timeout / 2, _WARNING_SECONDS)
        control.listen(_STALL, self._show_stack)

    def ends_the_job(self) -> bool:
        """Runs one round."""
        control, pulse = self._control, self._take_pulse()
        control.pulse(pulse)
        if control.parent:
            silence = self._silence[control.parent.rank]
            suspect = Suspect(State.SILENT, silence, control.parent.rank, "")
            pulse = Pulse(min(pulse.quiet, silence), min(pulse.idle, silence), suspect)
        if pulse.quiet < self._first_warning:
            self._warn_at = self._first_warning
        elif pulse.quiet >= self._warn_at:
            log.warning(f"no progress for {pulse.quiet:.0f} s; waiting for {pulse.suspect}")
            self._warn_at *= 4
        if pulse.idle < self._timeout and pulse.quiet < BUSY_TIMEOUTS * self._timeout:
            return False
        message = (
            f"no rank has made progress for {pulse.quiet:.0f} s (Distributed.stall_timeout); the "
            f"job was waiting for {pulse.suspect}"
        )
        if pulse.suspect.state != State.SILENT:
            control.announce(_STALL, [pulse.suspect.rank, message])
            control.first_fault(_STACK_SECONDS)
        control.announce_below(FAILURE, [_NO_RANK, message])
        return True

    def _take_pulse(self) -> Pulse:
        for rank in self._silence:
            self._silence[rank] += self.round_seconds
            if heard := self._control.pulses.pop(rank, None):
                self._heard[rank] = Pulse(heard[0], heard[1], Suspect(*heard[2]))
                self._silence[rank] = 0
        pulses = [self._own_pulse(), *(self._pulse_of(x.rank) for x in self._control.children)]
        quiet, idle, suspects = zip(*pulses, strict=True)
        return Pulse(min(quiet), min(idle), max(suspects))

    def _own_pulse(self) -> Pulse:
        if self._beats != heartbeat.count:
            self._beats, self._quiet, self._idle, self._usage = heartbeat.count, 0, 0, None
        else:
            self._quiet += self.round_seconds
            self._idle = 0 if self._is_busy() else self._idle + self.round_seconds
        state = State.WAITING if heartbeat.is_waiting else State.WORKING
        suspect = Suspect(state, self._quiet, self._control.rank, heartbeat.activity)
        return Pulse(self._quiet, self._idle, suspect)

    def _pulse_of(self, child: int) -> Pulse:
        silence, suspect = self._silence[child], Suspect(State.WAITING, 0, child, START_UP)
        quiet, idle, suspect = self._heard.get(child, (0, 0, suspect))
        if silence >= _SILENT_ROUNDS * self.round_seconds:
            suspect = Suspect(State.SILENT, silence, child, suspect.activity)
        return Pulse(quiet + silence, idle + silence, suspect)

    def _is_busy(self) -> bool:
        """Whether code that gives no heartbeat, such as a module's own, is at work."""
        if self._on_gpu and heartbeat.activity != START_UP:  # waiting for a GPU takes a whole core
            return False
        process, before = psutil.Process(), self._usage
        own = _usage([process])
        children = _usage(process.children(recursive=True))  # such as a compiler
        self._usage = _usage([process]) + children  # anew, or looking would count as work
        if before is None:
            return False
        cpu, data = (own + children - before) / self.round_seconds
        return bool(cpu > _BUSY_CORES or data > _BUSY_BYTES_PER_SECOND)

    def _show_stack(self, stall: tuple[int, str]) -> None:
        rank, message = stall
        if rank == self._control.rank:
            self._control.announce(FAILURE, [_NO_RANK, f"{message}\n{_stacks()}"])


def _usage(processes: list[psutil.Process]) -> np.ndarray:
    """The CPU seconds that they have taken, and the bytes that they have read and written."""
    usage = np.zeros(2)
    for process in processes:
        with suppress(psutil.Error, OSError, AttributeError, ValueError):  # not all count I/O
            usage[0] += sum(process.cpu_times()[:4])
            usage[1] += (io := process.io_counters()).read_chars + io.write_chars
    return usage


def _stacks() -> str:
    """The main thread's, and those of the other threads that have work, such as a save."""
    frames, lines = sys._current_frames(), []
    for thread in threading.enumerate():
        if (frame := frames.get(thread.ident or 0)) is None or thread.name.startswith("control"):
            continue
        is_main = thread is threading.main_thread()
        if is_main or Path(frame.f_code.co_filename).name not in _IDLE_FILES:
            lines.append(f"Its {'main' if is_main else thread.name} thread, last call last:\n")
            lines += traceback.format_stack(frame, limit=10 if is_main else 5)
    return "".join(lines).rstrip()
