"""Write a trained model as a static graph, for Paddle Inference."""

import argparse

from fleetx import api
from fleetx.cli.options import add_configuration
from fleetx.config.loader import load_config_for_one_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configuration(parser)


def run(options: argparse.Namespace) -> int:
    print(f"wrote {api.export(load_config_for_one_process(options.config, options.override))}")
    return 0
