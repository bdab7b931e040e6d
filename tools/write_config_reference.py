"""Writes docs/configuration.md's tables from the schema. A test fails while they differ."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from fleetx.config.data_section import SourceConfig
from fleetx.config.fields import Section, options, section_type
from fleetx.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
MARK = "<!-- The rest is written by `make docs`. -->\n"


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner, key = section_type(field.annotation), prefix + (field.alias or name)
        if inner in (None, SourceConfig):
            yield row(key, field)
        elif key not in ("Eval", "Test"):  # these have Train's keys
            yield from rows(inner, "*." if key == "Train" else f"{key}.")


def row(key: str, field: FieldInfo) -> str:
    value = None if field.is_required() or field.default_factory else field.default
    shown = "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"
    choices = ", ".join(f"`{word}`" for word in options(field.annotation))
    meaning = f"{choices}. {field.description}" if choices else field.description
    return f"| `{key}` | {shown} | {meaning} |"


def page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for field in Config.model_fields.values():
        lines += [f"## {field.alias}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [*rows(field.annotation), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
