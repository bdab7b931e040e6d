"""On Ctrl-C, SIGTERM, SIGUSR1 or SIGHUP to any rank, or when time is up, all ranks save and stop.

A step may take longer than the scheduler waits. But forward and backward only read the weights, so
a second thread saves the last finished step while the main thread is still within the next.
Whatever alters the run happens in a critical section, and the ranks agree on which one is the last.
"""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from fleetx.common.console import log
from fleetx.common.errors import BAD_INPUT
from fleetx.common.signals import handling, interruptible, ringing
from fleetx.distributed.control.plane import ControlPlane

_WORK_ENDED = 0
TIME_IS_UP, _SAVE_FAILED = 254, 255  # no signals: the run itself asks to stop
_PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_CALLS = (signal.SIGINT, *_PREEMPTIONS, TIME_IS_UP, _SAVE_FAILED, _WORK_ENDED)
_GRACE_SECONDS = 1  # in which a short step ends by itself, and leaves the process groups usable
_STUCK_SECONDS = 10
_CLOSING_SECONDS = 6  # for Python's start, and to leave the step, draw the curves and exit
_SPARE_SHARE, _MOST_SPARE_SECONDS = 0.01, 60  # of the time left, for a busy machine
_POLL_SECONDS = 0.1


class StoppedError(Exception):
    """Takes the main thread out of work whose result is no longer wanted."""


class PreemptionHandler:
    """While it is entered, those signals do not end the process."""

    def __init__(self, control: ControlPlane, deadline: float | None = None) -> None:
        """`deadline` is the `time.monotonic()` by which the process must have ended."""
        self._control, self._deadline, self._turn = control, deadline, threading.Condition()
        self._begun = self._done = 0  # critical sections
        self._last: float | None = math.inf  # None while the ranks are agreeing on it
        self.signal = 0  # that the ranks have agreed to stop on
        self._ctrl_c_count = 0
        self._has_left = self._has_failed = False  # the main thread
        self._error: Exception | None = None

    def __enter__(self) -> "PreemptionHandler":
        self._stack = stack = ExitStack()
        self._ear, self._bell = map(stack.enter_context, socket.socketpair())
        stack.enter_context(ringing(self._bell))
        stack.enter_context(handling(signal.SIGINT, self._count_ctrl_c))
        for number in _PREEMPTIONS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                stack.enter_context(handling(number, lambda: None))  # the launcher repeats SIGTERM
        self._control.listen("signal", self.request)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if self.signal and not failure:  # a further SIGTERM must not end a rank before that
                self._control.leave("stopped")

    def request(self, number: int = _SAVE_FAILED) -> None:
        with suppress(OSError):  # the run has ended
            self._bell.send(bytes([number]))

    @contextmanager
    def critical_section(self) -> Iterator[None]:
        """All ranks must enter these in the same order, among their collectives."""
        with self._turn:
            self._turn.wait_for(lambda: self._last is not None)
            if self._begun == self._last:
                raise StoppedError
            self._begun += 1
        yield
        with self._turn:
            self._done += 1
            self._turn.notify_all()

    def run(
        self,
        work: Callable[[], None],
        save: Callable[[], None],
        save_seconds: Callable[[], float] = lambda: 0,
    ) -> int:
        """Returns the signal that cut `work` short, or 0. `save` then ran on another thread."""
        cut_short = False
        try:
            with interruptible() as interrupt:
                watch = partial(self._watch, save, save_seconds, interrupt)
                watcher = threading.Thread(target=watch, name="control-stop", daemon=True)
                watcher.start()
                work()
        except BaseException as error:
            # Paddle wraps errors from within backward, and a peer may have left a collective.
            cut_short = isinstance(error, Exception) and self._done == self._last
            if not cut_short:
                self._has_failed = True
                raise
        finally:
            with self._turn:
                self._has_left = True
                self._turn.notify_all()
            self.request(_WORK_ENDED)  # the bell stays open, since signals still ring it
        watcher.join()
        if self._error:
            raise self._error
        return self.signal if cut_short else 0

    def _count_ctrl_c(self) -> None:
        self._ctrl_c_count += 1
        if self._ctrl_c_count > 1:
            raise KeyboardInterrupt

    def _watch(
        self,
        save: Callable[[], None],
        save_seconds: Callable[[], float],
        interrupt: Callable[[Exception], None],
    ) -> None:
        try:
            number = self._next_signal(save_seconds)
            if self._has_failed or not self._agree(number):
                return
            if self.signal == TIME_IS_UP:
                log.info("stopping, to end within Engine.max_time")
            elif self.signal != _SAVE_FAILED:
                log.info(f"stopping on {signal.Signals(self.signal).name}")
            self._wait(lambda: self._done == self._last or self._has_failed)
            if not self._has_failed:
                threading.current_thread().name = "save"  # the watchdog shows its stack from now on
                save()
        except Exception as error:
            self._error = error
        if not self._wait(lambda: self._has_left, _GRACE_SECONDS):
            interrupt(StoppedError())
            if self._control.size > 1 and not self._wait(lambda: self._has_left, _STUCK_SECONDS):
                log.warning(self._error or "ending within a collective that cannot be left")
                self._control.flush()
                status = 0 if self.signal == TIME_IS_UP else 128 + self.signal
                os._exit(BAD_INPUT if self._error else status)

    def _next_signal(self, save_seconds: Callable[[], float]) -> int:
        """0 if the work ends first. Only rank 0's clock counts."""
        end = math.inf
        if self._deadline and self._control.rank == 0:
            spare = min(_SPARE_SHARE * (self._deadline - time.monotonic()), _MOST_SPARE_SECONDS)
            end = self._deadline - spare - _CLOSING_SECONDS
            self._ear.settimeout(_POLL_SECONDS)
        # The last save may have to wait for one that is under way.
        while time.monotonic() + 2 * save_seconds() < end:
            with suppress(TimeoutError):
                heard = self._ear.recv(1) or bytes([_WORK_ENDED])
                if heard[0] in _CALLS:
                    return heard[0]
        return TIME_IS_UP

    def _agree(self, number: int) -> bool:
        """Whether any rank had a signal. One whose work has ended takes part too."""
        if number:
            self._control.announce("signal", number)
        with self._turn:
            last, self._last = self._begun, None
        try:
            own = [last, number]
            last, self.signal = self._control.decide(
                "the stop",
                lambda: own,
                lambda ranks: list(map(max, zip(*ranks, strict=True))),
                lane="stop",
            )
        finally:
            with self._turn:
                self._last = last
                self._turn.notify_all()
        return bool(self.signal)

    def _wait(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        with self._turn:
            return self._turn.wait_for(condition, seconds)
