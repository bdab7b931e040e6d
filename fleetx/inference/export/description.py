"""fleetx.json, which says what an exported folder holds."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from fleetx.common.errors import InputError
from fleetx.common.files import (
    FileEntry,
    FileName,
    fault_of,
    head_of,
    refuse_newer,
    require_checksum,
    validated,
)
from fleetx.common.text import read_json_object
from fleetx.common.urls import output_path
from fleetx.config import Config

FILE_NAME = "fleetx.json"
STEM = "model"
GRAPH_FILES = (f"{STEM}.json", f"{STEM}.pdiparams")  # the graph and its weights
VERSION = 2
_LISTED = re.compile(r'"([\w.-]+)": *\{\s*"size"')

StateShape = Annotated[list[PositiveInt], Field(min_length=3, max_length=3)]  # heads, parts, size


class Description(BaseModel):
    format: Literal["fleetx-export"] = "fleetx-export"
    version: int = VERSION
    kind: Literal["language_model", "classifier"]
    states: list[StateShape]  # of a token, for each past
    recurrent_states: list[list[NonNegativeInt]] = []  # of a sequence
    max_length: PositiveInt
    border: PositiveInt | None = None  # a row that grows beyond it needs a new past
    labels: list[str]  # none for regression
    lead_in: bool = False
    quantized: bool
    byte_tokenizer: bool  # else the tokenizer's files are in the folder
    files: dict[FileName, FileEntry]


class _EqualStates(BaseModel):
    """Version 1 may have these in place of `states`."""

    layers: PositiveInt
    heads: PositiveInt
    head_size: PositiveInt


def model_folder(config: Config) -> Path:
    return output_path(config.inference.model_dir or config.output_folder / "exported")


def exported_files(folder: Path) -> set[str]:
    """The names of the files that an earlier export wrote there, even if it is damaged now."""
    path = folder / FILE_NAME
    text = head_of(path, 1 << 26).decode(errors="replace") if path.is_file() else ""
    return {FILE_NAME, *GRAPH_FILES, *_LISTED.findall(text)} if '"fleetx-export"' in text else set()


def read_description(folder: Path) -> Description:
    """Verifies the files, since Paddle Inference may crash on a damaged one."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(
            f"{folder} holds no exported model; run export first, or set Inference.model_dir"
        )
    body = read_json_object(path)
    if isinstance(version := body.get("version"), int):
        refuse_newer(folder, version, VERSION)
    try:
        if "crc32" in body or version != 1:  # it is optional in version 1
            require_checksum(body, path)
        if version == 1 and body.get("states") is None:
            sizes = validated(_EqualStates, body, path)
            body["states"] = [[sizes.heads, 2, sizes.head_size]] * sizes.layers
        description = validated(Description, body, path)
    except InputError as error:
        raise InputError(f"{error}; export again") from None
    if unlisted := set(GRAPH_FILES) - set(description.files):
        raise InputError(f"{path} does not list {min(unlisted)}; export again")
    for name, expected in description.files.items():
        if fault := fault_of(folder / name, expected):
            raise InputError(f"{fault}; export again")
    return description
