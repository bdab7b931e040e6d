"""Turn text and JSON Lines into token files."""

import argparse
from pathlib import Path

from fleetx.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="files, also gzipped, or folders"
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a hub name, a folder, a tokenizer.json, or bytes (default: GPT-2's)",
    )
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="writes PREFIX_ids.npy and PREFIX_idx.npz"
    )
    parser.add_argument(
        "--text-field", default="text", metavar="NAME", help="in JSON Lines (default: text)"
    )


def run(options: argparse.Namespace) -> int:
    from fleetx.data.pretraining.preprocess import preprocess_files
    from fleetx.data.pretraining.token_files import IDS_ENDING, INDEX_ENDING, require_replaceable
    from fleetx.data.readers.documents import text_files
    from fleetx.data.tokenizers.loading import GPT2, load_tokenizer

    prefix = Path(options.output).expanduser()
    if options.output.endswith("/") or prefix.name in ("", ".."):
        raise InputError(f"--output is a prefix, not a folder; try {prefix / 'corpus'}")
    require_replaceable(prefix)
    files = [file for path in options.inputs for file in text_files(path.expanduser())]
    tokenizer = load_tokenizer(options.tokenizer or GPT2)
    counts = preprocess_files(files, options.text_field, tokenizer, prefix)
    print(f"{counts}: {prefix}{IDS_ENDING}, {prefix}{INDEX_ENDING}")
    return 0
