"""How much memory this process has taken, and how much more it can have."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fleetx.common.machine import local_size

_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, and the entries of memory.stat that it cannot drop: version 2, then 1.
_CGROUP_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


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


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    # getrusage would start from the parent's peak.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
