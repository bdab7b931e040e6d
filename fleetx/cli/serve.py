"""Serve a model through OpenAI's API."""

import argparse
import os
from importlib.util import find_spec

from fleetx import api
from fleetx.cli.options import add_configuration
from fleetx.common.errors import InputError
from fleetx.common.machine import hush_paddle_import
from fleetx.config.loader import load_config_for_one_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="(default: 127.0.0.1, this machine only)"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 for any free one (default: 8000)")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("FLEETX_API_KEY"),
        help="that clients must send (default: $FLEETX_API_KEY, or none)",
    )


def run(options: argparse.Namespace) -> int:
    config = load_config_for_one_process(options.config, options.override)
    if config.generation.decode_strategy == "beam_search":
        raise InputError("a server has no beam search; pass -o Generation.decode_strategy=sampling")
    if not 0 <= options.port < 1 << 16:
        raise InputError(f"--port is {options.port}; use 0 to 65535")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError('serve needs FastAPI; run pip install ".[serve]" in the checkout')
    hush_paddle_import()
    from fleetx.inference.server.running import open_port, serve

    with open_port(options.host, options.port) as listener:  # first, since loading takes long
        serve(api.load_model(config), listener, options.api_key)
    return 0
