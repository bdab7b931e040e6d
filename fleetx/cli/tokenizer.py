"""Train a byte-level BPE tokenizer on a corpus."""

import argparse
from pathlib import Path

from fleetx.cli.options import add_corpus, count, find_corpus
from fleetx.common.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus(parser)
    parser.add_argument(
        "--vocab-size", required=True, type=count, metavar="N", help="with the end-of-text token"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER")
    parser.add_argument(
        "--max-mb",
        type=count,
        default=1000,
        metavar="N",
        help="read so much text at most, from the start of each file (default: 1000)",
    )


def run(options: argparse.Namespace) -> int:
    from fleetx.data.pretraining.tokenizer_training import train_tokenizer

    sources, reading = find_corpus(options)
    for source in sources:
        log.info(f"{source.name}: {source.describe()}")
    files = [file for source in sources for file in source.files]
    folder = options.output.expanduser()
    print(train_tokenizer(files, reading, options.vocab_size, options.max_mb * 10**6, folder))
    return 0
