"""File locks on which no process waits without a bound."""

import math
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat

SILENT_SECONDS = 30.0  # without a sign that the holder lives
STUCK_SECONDS = 1800.0  # without a sign that its work advances
_POLL_SECONDS = 1


def stale_lock_advice(path: Path) -> str:
    return (
        f"If none is running, delete the lock file {path}, which outlives a killed process on a "
        "file system without flock"
    )


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Waits for the holder of the lock as long as that process advances with `work`."""
    lock, sign, done = FileLock(path), path.with_name(f"{path.name}.alive"), threading.Event()
    with heartbeat.waiting():
        _acquire(lock, sign, work)
    thread = threading.Thread(target=_give_signs, args=(sign, done), daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        thread.join()
        sign.unlink(missing_ok=True)
        lock.release()


def _give_signs(sign: Path, done: threading.Event) -> None:
    for number in count():
        with suppress(OSError):  # on a full disk, the work itself reports the error
            sign.write_text(f"{heartbeat.count} {number}")
        if done.wait(_POLL_SECONDS):
            return


def _acquire(lock: FileLock, sign: Path, work: str) -> None:
    seen = ["", ""]
    lived = advanced = time.monotonic()
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=min(_POLL_SECONDS, SILENT_SECONDS))
            return
        now = time.monotonic()
        with suppress(OSError, ValueError):
            beats, number = sign.read_text().split()
            lived = lived if number == seen[1] else now
            if beats != seen[0]:
                advanced = now
                heartbeat.beat()
            seen = [beats, number]
        if now - lived > SILENT_SECONDS or now - advanced > STUCK_SECONDS:
            raise InputError(
                f"another process began {work}, and has made no progress for "
                f"{math.floor(now - advanced)} seconds. {stale_lock_advice(Path(lock.lock_file))}"
            )


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. It first removes those that killed processes left under this prefix."""
    for lock in parent.glob(f"{prefix}{'[0-9a-f]' * 16}.lock"):
        with suppress(OSError), FileLock(lock, timeout=0):  # a live process holds its own
            _remove_scratch(lock)
    lock = parent / f"{prefix}{secrets.token_hex(8)}.lock"
    with FileLock(lock, timeout=SILENT_SECONDS):
        try:
            lock.with_suffix("").mkdir()
            yield lock.with_suffix("")
        finally:
            _remove_scratch(lock)


def _remove_scratch(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
