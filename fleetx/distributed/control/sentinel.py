"""A small process that ends a rank whose watchdog cannot run.

A call that hangs while it holds the GIL, as a read of a GPU tensor can, freezes all Python threads.
This file is also that process's program, so it imports only from the standard library.
"""

import faulthandler
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DUMP = signal.SIGVTALRM  # no scheduler sends this one
_STDIN, _STDERR = 0, 2


@contextmanager
def sentinel(rank: int, seconds: float) -> Iterator[Callable[[], None]]:
    """Yields the function that must be called at least every `seconds`."""
    if math.isinf(seconds):
        yield lambda: None
        return
    command = [sys.executable, "-I", "-S", __file__, *map(str, (rank, os.getpid(), seconds))]
    process = subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )

    def feed() -> None:
        assert process.stdin
        with suppress(OSError, ValueError):  # it has ended
            process.stdin.write(b".")

    faulthandler.register(_DUMP, _STDERR)  # its handler needs no GIL
    with process:
        try:
            yield feed
        finally:
            process.kill()
            faulthandler.unregister(_DUMP)


def _guard(rank: str, pid: int, seconds: float) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals all of a job's processes
    silence = 0
    while silence < seconds:
        is_fed = select.select([_STDIN], [], [], 1)[0]
        if os.getppid() != pid or (is_fed and not os.read(_STDIN, 4096)):
            return
        silence = 0 if is_fed or _is_suspended(pid) else silence + 1
    os.kill(pid, _DUMP)
    time.sleep(1)
    if select.select([], [_STDERR], [], 0)[1]:  # a full pipe may be what froze it
        message = f"rank {rank} was frozen for {silence} s (Distributed.stall_timeout) in the calls"
        with suppress(OSError):
            os.write(_STDERR, f"error: {message} above\n".encode())
    os.kill(pid, signal.SIGKILL)


def _is_suspended(pid: int) -> bool:
    """A job may be paused as a whole. If only this rank is, the other ranks end the job."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
    return False


if __name__ == "__main__":
    _guard(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
