"""Arguments that several commands take."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from fleetx import api
from fleetx.common.errors import InputError
from fleetx.config import Config, load_config
from fleetx.config.data_section import known_encoding, one_character
from fleetx.config.document import literal_override, shipped_configs
from fleetx.config.objectives import TEACHER
from fleetx.data.readers.formats import Reading

if TYPE_CHECKING:
    from fleetx.checkpoint.lookup import Loader


def add_configuration(parser: argparse.ArgumentParser) -> None:
    """For the commands that are about training."""
    known = ", ".join(shipped_configs())
    _add_file_and_overrides(parser, f"a YAML file, or one of {known}", is_required=True)
    add_key(parser, "--model", "MODEL", "Model.pretrained", "the hub name, run or folder to adapt")
    add_key(parser, "--teacher", "MODEL", TEACHER, "the model to distil from")
    add_key(parser, "--data", "PATH", "Data.Train.dataset.input_dir", "a path, URL or hub data set")
    add_key(parser, "--output", "FOLDER", "Engine.save_load.output_dir", "where the run writes")


def add_model(parser: argparse.ArgumentParser) -> None:
    """For the commands that run stored weights. `model_config` reads these arguments."""
    parser.usage = "%(prog)s (MODEL | -c FILE) [options]"
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name, a run, RUN:best, a folder or a file"
    )
    _add_file_and_overrides(
        parser, "in place of MODEL: a YAML file or a recipe that names it", is_required=False
    )


def add_key(parser: argparse.ArgumentParser, flag: str, value: str, key: str, about: str) -> None:
    """An option that is short for `-o key=value`, and takes its value literally."""

    def override(text: str) -> str:
        if not text:  # as from an unset shell variable; the key would fall back to its default
            raise argparse.ArgumentTypeError("it is empty")
        return literal_override(key, text)

    parser.add_argument(
        flag,
        dest="override",
        action="append",
        type=override,
        metavar=value,
        help=f"{about} ({key})",
    )


def model_config(
    options: argparse.Namespace, load: "Loader" = load_config, with_splits: bool = False
) -> Config:
    if options.config and options.model:
        raise InputError(f"give either {options.model} or -c {options.config}, not both")
    if options.config:
        return load(options.config, options.override)
    if options.model:
        return api.as_config(options.model, options.override, load, with_splits)
    # -o takes all the values that follow it, and so may have taken MODEL.
    overrides = [text for text in options.override if "=" in text]
    models = [text for text in options.override if "=" not in text]
    if len(models) != 1:
        raise InputError(
            f"name the model first, as in `fleetx {options.command} MODEL -o KEY=VALUE`, or pass "
            "-c FILE"
        )
    return api.as_config(models[0], overrides, load, with_splits)


def _add_file_and_overrides(parser: argparse.ArgumentParser, about: str, is_required: bool) -> None:
    parser.add_argument("-c", "--config", required=is_required, metavar="FILE", help=about)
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


def reading_of(options: argparse.Namespace, text_field: str) -> Reading:
    return Reading(text_field, tuple(options.include), options.encoding, options.delimiter)


def _checked(check: Callable[[str], str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None

    return convert
