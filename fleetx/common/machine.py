"""This process's share of the machine."""

import ctypes
import gc
import math
import mmap
import os
import platform
import resource
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fleetx.common.errors import InputError, either
from fleetx.common.launcher import LAUNCHER

# Importing Paddle sets OMP_NUM_THREADS to 1 where it is unset, also in the launcher. There a 1
# is therefore not the user's wish.
_requested_threads = os.environ.get("OMP_NUM_THREADS", "")
if _requested_threads == "1" and ("paddle" in sys.modules or "PADDLE_TRAINER_ID" in os.environ):
    _requested_threads = ""
MANY_BYTES = 1 << 19  # from which on `zero_pages` pays
_REGION_BYTES = 1 << 27
_is_ours = threading.Event()
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, and the entries of memory.stat that it cannot drop: version 2, then 1.
_CGROUP_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def world_size() -> int:
    """The number of ranks that the launcher started, over all hosts."""
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def local_size() -> int:
    """Those on this host."""
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def own_rank() -> int:
    return int(os.environ.get("PADDLE_TRAINER_ID", "0"))


def is_first_rank() -> bool:
    return own_rank() == 0


def master_address() -> tuple[str, int]:
    """Where the ranks meet."""
    host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"PADDLE_MASTER is not HOST:PORT; start the ranks with {LAUNCHER}")
    return host, int(port)


def thread_count() -> int:
    """OMP_NUM_THREADS if the user set it, or else this rank's share of the usable cores."""
    if _requested_threads.isdecimal() and int(_requested_threads) > 0:
        return int(_requested_threads)
    return max(1, usable_cores() // local_size())


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # A container sees all of its host's cores, whatever its quota.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def allow_more_open_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def hush_paddle_import(also_warnings: bool = False) -> None:
    """Call before Paddle is imported, which would speak of things that do not concern users."""
    warnings.filterwarnings("ignore", message="No ccache found")
    if "paddle" not in sys.modules:
        # Its notes on each connection; building any static graph also makes it warn.
        os.environ.setdefault("GLOG_minloglevel", "2" if also_warnings else "1")
        os.environ.pop("OMP_NUM_THREADS", None)  # thread_count() remembers it


def processor() -> list[str]:
    """Lines that give its model and its instruction sets."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return [x for x in lines if x.startswith(("model name", "flags", "Features", "CPU part"))]
    return [platform.machine(), platform.processor()]


def has_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(" ".join(processor()).split())


def bfloat16_mode() -> str:
    return _switch("FLEETX_BFLOAT16", "auto", "emulate", "off")


def uses_kernels() -> bool:
    """Whether fleetx's kernels and a GPU's fused ops may stand in for the references."""
    return _switch("FLEETX_KERNELS", "on", "off") == "on"


def _switch(variable: str, *choices: str) -> str:
    """The first choice is the default."""
    if (value := os.environ.get(variable) or choices[0]) not in choices:
        raise InputError(f"{variable} is {value!r}; use {either(choices)}")
    return value


def in_units(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{size / 2**20:,.1f} MiB"


def rank_memory(ranks: int | None = None) -> int:
    """A rank's share of the bytes that its host, or its container, still has free."""
    free = min([psutil.virtual_memory().available, *_container_room()])
    share = free // (ranks or local_size())
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        share = min(share, address_space - psutil.Process().memory_info().vms)
    return max(0, share)


def _container_room() -> Iterator[int]:
    for name, held in _CGROUP_FILES.items():
        with suppress(OSError, ValueError, KeyError):
            limit = _CGROUP / name
            stat = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))
            yield int(limit.read_text()) - sum(int(stat[entry]) for entry in held)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, which every step would then fault in again."""
    trim_threshold, mmap_max = -1, -4  # from <malloc.h>
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def return_freed_memory() -> None:
    """For the holes that building a model leaves, which later blocks may never fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def zero_pages(size: int) -> memoryview:
    """Memory that costs nothing until it is written, and then few page faults."""
    return memoryview(_mapped(size)) if size > _REGION_BYTES // 4 else _regions.take(size)


class _Regions:
    """Smaller blocks share a mapping, and so its huge pages. It ends with the last of them."""

    def __init__(self) -> None:
        self._current: Callable[[], mmap.mmap | None] = lambda: None
        self._used, self._lock = 0, threading.Lock()

    def take(self, size: int) -> memoryview:
        with self._lock:
            if (region := self._current()) is None or self._used + size > _REGION_BYTES:
                region = _mapped(_REGION_BYTES)
                self._current, self._used = weakref.ref(region), 0
            start = self._used
            self._used += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        return memoryview(region)[start : start + size]


_regions = _Regions()


def _mapped(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"could not allocate {in_units(size)}") from None
    if sys.platform == "linux":
        with suppress(OSError):  # the system has no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def own_the_process() -> None:
    """For the command line. A user's program keeps the garbage collector as it is."""
    _is_ours.set()


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Around imports, whose objects the garbage collector would search again and again."""
    if not _is_ours.is_set():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def free_unused_models() -> None:
    """They are in reference cycles, which a user's program may not collect for a long time."""
    if not _is_ours.is_set():
        gc.collect()
        return_freed_memory()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    # getrusage would start from the parent's peak.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
