"""Writes docs/configuration.md's tables from the schema. A test fails while they differ."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml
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
    meaning, _, if_unset = field.description.partition("If unset, ")
    default = if_unset.removesuffix(".") or shown_default(field)
    choices = options(field.annotation)
    if not set(choices) <= set(re.findall(r"[\w-]+", f"{meaning} {default}")):
        meaning += f" One of {', '.join(f'`{word}`' for word in choices)}."
    return f"| `{key}` | {default} | {' '.join(meaning.split())} |"


def shown_default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, [], {}):
        return ""
    return f"`{yaml.safe_dump(field.default, default_flow_style=True).splitlines()[0]}`"


def page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for field in Config.model_fields.values():
        lines += [f"## {field.alias}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [*rows(field.annotation), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
