"""Add a trained classifier's prediction to each row of a table."""

import argparse
from pathlib import Path

from fleetx import api
from fleetx.cli.options import add_configuration, add_reading, reading_of
from fleetx.common.machine import is_first_rank
from fleetx.config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", metavar="INPUT", help="a table, a folder or a pattern; - is standard input"
    )
    add_configuration(parser)
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help=".csv, .tsv, .jsonl or .parquet"
    )
    add_reading(parser)


def run(options: argparse.Namespace) -> int:
    config = load_config(options.config, options.override)
    reading = reading_of(options, config.data.train.dataset.text_field)
    path = api.predict(config, options.input, reading, options.output.expanduser())
    if is_first_rank():
        print(path)
    return 0
