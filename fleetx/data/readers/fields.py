"""A record's fields, whatever format it came from."""

from collections.abc import Callable, Iterable
from typing import Any

from fleetx.common.errors import InputError

Record = dict[str, Any]
OnFault = Callable[[str], None]  # is told what is wrong with a row, which is then skipped
AS_JSON = "; if it is meant as JSON, write it with json.dumps"


def refuse(fault: str) -> None:
    raise InputError(fault)


def find_name(names: Iterable[str], field: str) -> str | None:
    """A record's name for a field, which may differ in case."""
    if field in names:
        return field
    alike = [name for name in names if name.strip().lower() == field.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def distinct(names: Iterable[str]) -> list[str]:
    """A name that comes again gets a number, as in `note.1`."""
    taken: dict[str, None] = {}
    for name in names:
        new, number = name, 0
        while new in taken:
            new = f"{name}.{(number := number + 1)}"
        taken[new] = None
    return list(taken)


def text_field(record: Record, field: str, where: str, hint: str = "") -> str:
    if (name := find_name(record, field)) is None:
        raise InputError(f'{where}: no field "{field}" among {", ".join(record) or "none"}{hint}')
    text = "" if record[name] is None else record[name]
    if not isinstance(text, str):
        kind, way_out = type(text).__name__, AS_JSON if isinstance(text, dict) else ""
        raise InputError(f'{where}: the field "{name}" holds {kind}, not text{way_out}')
    return whole_characters(text, where)


def whole_characters(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: a \\u escape is half of a character") from None
    return text
