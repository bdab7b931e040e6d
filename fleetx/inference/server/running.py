"""Opens the port, and runs the web server beside the model."""

import _thread
import asyncio
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.inference.language_model import LanguageModel
from fleetx.inference.server.access import Access, in_a_url
from fleetx.inference.server.app import Service
from fleetx.inference.server.worker import Worker

GRACE_SECONDS = 5.0  # for the requests that are open when it is told to stop

Address = tuple[Any, ...]  # as the socket module has them: the host and the port come first


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Address]:
    with _explained(host, port):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return family, address


def open_port(family: socket.AddressFamily, address: Address) -> socket.socket:
    with _explained(*address[:2]):
        listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # tokens are small writes
    return listener


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None


class Server(uvicorn.Server):
    """When it stops, it ends the open requests itself. uvicorn would log a traceback for each."""

    def __init__(self, service: Service) -> None:
        super().__init__(uvicorn.Config(service.app(), log_level="warning"))
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(GRACE_SECONDS, self._service.break_off)
        loop.call_later(GRACE_SECONDS + 1, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """On the clients that do not even read their error."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(model: LanguageModel, listener: socket.socket, access: Access) -> None:
    """Until SIGINT or SIGTERM. The model keeps the main thread, which chose its device."""
    worker = Worker(model.engine, model.config.generation.batch_size)
    if worker.fault:
        raise InputError(f"{model.engine.name} cannot be served: {worker.fault}")
    server, has_ended = Server(Service(model, worker, access)), threading.Event()

    def run_server() -> None:
        try:
            server.run([listener])
        finally:
            has_ended.set()
            _thread.interrupt_main()  # which may be in the middle of a long prompt

    def on_signal(*_: object) -> None:
        server.should_exit = True
        if has_ended.is_set():
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    host, port = listener.getsockname()[:2]
    thread = threading.Thread(target=run_server, name="server", daemon=True)
    with suppress(KeyboardInterrupt):
        thread.start()
        log.info(f"serving {model.engine.name} at http://{in_a_url(host)}:{port}/v1")
        worker.run(has_ended)
        thread.join()
