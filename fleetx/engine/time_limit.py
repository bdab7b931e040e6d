"""`Engine.max_time`: asks the run to stop while there is still time to save it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CLOSING_SECONDS = 6  # for Python's start, and to leave the step, draw the curves and exit
_SPARE_SHARE, _MOST_SPARE_SECONDS = 0.01, 60  # for a busy machine
_POLL_SECONDS = 0.1


@contextmanager
def stopping_by(
    deadline: float, save_seconds: Callable[[], float], stop: Callable[[], None]
) -> Iterator[None]:
    """`deadline` is a `time.monotonic()`."""
    has_ended = threading.Event()
    deadline -= min(_SPARE_SHARE * (deadline - time.monotonic()), _MOST_SPARE_SECONDS)

    def watch() -> None:
        # The last save may have to wait for one that is under way.
        while time.monotonic() + 2 * save_seconds() + _CLOSING_SECONDS < deadline:
            if has_ended.wait(_POLL_SECONDS):
                return
        stop()

    threading.Thread(target=watch, name="time limit", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
