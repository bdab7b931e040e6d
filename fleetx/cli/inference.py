"""Continue or classify prompts with an exported model."""

import argparse
from functools import partial

from fleetx import api
from fleetx.cli.prompting import add_prompts, print_results
from fleetx.config.loader import load_config_for_one_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompts(parser)


def run(options: argparse.Namespace) -> int:
    config = load_config_for_one_process(options.config, options.override)
    print_results(options, config, partial(api.stream_inferences, config))
    return 0
