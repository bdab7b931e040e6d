"""From a JSON schema to a rule of llguidance's grammars, all of whose texts pass validation.

Where llguidance is laxer than a validator, the schema is narrowed or refused first.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import unquote

from fleetx.common.errors import InputError
from fleetx.config.json_schema import schema_text

MOST_REFERENCES = 256  # distinct targets of `$ref`
MOST_OPTIONAL = 400  # properties of one object, all of which llguidance may have to follow at once

Schema = dict[str, Any]

_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,32}",  # between two of JSON's tokens, and so never endless
    "json_allowed_escapes": 'nrbtf\\"',  # with \u, a further key could repeat a listed one
}
# Without \u, llguidance would drop the control characters that a schema asks for.
_FOR_CONTROLS = {"json_allowed_escapes": 'nrbtf\\"u', "json_allow_general_unicode_escapes": True}
_CONTROL = re.compile(r"\\u00([01]|7f)|\\\\[axv]")  # in JSON text, as itself or in a pattern
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_VALUES = "const", "enum", "default", "example", "examples", "discriminator"  # hold no schemas
_CONSTRAINTS = (
    *("type", "const", "enum", "$ref", "anyOf", "allOf", "oneOf", "properties", "required"),
    *("additionalProperties", "patternProperties", "minProperties", "maxProperties", "items"),
    *("prefixItems", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_BY_PLAIN_SPELLING = {name.lower(): name for name in _CONSTRAINTS}
_EXACT = 2**53 - 1  # llguidance reads numbers as doubles

_LEAP = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-(02-([01]\d|2[0-8])|(0[13-9]|1\d)-\d\d)|{_LEAP}-02-29)"
_TIME = r"\d\d:\d\d:[0-5]\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)"
_LABEL = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_HOST = rf"({_LABEL}\.)*[a-zA-Z]({_LABEL})?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_AFTER_SCHEME = rf"://({_HOST}|{_BYTE}(\.{_BYTE}){{3}})(:[1-5]?\d{{1,4}})?([/?#].*)?"
_WEB_ADDRESS = f"https?{_AFTER_SCHEME}"
# What a format must match besides, so that parsers take it: no 29 February 2023, no leap second.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(T?\d{1,5}[YMWDHS])+",
    "email": rf"[^@]+@({_LABEL}\.)+[a-zA-Z]{{2,}}",
    "uri": rf"([a-eg-z][a-z0-9]*|ftp){_AFTER_SCHEME}|(urn:|mailto:|file:///)\w.*",
}


def json_rule(given: Any) -> str:
    """The right side of a Lark rule. `given` is anything that `Generation.json_schema` takes."""
    root = json.loads(schema_text(given))
    _require_constraints(root)
    schemas = [*_subschemas(root, "#")]
    _require_finite(root, {x["$ref"] for _, x in schemas if isinstance(x.get("$ref"), str)})
    for place, schema in schemas:
        _narrow(schema, place)
    options = _OPTIONS | _FOR_CONTROLS if _CONTROL.search(json.dumps(root)) else _OPTIONS
    return f"%json {json.dumps(root | {'x-guidance': options})}"


def _refusal(reason: str) -> InputError:
    return InputError(f"the JSON schema cannot be enforced: {reason}")


def _too_large(reason: str) -> InputError:
    return InputError(f"the JSON schema is too large: {reason}")


def _part(schema: Schema, keyword: str, kind: type) -> Any:
    """What is missing or malformed counts as empty, and is left for llguidance to name."""
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _require_constraints(root: Schema) -> None:
    """An example of an answer, or a wrapper around a schema, would allow any answer."""
    remarks = "title", "description", "$schema", "$id", "$comment", "$defs", "definitions"
    if root.keys().isdisjoint(_CONSTRAINTS) and (others := [x for x in root if x not in remarks]):
        raise _refusal(f"it has {others[0]!r:.80}, but no keyword such as type or properties")
    if "x-guidance" in root:
        raise _refusal("x-guidance is not supported")


def _subschemas(node: Any, place: str) -> Iterator[tuple[str, Schema]]:
    """Under unknown keywords too, since a `$ref` may point there."""
    if isinstance(node, list):
        for number, item in enumerate(node):
            yield from _subschemas(item, f"{place}/{number}")
    elif isinstance(node, dict):
        yield place, node
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                for name, inner in value.items():
                    yield from _subschemas(inner, f"{place}/{keyword}/{name:.80}")
            elif keyword not in _VALUES:
                yield from _subschemas(value, f"{place}/{keyword:.80}")


def _narrow(schema: Schema, place: str) -> None:
    for keyword, value in schema.items():
        meant = _BY_PLAIN_SPELLING.get(keyword.lower().replace("_", ""), keyword)
        if meant not in schema and not isinstance(value, dict):  # else it may be a schema's name
            raise _refusal(f"{place} has the unknown keyword {keyword}; did you mean {meant}?")
    for keyword in ("$id", "$schema"):  # which name addresses
        schema.pop(keyword, None)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]
    required = len(_part(schema, "required", list))
    if (least := _part(schema, "minProperties", int)) > max(1, required):
        raise _refusal(f"{place} has minProperties {least}, but further keys could be equal")
    if len(_part(schema, "properties", dict)) - required > MOST_OPTIONAL:
        raise _too_large(f"{place} has over {MOST_OPTIONAL} optional properties")
    if not _is_exact([schema.get("const"), schema.get("enum")]):
        raise _refusal(f"{place} has a whole number beyond 2^53 in its const or enum")
    _narrow_bound(schema, place, "minimum", "exclusiveMinimum", -1)
    _narrow_bound(schema, place, "maximum", "exclusiveMaximum", 1)
    if pattern := _FORMATS.get(name := _part(schema, "format", str)):
        is_web = name == "uri" and schema.get("maxLength") == 2083  # pydantic's HttpUrl
        _also_require(schema, {"pattern": f"^({_WEB_ADDRESS if is_web else pattern})$"})


def _narrow_bound(schema: Schema, place: str, inclusive: str, exclusive: str, sign: int) -> None:
    """To one inclusive bound: 0.99999999999999999 lies below 1, but is read as 1."""
    if schema.get(exclusive) is True and inclusive in schema:  # as draft 4 spells it
        schema[exclusive] = schema.pop(inclusive)
    bounds = [sign * schema[inclusive]] if _is_number(schema.get(inclusive)) else []
    if _is_number(schema.get(exclusive)):
        bounds.append(_just_below(min(max(sign * schema.pop(exclusive), -(2**53)), 2**53)))
    if bounds and min(bounds) < -_EXACT:
        raise _refusal(f"{place} has a {inclusive} beyond 2^53")
    if not bounds:
        return
    schema[inclusive] = sign * (bound := min(*bounds, _EXACT))
    # llguidance leaves out the shorter numbers with which such a bound begins, as 0.9 of 0.95.
    whole, _, fraction = f"{Decimal(str(sign * bound)):f}".partition(".")
    if bound > 0 and len(fraction) > 1 and schema.get("type") != "integer":
        shorter = [float(f"{whole}.{fraction[:digits]}") for digits in range(1, len(fraction))]
        _also_require(schema, {"anyOf": [{inclusive: sign * bound}, {"enum": shorter}]})


def _also_require(schema: Schema, more: Schema) -> None:
    schema["allOf"] = [*_part(schema, "allOf", list), more]


def _just_below(bound: float) -> float:
    """With 14 digits at most, which survive each conversion."""
    digits = 13 - math.floor(math.log10(abs(bound) or 1))
    return round(bound - 10.0**-digits, digits) if digits > 0 else math.ceil(bound) - 1


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= _EXACT


def _require_finite(root: Schema, references: set[str]) -> None:
    """A model could never finish a value that must contain itself."""
    if len(references) > MOST_REFERENCES:
        raise _too_large(f"it has over {MOST_REFERENCES} targets of $ref")
    endless = {reference: _target(root, reference) for reference in sorted(references)}
    while finite := [name for name, schema in endless.items() if _can_end(schema, endless)]:
        endless = {name: schema for name, schema in endless.items() if name not in finite}
    if endless:
        raise _refusal(f"it is unsatisfiable, since {min(endless):.200} nests without end")


def _target(root: Schema, reference: str) -> Any:
    first, *steps = unquote(reference).split("/")
    if first != "#":
        raise _refusal(
            f"the $ref {reference:.200} does not start with #/, and fleetx fetches nothing; put "
            "its target in $defs"
        )
    with suppress(LookupError, TypeError, ValueError):
        node: Any = root
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            node = node[int(step) if isinstance(node, list) else step]
        return node
    raise _refusal(f"the $ref {reference:.200} points at nothing")


def _can_end(schema: Any, endless: dict[str, Any]) -> bool:
    if not isinstance(schema, dict):
        return True
    part = partial(_part, schema)
    needed = [*part("allOf", list)]
    if schema.get("type") == "object":
        required = {name for name in part("required", list) if isinstance(name, str)}
        needed += [inner for name, inner in part("properties", dict).items() if name in required]
    if schema.get("type") == "array" and (least := part("minItems", int)):
        needed += [*part("prefixItems", list), schema.get("items")][:least]
    choices = filter(None, (part("anyOf", list), part("oneOf", list)))
    return (
        part("$ref", str) not in endless
        and all(_can_end(inner, endless) for inner in needed)
        and all(any(_can_end(inner, endless) for inner in options) for options in choices)
    )
