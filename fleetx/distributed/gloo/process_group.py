"""Stands in for Paddle's ProcessGroupGloo, with the methods that NCCL's has and fleet calls."""

import ctypes
import math
import socket
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from fleetx.distributed.gloo.connections import Connections, Transfer
from fleetx.distributed.gloo.shared_memory import SharedMemory

_SHARED_VALUES = 1 << 12  # fewer go through sockets
_STORE_SECONDS = 120


class _Done:
    """Every call has finished when it returns."""

    def wait(self) -> bool:
        return True


class ProcessGroup:
    def __init__(
        self, create: Callable[..., Any], address: str, store: Any, rank: int, size: int, gid: int
    ) -> None:
        self._create, self._address, self._store = create, address, store
        self._rank, self._size, self._id = rank, size, gid
        self._peers = Connections(store, f"fleetx/peers/{gid}", address, rank, size)
        self._batch: tuple[list[Transfer], list[Transfer]] | None = None

    def name(self) -> str:
        return "GLOO"

    # Gloo's own collectives

    def all_reduce(self, x: Tensor, op: Any, sync_op: bool = True) -> Any:
        if op == core.ReduceOp.SUM and (shared := self._shared_memory_for(x)):
            shared.all_reduce(_values(x))
            return _Done()
        return self._together().all_reduce(x, op, True)

    def broadcast(self, x: Tensor, source: int, sync_op: bool = True) -> Any:
        return self._together().broadcast(x, source, True)

    def _together(self) -> Any:
        self._peers.barrier()  # Gloo itself gives up after 30 seconds of skew
        return self._gloo

    @cached_property
    def _shared_memory(self) -> SharedMemory | None:
        return SharedMemory.open(self._peers)

    def _shared_memory_for(self, x: Tensor) -> SharedMemory | None:
        is_large = x.dtype == paddle.float32 and math.prod(x.shape) >= _SHARED_VALUES
        return self._shared_memory if is_large else None

    @cached_property
    def _gloo(self) -> Any:
        """Gloo's rendezvous keys do not name the group, so each group gets a store of its own."""
        key, host = f"fleetx/store/{self._id}", self._address
        if self._rank == 0:
            with socket.create_server((host, 0)) as probe:
                port = probe.getsockname()[1]
            self._own_store = core.TCPStore(host, port, True, 1, _STORE_SECONDS)
            self._store.set(key, f"{host}:{port}")
        else:
            host, _, port = self._store.get(key).decode().rpartition(":")
            self._own_store = core.TCPStore(host, int(port), False, 1, _STORE_SECONDS)
        return self._create(self._own_store, self._rank, self._size, self._id)

    # Collectives that Gloo lacks

    def barrier(self, *_: object) -> _Done:
        self._peers.barrier()
        return _Done()

    def reduce_scatter_tensor(self, out: Tensor, x: Tensor, op: Any, sync_op: bool = True) -> _Done:
        """As with NCCL, `out` may be this rank's part of `x`."""
        assert op == core.ReduceOp.SUM
        own, parts = _values(out), _values(x).reshape(self._size, -1)
        if shared := self._shared_memory_for(out):
            shared.reduce_scatter(own, _values(x))
            return _Done()
        total, received = parts[self._rank], np.empty_like(own)
        for shift in range(1, self._size):
            ahead, behind = (self._rank + shift) % self._size, (self._rank - shift) % self._size
            sent = parts[ahead].data.cast("B")
            self._peers.exchange([(ahead, sent)], [(behind, received.data.cast("B"))])
            with np.errstate(all="ignore"):  # an overflow is the engine's to report
                total = np.add(total, received, out=own)
        return _Done()

    reduce_scatter_tensor_on_calc_stream = reduce_scatter_tensor

    def all_to_all_single_on_calc_stream(
        self, out: Tensor, x: Tensor, out_sizes: list[int], in_sizes: list[int]
    ) -> _Done:
        if in_sizes:
            return self._trade(_rows(x, in_sizes), _rows(out, out_sizes))
        return self._trade(_parts(x, self._size), _parts(out, self._size))

    def all_gather_into_tensor(self, out: Tensor, x: Tensor, sync_op: bool = True) -> _Done:
        """Unlike Gloo's, it allows `x` to lie within `out`, and wakes no other thread."""
        if shared := self._shared_memory_for(x):
            shared.all_gather(_values(out), _values(x))
            return _Done()
        return self._trade([_bytes(x)] * self._size, _parts(out, self._size))

    all_gather_into_tensor_on_calc_stream = all_gather_into_tensor

    def all_gather_partial_on_calc_stream(self, out: Tensor, x: Tensor, n: int, i: int) -> _Done:
        return self._trade([_parts(x, n)[i]] * n, _parts(out, n))

    def _trade(self, outgoing: list[memoryview], incoming: list[memoryview]) -> _Done:
        incoming[self._rank][:] = outgoing[self._rank]
        peers = [peer for peer in range(self._size) if peer != self._rank]
        self._peers.exchange([(p, outgoing[p]) for p in peers], [(p, incoming[p]) for p in peers])
        return _Done()

    # Between two ranks. Gloo's own calls share one tag counter, which hangs a chain of three.

    def send(self, x: Tensor, peer: int, sync_op: bool = True) -> _Done:
        return self._transfer([(peer, _bytes(x))], [])

    def recv(self, x: Tensor, peer: int, sync_op: bool = True) -> _Done:
        return self._transfer([], [(peer, _bytes(x))])

    send_on_calc_stream, recv_on_calc_stream = send, recv

    def send_partial_on_calc_stream(self, x: Tensor, peer: int, n: int, i: int) -> _Done:
        return self._transfer([(peer, _parts(x, n)[i])], [])

    def recv_partial_on_calc_stream(self, x: Tensor, peer: int, n: int, i: int) -> _Done:
        return self._transfer([], [(peer, _parts(x, n)[i])])

    def _start_coalescing(self) -> None:
        self._batch = [], []

    def _end_coalescing(self, *_: object) -> None:
        (sends, receives), self._batch = self._batch or ([], []), None
        self._peers.exchange(sends, receives)

    def _transfer(self, sends: list[Transfer], receives: list[Transfer]) -> _Done:
        if self._batch:
            self._batch[0].extend(sends)
            self._batch[1].extend(receives)
        else:
            self._peers.exchange(sends, receives)
        return _Done()


def _bytes(x: Tensor) -> memoryview:
    """The tensor's own memory. Like a collective, writing to it leaves no trace in autograd."""
    assert x.is_contiguous()
    size = math.prod(x.shape) * x.element_size()
    return memoryview((ctypes.c_char * size).from_address(x.data_ptr())).cast("B")


def _values(x: Tensor) -> np.ndarray:
    return np.frombuffer(_bytes(x), x.dtype.name.lower())


def _rows(x: Tensor, counts: list[int]) -> list[memoryview]:
    whole = _bytes(x)
    borders = (len(whole) // x.shape[0] * row for row in accumulate(counts, initial=0))
    return [whole[start:stop] for start, stop in pairwise(borders)]


def _parts(x: Tensor, count: int) -> list[memoryview]:
    whole = _bytes(x)
    size = len(whole) // count
    return [whole[i * size : (i + 1) * size] for i in range(count)]
