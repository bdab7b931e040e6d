"""Starts ranks, as processes or as threads, and watches them."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from fleetx.distributed.control.rendezvous import meet
from fleetx.verification.ranks import free_ports, rank_environments


def on_threads(work, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def control_planes(size):
    (port,) = free_ports(1)
    return on_threads(lambda rank: meet("127.0.0.1", port, rank, size, 30), size)


def start_ranks(size, command, only=None, **options):
    """As the launcher would, but with nothing that ends a rank when another has."""
    environments = rank_environments(size)
    return [subprocess.Popen(command, env=environments[n], **options) for n in only or range(size)]


def wait_until(condition, process=None, seconds=120, pause=0.02):
    """`process` has to stay alive meanwhile."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, "the process has ended"
        assert time.monotonic() < deadline, f"nothing happened for {seconds} seconds"
        time.sleep(pause)


def ranks_of(launcher):
    with suppress(psutil.NoSuchProcess):
        return sorted(psutil.Process(launcher.pid).children(), key=psutil.Process.create_time)
    return []


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))
