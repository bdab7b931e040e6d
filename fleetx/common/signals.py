"""Signal handlers for the length of a block. Off the main thread, where Python allows none, these
do nothing."""

import ctypes
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERRUPT = signal.SIGURG  # ignored by default, so a late one does no harm
_SET_PARENT_DEATH_SIGNAL = 1  # from <sys/prctl.h>


@contextmanager
def handling(number: int, handler: Callable[[], None]) -> Iterator[None]:
    if not _is_main_thread():
        yield
        return
    previous = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def ringing(bell: socket.socket) -> Iterator[None]:
    """Sends each handled signal's number to `bell` at once, even while the main thread is in C."""
    if not _is_main_thread():
        yield
        return
    bell.setblocking(False)
    previous = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)


@contextmanager
def interruptible() -> Iterator[Callable[[Exception], None]]:
    """Yields the function by which another thread raises an error within this block."""
    thread, outer = threading.get_ident(), signal.getsignal(_INTERRUPT)
    pending: list[Exception] = []

    def handle() -> None:
        if pending:
            raise pending.pop()
        if callable(outer):
            outer(_INTERRUPT, None)

    def interrupt(error: Exception) -> None:
        pending.append(error)
        signal.pthread_kill(thread, _INTERRUPT)

    with handling(_INTERRUPT, handle):
        yield interrupt


def terminate_with_parent() -> None:
    """Asks Linux for a SIGTERM when this process's parent ends."""
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def terminate_quietly() -> None:
    """Removes the C handler by which Paddle reports a SIGTERM as a crash. A Python one stays."""
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
