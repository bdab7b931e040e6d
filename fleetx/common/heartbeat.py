"""This process's signs of life, which the watchdog and the cache's locks pass on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

START_UP = "start-up"


class Heartbeat:
    def __init__(self) -> None:
        self.count = 0
        self.activity = START_UP  # for messages, as in "rank 3 is in step 12"
        self._waiting_threads: set[int] = set()

    def beat(self) -> None:
        """Call when a piece of work is done: a kernel, a micro-batch, a block of a file."""
        self.count += 1

    def begin(self, activity: str) -> None:
        self.activity = activity
        self.beat()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for another process, so that a stall is not blamed on this one."""
        self._waiting_threads.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._waiting_threads.discard(thread)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting_threads)


heartbeat = Heartbeat()
