"""Arguments that several commands take."""

import argparse
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fleetx.common.errors import InputError
from fleetx.config.data_section import known_encoding, one_character
from fleetx.config.document import shipped_configs
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, Reading

if TYPE_CHECKING:
    from fleetx.data.readers.finding import Found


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


def add_reading(parser: argparse.ArgumentParser) -> None:
    """As the `dataset` keys of these names."""
    parser.add_argument(
        "--include",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="further files of a folder, such as '*.py'; '!notes.md' leaves one out",
    )
    parser.add_argument(
        "--encoding", type=_checked(known_encoding), metavar="NAME", help="default: guessed"
    )
    parser.add_argument(
        "--delimiter",
        type=_checked(one_character),
        metavar="CHARACTER",
        help="of CSV files, or tab (default: the header's)",
    )


def add_corpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders or patterns; - is standard input"
    )
    parser.add_argument(
        "--text-field", default="text", metavar="NAME", help="of records (default: text)"
    )
    add_reading(parser)


def reading_of(options: argparse.Namespace, text_field: str) -> Reading:
    return Reading(text_field, tuple(options.include), options.encoding, options.delimiter)


def find_corpus(options: argparse.Namespace) -> "tuple[list[Found], Reading]":
    from fleetx.data.readers.finding import find_files

    reading = reading_of(options, options.text_field)
    sources = [find_files(name, DOCUMENT_SUFFIXES, reading, "train") for name in options.inputs]
    for source in sources:
        source.warn()
    counts = Counter(x for source in sources for x in {file.resolve() for file in source.files})
    if repeated := next((file for file, count in counts.items() if count > 1), None):
        raise InputError(f"{repeated} is among the inputs more than once; name it only once")
    if tokens := next((file for file in counts if _may_be_tokens(file, reading)), None):
        raise InputError(
            f"{tokens} is named like a token file, on which fleetx trains as it is; if it is text, "
            "pass --include '*.bin'"
        )
    return sources, reading


def _may_be_tokens(file: Path, reading: Reading) -> bool:
    return file.suffix == ".bin" and not reading.includes(file)


def _checked(check: Callable[[str], str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None

    return convert
