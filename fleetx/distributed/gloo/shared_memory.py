"""Collectives of one host's ranks through shared memory, in under half of the sockets' time."""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fleetx.distributed.gloo.connections import Connections

Values = NDArray[np.float32]

FOLDER = Path("/dev/shm")
_ROUND_VALUES = 1 << 18  # of each rank in one round, so that they stay in a cache


class SharedMemory:
    def __init__(self, memory: mmap.mmap, peers: Connections) -> None:
        self._peers = peers
        self._others = [peer for peer in range(peers.size) if peer != peers.rank]
        # Rounds take turns with two sets of slots, each by sender and receiver. So a rank may
        # write the next round while others still read, and a round needs only one barrier.
        slots = np.frombuffer(memory, np.float32).reshape(2, peers.size, peers.size, -1)
        self._rounds, self._length = cycle(slots), slots.shape[3]

    @classmethod
    def open(cls, peers: Connections) -> "SharedMemory | None":
        """All ranks call this. It is None for all, unless all could map the same memory."""
        if not peers.is_one_host:
            return None
        size, memory = 8 * peers.size**2 * (_ROUND_VALUES // peers.size), None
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

    def all_reduce(self, values: Values) -> None:
        """Each rank adds up one part of a round, which the others copy while it is in a cache."""
        length, ranks = self._length, range(self._peers.size)
        for start in range(0, values.size, length * len(ranks)):
            parts = [values[start + peer * length :][:length] for peer in ranks]
            self._reduce_round(parts[self._peers.rank], parts)
            self._gather_round(parts, parts[self._peers.rank])

    def reduce_scatter(self, own: Values, whole: Values) -> None:
        for span in self._spans(own):
            self._reduce_round(own[span], list(whole.reshape(self._peers.size, -1)[:, span]))

    def all_gather(self, whole: Values, own: Values) -> None:
        for span in self._spans(own):
            self._gather_round(list(whole.reshape(self._peers.size, -1)[:, span]), own[span])

    def _spans(self, own: Values) -> list[slice]:
        return [slice(start, start + self._length) for start in range(0, own.size, self._length)]

    def _reduce_round(self, own: Values, parts: list[Values]) -> None:
        rank, slots = self._peers.rank, next(self._rounds)
        for peer in self._others:
            slots[rank, peer, : parts[peer].size] = parts[peer]
        self._peers.barrier()
        total = parts[rank]
        with np.errstate(all="ignore"):  # an overflow is the engine's to report
            for peer in self._others:
                total = np.add(total, slots[peer, rank, : own.size], out=own)

    def _gather_round(self, parts: list[Values], own: Values) -> None:
        rank, slots = self._peers.rank, next(self._rounds)
        slots[rank, rank, : own.size] = own
        parts[rank][:] = own  # NumPy skips a copy onto itself
        self._peers.barrier()
        for peer in self._others:
            parts[peer][:] = slots[peer, peer, : parts[peer].size]
