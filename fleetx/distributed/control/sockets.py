"""What the connections between ranks have in common."""

import socket
from contextlib import suppress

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
