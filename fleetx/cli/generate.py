"""Continue prompts."""

import argparse
from functools import partial

from fleetx import api
from fleetx.cli.prompting import add_prompts, print_results
from fleetx.common.machine import is_first_rank
from fleetx.config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompts(parser)


def run(options: argparse.Namespace) -> int:
    config = load_config(options.config, options.override)
    if is_first_rank():
        print_results(options, config, partial(api.stream_completions, config))
    else:
        list(api.stream_completions(config, []))
    return 0
