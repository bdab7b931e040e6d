"""`serve`: OpenAI's API."""

import argparse
import os
import re
from importlib.util import find_spec

from fleetx import api
from fleetx.cli.options import add_model, model_config
from fleetx.common.errors import InputError
from fleetx.common.machine import hush_paddle_import
from fleetx.config.loader import load_config_for_one_process

_NAME = r"([\w.-]+|\[[\da-f:.]+\])"  # of a host, as a URL has it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="(default: 127.0.0.1, this machine only)"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 for any free one (default: 8000)")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--api-key", metavar="KEY", help="that clients must send (default: $FLEETX_API_KEY)"
    )
    keys.add_argument(
        "--no-api-key", action="store_true", help="serve without a key, even beyond loopback"
    )
    parser.add_argument(
        "--allowed-hosts",
        action="extend",
        nargs="+",
        default=[],
        type=_host,
        metavar="NAME",
        help="further names by which clients call the server, such as llm.example.com",
    )
    parser.add_argument(
        "--allowed-origins",
        action="extend",
        nargs="+",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="web pages beyond localhost that may call it, such as https://chat.example.com",
    )


def run(options: argparse.Namespace) -> int:
    """Serve a model through OpenAI's API."""
    config = model_config(options, load_config_for_one_process)
    if config.generation.decode_strategy == "beam_search":
        raise InputError("a server has no beam search; pass -o Generation.decode_strategy=sampling")
    if not 0 <= options.port < 1 << 16:
        raise InputError(f"--port is {options.port}; use 0 to 65535")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError('serve needs FastAPI; run pip install ".[serve]" in the checkout')
    hush_paddle_import()
    from fleetx.inference.server.access import Access
    from fleetx.inference.server.running import open_port, resolve, serve

    family, address = resolve(options.host, options.port)
    key = (options.api_key or os.environ.get("FLEETX_API_KEY", "")).strip()
    access = Access(
        address[0],
        options.host,
        None if options.no_api_key else key,
        options.no_api_key,
        options.allowed_hosts,
        options.allowed_origins,
    )
    with open_port(family, address) as listener:  # first, since loading takes long
        serve(api.load_model(config), listener, access)
    return 0


def _host(text: str) -> str:
    if not re.fullmatch(rf"\*|(\*\.)?{_NAME}", host := text.lower()):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no name such as llm.example.com, *.example.com or *; leave out the port"
        )
    return host


def _origin(text: str) -> str:
    """As a browser spells it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
    if not re.fullmatch(rf"\*|null|[a-z][a-z\d+.-]*://{_NAME}(:\d+)?", origin):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no origin such as https://chat.example.com, http://10.0.0.2:3000 or *"
        )
    return origin
