"""Turn a corpus into token files."""

import argparse
from itertools import islice
from pathlib import Path

from fleetx.cli.options import add_corpus, find_corpus
from fleetx.common.console import log
from fleetx.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus(parser)
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a hub name, a folder, a tokenizer.json, or bytes (default: GPT-2's)",
    )
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="writes PREFIX_ids.npy and PREFIX_idx.npz"
    )


def run(options: argparse.Namespace) -> int:
    from fleetx.data.pretraining.preprocess import Counts, preprocess_files
    from fleetx.data.pretraining.token_files import IDS_ENDING, INDEX_ENDING, require_replaceable
    from fleetx.data.tokenizers.loading import GPT2, load_tokenizer

    prefix = Path(options.output).expanduser()
    if options.output.endswith("/") or prefix.name in ("", ".."):
        raise InputError(f"--output is a prefix, not a folder; try {prefix / 'corpus'}")
    require_replaceable(prefix)
    sources, reading = find_corpus(options)
    files = [file for source in sources for file in source.files]
    counts = preprocess_files(files, reading, load_tokenizer(options.tokenizer or GPT2), prefix)
    rest = iter(counts)
    for source in sources:
        own = Counts.total(islice(rest, len(source.files)))
        log.info(f"{source.name}: {source.describe()}, {own}")
    print(f"{Counts.total(counts)}: {prefix}{IDS_ENDING}, {prefix}{INDEX_ENDING}")
    return 0
