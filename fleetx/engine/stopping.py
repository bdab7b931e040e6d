"""Ctrl-C and SIGTERM ask for a checkpoint and an orderly end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0  # 0 while there is none


class StepAbandonedError(Exception):
    """Leaves a step before its update, when nothing has changed yet."""


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def handle(number: int, _: object) -> None:
        # The launcher repeats SIGTERM, so only a second Ctrl-C means "now".
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    previous = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
