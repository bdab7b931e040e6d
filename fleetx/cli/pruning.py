"""`prune`."""

import argparse

from fleetx import api
from fleetx.cli.options import add_key, add_model, count, model_config
from fleetx.common.console import printable, table
from fleetx.common.machine import is_first_rank

_SIZES = {
    "ffn_hidden_size": "the channels that each MLP keeps",
    "num_key_value_heads": "the key-value heads that each block keeps, with their query heads",
    "hidden_size": "the width",
    "num_layers": "the blocks",
}
_TITLES = {
    "flops_per_token": "FLOPs per decoded token",
    "cache_per_token": "cached values per token",
}
_NEXT = "to recover what it lost, train it with -c distill_full and the original as --teacher"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.usage = "%(prog)s (MODEL | -c FILE) TARGET --data PATH [options]"
    parser.add_argument("target", metavar="TARGET", help="a new folder")
    parser.add_argument(
        "--data",
        required=True,
        metavar="PATH",
        help="texts or chats like those that it is to serve",
    )
    for key, about in _SIZES.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=count, metavar="N", help=about)
    parser.add_argument(
        "--samples", type=count, default=1000, metavar="N", help="to rank on (default: 1000)"
    )
    about = "the tokens in a sample; default: 512 of a text, and all of a chat"
    add_key(parser, "--max-seq-len", "N", "Offline_Eval.max_seq_len", about)
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=["float32", "float16", "bfloat16"],
        help="default: the model's, or else float32",
    )
    parser.add_argument("--allow-differences", action="store_true", help="as for convert")


def run(options: argparse.Namespace) -> int:
    """Write a smaller model, without the parts that matter least on your data."""
    keys = (*_SIZES, "samples", "dtype", "allow_differences")
    choices = {key: getattr(options, key) for key in keys}
    figures = api.prune(model_config(options), options.target, options.data, **choices)
    before, after = figures["before"], figures["after"]
    rows = [["", "before", "after", ""]]
    for name, old in before.items():
        if name == "loss":
            rows.append([name, f"{old:.4f}", f"{after[name]:.4f}", f"{after[name] - old:+.4f}"])
        elif name not in _SIZES or after[name] != old:
            change = f"{after[name] / old - 1:+.1%}" if after[name] != old else ""
            rows.append([_TITLES.get(name, name), f"{old:,}", f"{after[name]:,}", change])
    if is_first_rank():
        print(table(rows), printable(f"wrote {options.target}"), _NEXT, sep="\n")
    return 0
