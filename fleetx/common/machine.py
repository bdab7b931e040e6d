"""This process's share of the machine."""

import ctypes
import math
import os
import resource
import sys
import warnings
from contextlib import suppress
from pathlib import Path

# Importing Paddle sets OMP_NUM_THREADS to 1 where it is unset, also in the launcher. There a 1
# is therefore not the user's wish.
_requested_threads = os.environ.get("OMP_NUM_THREADS", "")
if _requested_threads == "1" and ("paddle" in sys.modules or "PADDLE_TRAINER_ID" in os.environ):
    _requested_threads = ""


def world_size() -> int:
    """The number of ranks that the launcher started, over all hosts."""
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def thread_count() -> int:
    """OMP_NUM_THREADS if the user set it, or else this rank's share of the usable cores."""
    if _requested_threads.isdecimal() and int(_requested_threads) > 0:
        return int(_requested_threads)
    return max(1, _usable_cores() // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # A container sees all of its host's cores, whatever its quota.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def hush_paddle_import(also_warnings: bool = False) -> None:
    """Call before Paddle is imported, which would speak of things that do not concern users."""
    warnings.filterwarnings("ignore", message="No ccache found")
    if "paddle" not in sys.modules:
        # Its notes on each connection; building any static graph also makes it warn.
        os.environ.setdefault("GLOG_minloglevel", "2" if also_warnings else "1")
        os.environ.pop("OMP_NUM_THREADS", None)  # thread_count() remembers it


def keep_freed_memory(also_huge: bool = True) -> None:
    """Stops glibc from returning large blocks, which every step would then fault in again.

    Huge ones, from 32 MiB, leave holes in the heap if they come and go often.
    """
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # from <malloc.h>
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0 if also_huge else 1 << 16)
        mallopt(mmap_threshold, 1 << 25)
        mallopt(trim_threshold, -1)


def peak_resident_bytes() -> int:
    # getrusage would start from the parent's peak.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
