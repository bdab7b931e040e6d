"""What the schema is built from.

Values arrive from YAML as text, and a key's type decides how that text is read. So `2e-5` is a
number where one is wanted, and `output_dir: 2024` stays a name.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from fleetx.common.errors import InputError, suggestion
from fleetx.common.urls import hidden, without_secrets

_UNITS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "day": 86400}
_SECONDS = {name: n for unit, n in _UNITS.items() for name in (unit[0], unit, f"{unit}s")}
Own = TypeVar("Own", bound="Section")
Options = TypeVar("Options")
Item = TypeVar("Item")


class ConfigError(InputError):
    """A fault in the value of `key`. The loader adds the file and line that set it."""

    def __init__(self, key: str, complaint: str) -> None:
        super().__init__(f"{key} {complaint}")
        self.key, self.complaint = key, complaint


@dataclass(frozen=True)
class Origins:
    """Where keys were set: 0 is an override, 1 the file, 2 its base, and so on."""

    distances: Mapping[str, int] = field(default_factory=dict, compare=False)
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)  # the foreign ones
    notes: Sequence[str] = field(default=(), compare=False)  # on what those mean here, for the log

    def spelling(self, key: str) -> str:
        """The key as the user wrote it."""
        return self.spellings.get(key, key)

    def is_override(self, key: str) -> bool:
        return self.distances.get(key) == 0

    def since(self, key: str | None) -> set[str]:
        """The keys that were set in the same place as `key` or later. For None, the overrides."""
        limit = self.distances.get(key, -1) if key else 0
        return {name for name, distance in self.distances.items() if distance <= limit}


def as_list(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _read_whole_number(value: Any) -> Any:
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)  # 1e5; pydantic refuses it if it has a fractional part
    return value


def _check_limit(value: int) -> int:
    if value < -1:
        raise ValueError("should be -1 or more")
    return value


def _check_positive_limit(value: float) -> float:
    if value < 1 and value != -1:
        raise ValueError("should be 1 or more, or -1 for no limit")
    return value


def seconds_in(duration: str) -> float:
    text = duration.lower().replace(" ", "")
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # as Slurm writes it
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    parts = re.findall(r"(\d{1,9}(?:\.\d{1,9})?)([a-z]+)", text)
    is_whole = "".join(map("".join, parts)) == text and all(x in _SECONDS for _, x in parts)
    if not is_whole or not (total := sum(float(n) * _SECONDS[unit] for n, unit in parts)):
        raise ValueError("should be a time with its unit, such as 45s, 90m, 1h30m, 2d or 1:30:00")
    return total


def _check_duration(duration: str) -> str:
    seconds_in(duration)
    return duration


Listed = Annotated[list[Item], BeforeValidator(as_list)]  # one item needs no brackets
Duration = Annotated[str, AfterValidator(_check_duration)]
Location = Annotated[str, AfterValidator(hidden), PlainSerializer(hidden)]  # of data
Whole = Annotated[int, BeforeValidator(_read_whole_number), Field(lt=2**63)]
Count = Annotated[Whole, Field(gt=0)]
Natural = Annotated[Whole, Field(ge=0)]
Limit = Annotated[Whole, AfterValidator(_check_limit)]
PositiveLimit = Annotated[Whole, AfterValidator(_check_positive_limit)]
Timeout = Annotated[float, AfterValidator(_check_positive_limit)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


def key(default: Any, description: str) -> Any:
    """The text is for docs/configuration.md. A last sentence "If unset, X." gives the default."""
    return Field(default=default, description=description)


def complaint_of(value: Any, fault: Any) -> str:
    """One of pydantic's errors, as the rest of a sentence that starts with the key."""
    shown = text if len(text := without_secrets(repr(value))) < 200 else f"{text[:200]}..."
    if fault["type"] == "model_type":
        return f"is {shown}, but should be a mapping of keys"
    wish = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("List ")
    return f"is {shown}, but {wish.partition(', unable to')[0].partition(' after validation')[0]}"


def value_at(tree: Any, dotted_key: str) -> Any:
    """In a configuration's YAML form. None if it is unset."""
    for part in dotted_key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def flattened(tree: dict[str, Any]) -> dict[str, Any]:
    """A configuration's YAML form, by dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        inner = flattened(value).items() if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{key}": x for key, x in inner}
    return flat


def options(annotation: Any) -> list[str]:
    """The words that a key of this type may hold, if it is a choice."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in options(inner)]


def section_type(annotation: Any) -> "type[Section] | None":
    """The section that a key of this type holds, if any."""
    if get_origin(annotation) is None and isinstance(annotation, type):
        return annotation if issubclass(annotation, Section) else None
    return next(filter(None, map(section_type, get_args(annotation))), None)


class Section(BaseModel):
    """Unknown keys are errors, unset keys take their defaults, and options ignore letter case.

    A user's program may assign to a section. fleetx never does: it makes changed copies.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, populate_by_name=False)

    def replace(self: Own, **values: Any) -> Own:
        """A copy with these fields. It shares the sections within it."""
        return self.model_copy(update=values)

    def updated(self: Own, changes: Mapping[str, Any]) -> Own:
        """The same for dotted keys as YAML spells them, such as `Model.vocab_size`."""
        names = {field.alias or name: name for name, field in type(self).model_fields.items()}
        section = self
        for dotted_key, value in changes.items():
            first, _, rest = dotted_key.partition(".")
            new = getattr(section, names[first]).updated({rest: value}) if rest else value
            section = section.replace(**{names[first]: new})
        return section

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        values = {}
        for name, value in given.items():
            if name in known and value in (None, ""):
                continue
            values[name] = spelt(value, options(known[name].annotation) if name in known else [])
        return values


def spelt(value: Any, words: list[str]) -> Any:
    """The one of `words` that `value` means, or else `value`."""
    if words and isinstance(value, list):
        return [spelt(item, words) for item in value]
    if words and isinstance(value, str):
        plain = value.strip().lower().replace("-", "")  # as in SST-2
        return next((word for word in words if word.lower().replace("-", "") == plain), value)
    return value


def read_value(key: str, value: Any, kind: Any) -> Any:
    """As a section would read it, for a key that the schema lacks."""
    try:
        return TypeAdapter(kind).validate_python(spelt(value, options(kind)))
    except ValidationError as error:
        raise ConfigError(key, complaint_of(value, error.errors()[0])) from None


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
