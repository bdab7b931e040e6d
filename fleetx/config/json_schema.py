"""A JSON schema as users give it, turned into the JSON text that a configuration holds."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError

from fleetx.common.errors import InputError, first_line
from fleetx.common.text import read_text

MOST_CHARACTERS = 100_000  # without indentation
MOST_DEPTH = 64  # of objects and lists
_MOST_WRITTEN = 10 * MOST_CHARACTERS


def schema_text(given: Any) -> str:
    """From a mapping, a pydantic model's class, JSON text, or the path of a JSON file."""
    name = "the JSON schema"
    try:
        if isinstance(given, type) and issubclass(given, BaseModel):
            given = _of_model(given)
        elif isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            path, name = Path(given).expanduser(), f"{name} {given}"
            given = json.loads(read_text(path, _MOST_WRITTEN, "a JSON schema"))
        if not isinstance(given, Mapping):
            raise InputError(
                f"{name} should be a mapping, a JSON file of one, or a pydantic model's class"
            )
        _require_within_limits(given, name)
        text = json.dumps(dict(given), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()  # which fails on half a surrogate pair
    except RecursionError:
        raise _too_deep(name) from None
    except (ValueError, TypeError, PydanticUserError) as error:
        raise InputError(f"{name} is not valid JSON: {first_line(error)}") from None
    if len(text) > MOST_CHARACTERS:
        raise _too_large(name)
    return text


def _of_model(model: type[BaseModel]) -> dict[str, Any]:
    """Without the further keys that the model would only drop."""
    schema = model.model_json_schema()
    for own in (schema, *schema.get("$defs", {}).values()):
        if "properties" in own:
            own.setdefault("additionalProperties", False)
    return schema


def _require_within_limits(schema: Mapping[str, Any], name: str) -> None:
    """Level by level, since Python's objects may hold themselves, or one another many times."""
    level: list[Any] = [schema]
    values = 0
    for _ in range(MOST_DEPTH):
        nested = [x for x in level if isinstance(x, Mapping | list | tuple)]
        if (values := values + sum(map(len, nested))) > MOST_CHARACTERS:
            raise _too_large(name)
        level = [x for own in nested for x in (own.values() if isinstance(own, Mapping) else own)]
    if any(isinstance(x, Mapping | list | tuple) for x in level):
        raise _too_deep(name)


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is too large: over {MOST_CHARACTERS:,} characters")


def _too_deep(name: str) -> InputError:
    return InputError(f"{name} is too deep: over {MOST_DEPTH} levels of objects and lists")
