"""Connects the ranks in a tree, and names those that do not come.

Every rank calls rank 0, which keeps the first FAN_OUT callers and sends each later one to a rank
that came before it. So no process has a connection to every rank.
"""

import json
import re
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from fleetx.common.errors import InputError, explain_os_error
from fleetx.distributed.control import peer
from fleetx.distributed.control.peer import Peer, encoded, framed
from fleetx.distributed.control.plane import ControlPlane

FAN_OUT = 32
_GREETING = re.compile(rb"fleetx rank (\d{8}) of (\d{8}) at (\d{5})")
_MOST_TIMEOUTS = 10  # for which a rank that came waits for the rest

Tree = dict[int, Any]  # each rank's descendants, as a tree


def meet(host: str, port: int, rank: int, size: int, seconds: float) -> ControlPlane:
    """Gives up when no rank has come for `seconds`. The port is free again afterwards."""
    try:
        if rank == 0:
            return _admit(host, port, size, seconds)
        return _report(host, port, rank, size, seconds)
    except (OSError, EOFError) as error:
        cause = explain_os_error(error) if isinstance(error, OSError) else "a rank has ended"
        raise InputError(
            f"the {size} ranks could not meet at {host}:{port}: {cause}; check that each was "
            "started and can reach that address, or raise Distributed.start_timeout"
        ) from None


def _admit(host: str, port: int, size: int, seconds: float) -> ControlPlane:
    missing, children = set(range(1, size)), {}
    trees: dict[int, Tree] = {0: {}}
    arrivals: list[tuple[int, str, int]] = [(0, host, port)]
    server = socket.create_server((_own_address(host), port), backlog=size)
    with server, suppress(TimeoutError):
        while missing:
            caller, rank, its_port = _next_caller(server, missing, size, seconds)
            parent = arrivals[(len(arrivals) - 1) // FAN_OUT]
            arrivals.append((rank, caller.getpeername()[0], its_port))
            trees[parent[0]][rank] = trees[rank] = {}
            connection = framed(caller)
            connection.send_bytes(encoded(parent))
            if parent[0] == 0:
                children[rank] = connection
            else:
                connection.close()
    return ControlPlane(0, size, None, _pass_on(_absence(missing, seconds), trees[0], children))


def _report(host: str, port: int, rank: int, size: int, seconds: float) -> ControlPlane:
    with ExitStack() as stack:
        server = stack.enter_context(_own_server(host, port)) if size > FAN_OUT + 1 else None
        greeting = _greeting(rank, size, server.getsockname()[1] if server else 0)
        connection = _call(host, port, greeting, 0, seconds)
        parent, address, its_port = _answer(connection, 0, seconds)
        if parent:
            connection.close()
            address = host if address.startswith("127.") else address  # it is on rank 0's host
            connection = _call(address, its_port, greeting, parent, seconds)
        fault, below = _answer(connection, parent, seconds * min(size, _MOST_TIMEOUTS))
        tree, children = {int(child): rest for child, rest in below.items()}, {}
        missing = set(tree)
        with suppress(TimeoutError):
            while server and missing:  # they have called, and wait in the server's backlog
                caller, child, _ = _next_caller(server, missing, size, seconds)
                children[child] = framed(caller)
    peers = _pass_on(fault or _absence(missing, seconds), tree, children)
    return ControlPlane(rank, size, Peer(parent, connection), peers)


def _pass_on(fault: str, tree: Tree, children: dict[int, Connection]) -> list[Peer]:
    """Tells each child whether all came, and who its own children are."""
    for rank, connection in children.items():
        connection.send_bytes(encoded([fault, tree[rank]]))
    if fault:
        raise TimeoutError(fault)
    return [Peer(rank, connection) for rank, connection in children.items()]


def _absence(missing: Iterable[int], seconds: float) -> str:
    if not (ranks := sorted(missing)):
        return ""
    shown = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
    return (
        f"{'ranks' if len(ranks) > 1 else 'rank'} {shown} did not come within {seconds:g} seconds"
    )


def _own_server(host: str, first_ranks_port: int) -> socket.socket:
    """On any port but the one that rank 0 may not have taken yet.

    It listens only once it knows its port, or it would swallow calls that are meant for rank 0.
    """
    server = socket.socket()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so rank 0 can bind meanwhile
    server.bind((_own_address(host), 0))
    if server.getsockname()[1] == first_ranks_port:
        with server:
            return _own_server(host, first_ranks_port)
    server.listen(FAN_OUT)
    return server


def _own_address(host: str) -> str:
    """Other hosts may know this one by an address that it cannot bind."""
    return host if host.startswith("127.") else ""


def _greeting(rank: int, size: int, port: int) -> bytes:
    return f"fleetx rank {rank:08} of {size:08} at {port:05}".encode()


def _next_caller(
    server: socket.socket, missing: set[int], size: int, seconds: float
) -> tuple[socket.socket, int, int]:
    """The next of the missing ranks, which is then struck off, and its own port."""
    deadline = time.monotonic() + seconds
    while True:
        server.settimeout(max(deadline - time.monotonic(), 0.001))
        caller, greeting = peer.accept(server, len(_greeting(0, 0, 0)))
        match = _GREETING.fullmatch(greeting)
        if match and int(match[1]) in missing and int(match[2]) == size:
            missing.remove(int(match[1]))
            return caller, int(match[1]), int(match[3])
        caller.close()


def _call(host: str, port: int, greeting: bytes, callee: int, seconds: float) -> Connection:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            caller = socket.create_connection((host, port), timeout=seconds)
            if caller.getsockname() != caller.getpeername():  # TCP can connect a port to itself
                caller.sendall(greeting)
                return framed(caller)
            caller.close()
        time.sleep(0.05)
    raise _no_answer(callee, seconds)


def _answer(connection: Connection, sender: int, seconds: float) -> Any:
    if not connection.poll(min(seconds, 1e6)):  # longer times overflow poll()
        raise _no_answer(sender, seconds)
    return json.loads(connection.recv_bytes(1 << 24))


def _no_answer(rank: int, seconds: float) -> TimeoutError:
    return TimeoutError(f"rank {rank} did not answer within {seconds:g} seconds")
