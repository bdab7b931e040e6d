"""Sockets between ranks, and the connection to one neighbour in the control plane's tree."""

import json
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

_GREETING_SECONDS = 10
# A host that vanishes closes nothing. Probes notice that within two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


def lost(rank: object) -> str:
    return (
        f"rank {rank} has ended, or cannot be reached; its log in the launcher's log folder tells "
        "why, unless it was killed, as for lack of memory"
    )


def accept(server: socket.socket, length: int) -> tuple[socket.socket, bytes]:
    """The next caller, and its greeting of `length` bytes. A stranger's may be shorter."""
    connection, _ = server.accept()
    connection.settimeout(_GREETING_SECONDS)
    with suppress(OSError):
        return connection, connection.recv(length, socket.MSG_WAITALL)
    return connection, b""


def tune(connection: socket.socket, blocking: bool) -> None:
    connection.setblocking(blocking)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class Peer:
    """Sending never blocks, so a rank that has stopped reading cannot freeze its neighbours."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self.connection = rank, connection
        self._outbox: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        threading.Thread(target=self._deliver, name="control-send", daemon=True).start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def flushed(self) -> threading.Event:
        """Is set once all that was sent so far has left this process."""
        self._outbox.put(event := threading.Event())
        return event

    def _deliver(self) -> None:
        while True:
            if isinstance(item := self._outbox.get(), threading.Event):
                item.set()
                continue
            with suppress(OSError):  # the receiving thread reports the loss
                self.connection.send_bytes(item)


def framed(connection: socket.socket) -> Connection:
    """Only its methods for bytes are used, since the others would pickle."""
    tune(connection, blocking=True)
    return Connection(connection.detach())


def encoded(message: Any) -> bytes:
    return json.dumps(message).encode()
