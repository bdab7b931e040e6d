"""Checks that the readers of fleetx's own formats share."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fleetx.common.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def refuse_newer(path: Path, version: int, newest_known: int) -> None:
    if version > newest_known:
        raise InputError(f"{path} has format version {version}; upgrade fleetx to read it")


def validated(model: type[Model], body: dict[str, Any], path: Path) -> Model:
    """The error names the first field of the file `path` that is wrong."""
    try:
        return model.model_validate(body)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path}: {place} is not valid") from None
