"""Arguments that several commands take."""

import argparse

from fleetx.config.document import shipped_configs


def add_configuration(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        required=True,
        metavar="FILE",
        help=f"a YAML file, or one of {', '.join(shipped_configs())}",
    )
    parser.add_argument(
        "-o",
        "--override",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="change a key, as in -o Global.seed=1; may be repeated",
    )


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 24:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to 16 million")
    return int(text)
