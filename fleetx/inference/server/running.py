"""Opens the port, and runs the web server beside the model."""

import ipaddress
import signal
import socket
import threading

import uvicorn

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.inference.language_model import LanguageModel
from fleetx.inference.server.app import Service
from fleetx.inference.server.worker import Worker

_GRACE_SECONDS = 5  # for the requests that are open when it is told to stop


def open_port(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # tokens are small writes
    return listener


def warn_if_open(address: str, api_key: str | None) -> None:
    if not (api_key or ipaddress.ip_address(address).is_loopback):
        log.warning(f"anyone who can reach {address} can use this model; set --api-key")


def serve(model: LanguageModel, listener: socket.socket, api_key: str | None) -> None:
    """Until SIGINT or SIGTERM. The model keeps the main thread, which chose its device."""
    worker = Worker(model.engine.decoder, model.config.generation.batch_size)
    app = Service(model, worker, api_key).app()
    options = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
    server, has_ended = uvicorn.Server(options), threading.Event()

    def run_server() -> None:
        try:
            server.run([listener])
        finally:
            has_ended.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    host, port = listener.getsockname()[:2]
    warn_if_open(host, api_key)
    threading.Thread(target=run_server, name="server", daemon=True).start()
    log.info(
        f"serving {model.engine.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    )
    worker.run(has_ended)
