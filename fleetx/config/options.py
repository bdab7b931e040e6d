"""The keys of a user's module."""

from dataclasses import fields
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fleetx.common.errors import InputError, suggestion

Options = TypeVar("Options")


def read_options(given: dict[str, Any] | None, kind: type[Options]) -> Options:
    """A field's type decides how its text is read, and an unset key takes the default."""
    dataclass: Any = kind
    names = [field.name for field in fields(dataclass)]
    values = {name: value for name, value in (given or {}).items() if value not in (None, "")}
    for name in values.keys() - names:
        hint = suggestion(name, names) or f"; the keys here are {', '.join(names)}"
        raise InputError(f"unknown key Model.options.{name}{hint}")
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("Model.options", *first["loc"])))
        raise InputError(f"{key} is not valid: {first['msg']}") from None
