"""A connection between each two ranks of a group, for what Gloo cannot do.

A transfer waits as long as its peer lives, and fails at once when the peer ends.
"""

import json
import os
import secrets
import select
import socket
from collections.abc import Iterable
from typing import Any

from fleetx.common.errors import RankLostError
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control.peer import accept, lost, tune

Transfer = tuple[int, memoryview]  # a peer, and the bytes to send or to fill


class Connections:
    def __init__(self, store: Any, name: str, address: str, rank: int, size: int) -> None:
        """Each rank calls those before it. `store` is the job's key-value store."""
        self.rank, self.size = rank, size
        self._sockets: dict[int, socket.socket] = {}
        with socket.create_server((address, 0), backlog=size) as server:
            own = {"at": server.getsockname(), "token": secrets.token_hex(8)}
            own["job_rank"] = os.environ.get("PADDLE_TRAINER_ID", rank)
            store.set(f"{name}/{rank}", json.dumps(own))
            self._contacts = [json.loads(store.get(f"{name}/{peer}")) for peer in range(size)]
            for peer in range(rank):
                self._sockets[peer] = socket.create_connection(tuple(self._contacts[peer]["at"]))
                self._sockets[peer].sendall(own["token"].encode())
            callers = {
                self._contacts[peer]["token"].encode(): peer for peer in range(rank + 1, size)
            }
            while callers:
                connection, token = accept(server, len(own["token"]))
                if token in callers:
                    self._sockets[callers.pop(token)] = connection
                else:
                    connection.close()
        for connection in self._sockets.values():
            tune(connection, blocking=False)

    def exchange(self, sends: Iterable[Transfer], receives: Iterable[Transfer]) -> None:
        """Makes all transfers at once, so their order between two peers cannot block them."""
        outgoing, incoming = _queues(sends), _queues(receives)
        while True:
            self._advance(outgoing, socket.socket.send)
            self._advance(incoming, socket.socket.recv_into)
            if not outgoing and not incoming:
                return
            poller = select.poll()
            for peer in {*outgoing, *incoming}:
                events = select.POLLOUT if peer in outgoing else 0
                events |= select.POLLIN if peer in incoming else 0
                poller.register(self._sockets[peer], events)
            with heartbeat.waiting():
                poller.poll()

    @property
    def is_one_host(self) -> bool:
        return len({contact["at"][0] for contact in self._contacts}) == 1

    def gather(self, own: bytes) -> list[bytearray]:
        """Every rank's bytes, which are equally many."""
        parts = [bytearray(own) for _ in range(self.size)]
        self.exchange(
            [(peer, memoryview(own)) for peer in self._sockets],
            [(peer, memoryview(parts[peer])) for peer in self._sockets],
        )
        return parts

    def barrier(self) -> None:
        self.gather(b"!")

    def _advance(self, queues: dict[int, list[memoryview]], move: Any) -> None:
        for peer, queue in list(queues.items()):
            try:
                count = move(self._sockets[peer], queue[0])
            except BlockingIOError:
                continue
            except OSError:
                count = 0
            if count == 0:
                raise RankLostError(lost(self._contacts[peer]["job_rank"]))
            queue[0] = queue[0][count:]
            if not queue[0]:
                del queue[0]
            if not queue:
                del queues[peer]


def _queues(transfers: Iterable[Transfer]) -> dict[int, list[memoryview]]:
    queues: dict[int, list[memoryview]] = {}
    for peer, data in transfers:
        if data:
            queues.setdefault(peer, []).append(data)
    return queues
