"""`eval` and `predict`."""

import argparse

from fleetx import api
from fleetx.cli.options import add_key, add_model, add_reading, model_config, reading_of
from fleetx.common.machine import is_first_rank
from fleetx.common.urls import output_path


def evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="chats, pairs, labelled rows or text (default: the run's validation split)",
    )
    about = "for eval.json; default: a run's own, or else one below ./output"
    add_key(parser, "--output", "FOLDER", "Engine.save_load.output_dir", about)


def evaluate(options: argparse.Namespace) -> int:
    """Score a model on chats, pairs, labelled rows or text."""
    results = api.evaluate(model_config(options, with_splits=options.data is None), options.data)
    if is_first_rank():
        width = max(12, *map(len, results)) + 2
        for name, value in results.items():
            print(f"{name:<{width}}{_shown(name, value):>12}")
    return 0


def _shown(name: str, value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2%}" if name.endswith(("accuracy", "_rate")) else f"{value:.6g}"


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.usage = "%(prog)s (MODEL | -c FILE) INPUT --output FILE [options]"
    parser.add_argument(
        "input", metavar="INPUT", help="a table, a folder or a pattern; - is standard input"
    )
    parser.add_argument(
        "--output", required=True, metavar="FILE", help=".csv, .tsv, .jsonl or .parquet"
    )
    add_reading(parser)


def predict(options: argparse.Namespace) -> int:
    """Add a classifier's predictions to a table."""
    config = model_config(options)
    reading = reading_of(options, config.data.train.dataset.text_field)
    path = api.predict(config, options.input, reading, output_path(options.output))
    if is_first_rank():
        print(path)
    return 0
