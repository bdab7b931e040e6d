"""When one rank fails, all end, and each names the first cause.

The launcher shows the log of whichever failed rank comes first, and leaves other hosts running.
"""

import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fleetx.common.console import log
from fleetx.common.errors import BAD_INPUT, InputError, RankLostError, explain_os_error
from fleetx.common.signals import interruptible
from fleetx.distributed.control.plane import FAILURE, LOSS, ControlPlane

_GRACE_SECONDS = 1  # in which a rank may come to the same error by itself
_STUCK_SECONDS = 10
_LONGEST_MESSAGE = 2500  # the launcher shows a log's last 3,000 bytes


@contextmanager
def sharing_failures(control: ControlPlane) -> Iterator[None]:
    """For one command, on all ranks."""
    control.next_command()
    left = threading.Event()
    try:
        with interruptible() as interrupt:
            end = partial(_end_this_rank, control, left, interrupt)
            for topic in (FAILURE, LOSS):
                control.listen(topic, lambda _: threading.Thread(target=end, daemon=True).start())
            yield
    except Exception as error:
        left.set()
        control.announce(FAILURE, [control.rank, _message(control.rank, error)])
        fault = control.first_fault(_STUCK_SECONDS)
        if fault is None or fault[0] == control.rank or isinstance(error, InputError):
            raise
        raise RankLostError(fault[1]) from None
    finally:
        left.set()
        control.flush()


def first_cause(control: ControlPlane, error: Exception) -> str:
    """What went wrong first in the job, given the error that this rank has come to."""
    if isinstance(error, InputError):
        return str(error)
    fault = control.first_fault()
    return fault[1] if fault else _message(control.rank, error)


def _message(rank: int, error: Exception) -> str:
    if isinstance(error, RankLostError):
        return str(error)
    if isinstance(error, InputError):
        return f"rank {rank}: {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"rank {rank}: {explain_os_error(error)}"
    trace = "".join(traceback.format_exception(error)).rstrip()
    return f"rank {rank} failed:\n{trace[-_LONGEST_MESSAGE:]}"


def _end_this_rank(
    control: ControlPlane, left: threading.Event, interrupt: Callable[[Exception], None]
) -> None:
    if left.wait(_GRACE_SECONDS) or not (fault := control.first_fault()):
        return
    interrupt(RankLostError(fault[1]))
    if not left.wait(_STUCK_SECONDS):  # a collective in C waits for the failed rank
        log.error(fault[1])
        os._exit(BAD_INPUT)
