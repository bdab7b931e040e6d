"""Show runs side by side: their curves, their results, and the settings that differ."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output folder")
    parser.add_argument(
        "--output", type=Path, default="compare.png", metavar="PNG", help="default: compare.png"
    )


def run(options: argparse.Namespace) -> int:
    from fleetx.engine.reporting.comparison import compare

    print(compare([path.expanduser() for path in options.runs], options.output.expanduser()))
    return 0
