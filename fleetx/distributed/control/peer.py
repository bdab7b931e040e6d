"""A connection to one neighbour in the control plane's tree."""

import json
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from fleetx.distributed.control import sockets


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
    sockets.tune(connection, blocking=True)
    return Connection(connection.detach())


def encoded(message: Any) -> bytes:
    return json.dumps(message).encode()
