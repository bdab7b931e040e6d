"""`preprocess` and `tokenizer`."""

import argparse
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from fleetx.cli.options import add_reading, count, reading_of
from fleetx.common import hub
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.urls import UrlPath, output_path
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, Reading

if TYPE_CHECKING:
    from fleetx.data.readers.finding import Found
    from fleetx.data.tokenizers.base import Tokenizer


def preprocess_arguments(parser: argparse.ArgumentParser) -> None:
    _add_corpus(parser)
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a hub name, a folder, a tokenizer.json or .model, or bytes (default: GPT-2's)",
    )
    parser.add_argument(
        "--added-tokens", nargs="+", default=[], metavar="TEXT", help="as in Model.added_tokens"
    )
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="writes PREFIX_ids.npy and PREFIX_idx.npz"
    )


def preprocess(options: argparse.Namespace) -> int:
    """Turn a corpus into token files."""
    from fleetx.data.pretraining.preprocess import Counts, preprocess_files
    from fleetx.data.pretraining.token_files import IDS_ENDING, INDEX_ENDING, require_replaceable

    prefix = output_path(options.output)
    if options.output.endswith("/") or prefix.name in ("", ".."):
        raise InputError(f"--output is a prefix, not a folder; try {prefix / 'corpus'}")
    require_replaceable(prefix)
    sources, reading = _find_corpus(options)
    files = [file for source in sources for file in source.files]
    counts = preprocess_files(files, reading, _tokenizer_of(options), prefix)
    rest = iter(counts)
    for source in sources:
        own = Counts.total(islice(rest, len(source.files)))
        log.info(f"{source.name}: {source.describe()}, {own}")
    print(f"{Counts.total(counts)}: {prefix}{IDS_ENDING}, {prefix}{INDEX_ENDING}")
    return 0


def _tokenizer_of(options: argparse.Namespace) -> "Tokenizer":
    from fleetx.config.fields import read_value
    from fleetx.config.model_section import AddedTokens
    from fleetx.data.tokenizers.growing import with_added_tokens
    from fleetx.data.tokenizers.loading import GPT2, load_tokenizer

    tokens = read_value("--added-tokens", options.added_tokens, AddedTokens)
    return with_added_tokens(load_tokenizer(options.tokenizer or GPT2), tokens)[0]


def tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    _add_corpus(parser)
    parser.add_argument(
        "--vocab-size", required=True, type=count, metavar="N", help="with the end-of-text token"
    )
    parser.add_argument("--output", required=True, metavar="FOLDER")
    parser.add_argument(
        "--max-mb",
        type=count,
        default=1000,
        metavar="N",
        help="read so much text at most, from the start of each file (default: 1000)",
    )


def tokenizer(options: argparse.Namespace) -> int:
    """Train a byte-level BPE tokenizer."""
    from fleetx.data.pretraining.tokenizer_training import train_tokenizer

    folder = output_path(options.output)
    sources, reading = _find_corpus(options)
    for source in sources:
        log.info(f"{source.name}: {source.describe()}")
    files = [file for source in sources for file in source.files]
    print(train_tokenizer(files, reading, options.vocab_size, options.max_mb * 10**6, folder))
    return 0


def _add_corpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders, patterns, URLs or hub data sets; - is standard input",
    )
    parser.add_argument(
        "--text-field", default="text", metavar="NAME", help="of records (default: text)"
    )
    add_reading(parser)


def _find_corpus(options: argparse.Namespace) -> "tuple[list[Found], Reading]":
    from fleetx.data.readers.finding import choose_files

    reading = reading_of(options, options.text_field)
    hub.refresh()
    sources = [choose_files(name, DOCUMENT_SUFFIXES, reading, "train") for name in options.inputs]
    for source in sources:
        source.warn()
    counts = Counter(x for source in sources for x in set(map(_real, source.files)))
    if repeated := next((file for file, count in counts.items() if count > 1), None):
        raise InputError(f"{repeated} is among the inputs more than once; name it only once")
    if tokens := next((file for file in counts if _may_be_tokens(file, reading)), None):
        raise InputError(
            f"{tokens} is named like a token file, on which fleetx trains as it is; if it is text, "
            "pass --include '*.bin'"
        )
    return sources, reading


def _real(file: Path) -> Path:
    return file if isinstance(file, UrlPath) else file.resolve()


def _may_be_tokens(file: Path, reading: Reading) -> bool:
    return file.suffix == ".bin" and not reading.includes(file)
