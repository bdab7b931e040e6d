"""A call's arguments, where a format writes them as keys and values, and not as a JSON object."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fleetx.inference.chat.literals import Cursor, as_json, value_of

Schema = Mapping[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OF_PLAIN_TEXT = {"enum"}, {"const"}, {"minLength", "maxLength"}  # one of these, beside the type
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
TYPES |= {list: "array", dict: "object"}
_MOST_BRANCHES = 256  # of a schema, whose references may form a circle


@dataclass(frozen=True)
class Pairs:
    entry: str  # with KEY and VALUE
    separator: str = ""
    quote: str | None = None  # around a text that is not escaped; None where texts are as in JSON
    is_sorted: bool = False

    @property
    def parts(self) -> list[str]:
        """What stands before the key, before the value, and after it."""
        return re.split("KEY|VALUE", self.entry)

    def written(self, arguments: Mapping[str, Any]) -> str:
        def spelt(value: Any) -> str:
            is_bare = isinstance(value, str) and self.quote is not None
            return f"{self.quote}{value}{self.quote}" if is_bare else as_json(value)

        start, middle, end = self.parts
        entries = (f"{start}{key}{middle}{spelt(x)}{end}" for key, x in arguments.items())
        return self.separator.join(entries)

    def read(self, cursor: Cursor, schema: Schema, end: str) -> dict[str, Any]:
        """Up to and with `end`."""
        (start, middle, after), arguments = self.parts, {}
        for _ in cursor.items(self.separator, end):
            cursor.expect(start)
            key = cursor.until(key_end := middle.split()[0]).strip()
            if key not in properties_of(schema) and Cursor(key).word() != key:
                raise ValueError(f"{key!r} is no key")
            cursor.expect(middle.removeprefix(key_end))
            if self.quote == "":  # only the format's own line breaks are no part of the value
                text = cursor.until(after.strip()).removeprefix(middle[len(middle.rstrip()) :])
                text = text.removesuffix(after[: -len(after.lstrip())])
                arguments[key] = _typed(text, properties_of(schema).get(key), schema)
            else:
                arguments[key] = cursor.value()
        return arguments


def properties_of(schema: Schema) -> Schema:
    return own if isinstance(own := schema.get("properties"), dict) else {}


def plain_text(schema: Any, root: Schema) -> Schema | None:
    """The schema of a value that needs no quotes, since it can only be a text, or else null."""
    own = [branch for branch in branches(schema, root) if _types(branch) != {"null"}]
    if len(own) != 1 or _types(own[0]) - {"null"} != {"string"}:
        return None
    keywords = own[0].keys() - ANNOTATIONS - {"type"}
    return own[0] if any(keywords <= allowed for allowed in _OF_PLAIN_TEXT) else None


def types_of(schema: Any, root: Schema) -> set[str]:
    """Those that it may allow. An integer counts as a number."""
    return {name for branch in branches(schema, root) for name in _types(branch)}


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Its alternatives, with references followed."""
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return
        own = own if isinstance(own := waiting.pop(), dict) else {}
        keys = own.keys() - ANNOTATIONS
        if keys == {"anyOf"} and isinstance(own["anyOf"], list):
            waiting += own["anyOf"]
        elif keys == {"$ref"}:
            waiting.append(_referred(str(own["$ref"]), root))
        else:
            yield own
    yield {}


def _referred(reference: str, root: Any) -> Any:
    for name in reference.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root


def _types(schema: Schema) -> set[str]:
    given = schema.get("type", [*TYPES.values()])
    names = given if isinstance(given, list) else [given]
    types = {"number" if name == "integer" else str(name) for name in names}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return types & {TYPES.get(type(x)) for x in values} if isinstance(values, list) else types


def _typed(text: str, schema: Any, root: Schema) -> Any:
    """Without quotes, only the schema tells the text 12 from the number."""
    types = types_of(schema, root) - ({"string"} if plain_text(schema, root) else set())
    with suppress(ValueError):
        as_json(value := value_of(text))
        if TYPES[type(value)] in types:
            return value
    return text
