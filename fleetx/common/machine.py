"""This process's share of the machine."""

import math
import os
import platform
import resource
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from fleetx.common.errors import InputError, either
from fleetx.common.launcher import LAUNCHER

# Importing Paddle sets OMP_NUM_THREADS to 1 where it is unset, also in the launcher. There a 1
# is therefore not the user's wish.
_requested_threads = os.environ.get("OMP_NUM_THREADS", "")
if _requested_threads == "1" and ("paddle" in sys.modules or "PADDLE_TRAINER_ID" in os.environ):
    _requested_threads = ""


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
