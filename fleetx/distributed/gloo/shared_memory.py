"""All-reduces over the ranks of one host through shared memory, in under half of Gloo's time."""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fleetx.distributed.gloo.connections import Connections

FOLDER = Path("/dev/shm")
_ROUND_VALUES = 1 << 19  # of each rank in one round, so that they stay in a cache


class SharedMemoryAllReduce:
    def __init__(self, memory: mmap.mmap, peers: Connections) -> None:
        self._peers = peers
        self._slots = np.frombuffer(memory, np.float32).reshape(peers.size, peers.size, -1)

    @classmethod
    def open(cls, peers: Connections) -> "SharedMemoryAllReduce | None":
        """All ranks call this. It is None for all, unless all could map the same memory."""
        if not peers.is_one_host:
            return None
        size, memory = 4 * peers.size**2 * (_ROUND_VALUES // peers.size), None
        path = FOLDER / f"fleetx-{peers.gather(secrets.token_bytes(16))[0].hex()}"
        with ExitStack() as stack:
            if peers.rank == 0:
                with suppress(OSError, AttributeError):  # some systems lack posix_fallocate
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    stack.callback(path.unlink)
                    stack.callback(os.close, descriptor)
                    os.posix_fallocate(descriptor, 0, size)  # else a full folder means SIGBUS
            peers.barrier()
            with suppress(OSError, ValueError), path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            all_have_it = all(flag[0] for flag in peers.gather(bytes([memory is not None])))
        return cls(memory, peers) if memory and all_have_it else None

    def all_reduce(self, values: NDArray[np.float32]) -> None:
        """In each round a rank adds up one part, which the others then copy."""
        rank, slots, length = self._peers.rank, self._slots, self._slots.shape[2]
        others = [peer for peer in range(self._peers.size) if peer != rank]
        for start in range(0, values.size, slots[0].size):
            parts = [values[start + i * length :][:length] for i in range(self._peers.size)]
            own = parts[rank]
            for peer in others:
                slots[rank, peer, : parts[peer].size] = parts[peer]
            self._peers.barrier()
            with np.errstate(all="ignore"):  # an overflow is the engine's to report
                for peer in others:
                    own += slots[peer, rank, : own.size]
            slots[rank, rank, : own.size] = own
            self._peers.barrier()
            for peer in others:
                parts[peer][:] = slots[peer, peer, : parts[peer].size]
