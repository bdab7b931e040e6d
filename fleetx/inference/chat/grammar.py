"""The grammar of a chat's answer: free reasoning, and then JSON or calls in the model's format."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fleetx.common.errors import InputError
from fleetx.config.json_schema import schema_text
from fleetx.data.readers.chats import END_THINK, THINK
from fleetx.data.tokenizers.chat_renderer import any_of
from fleetx.inference.chat.arguments import (
    ANNOTATIONS,
    TYPES,
    Pairs,
    Schema,
    plain_text,
    properties_of,
    types_of,
)
from fleetx.inference.chat.conventions import Conventions
from fleetx.inference.chat.formats import CallFormat, Tools
from fleetx.inference.chat.parser import Stage
from fleetx.inference.grammar import Grammar
from fleetx.inference.schemas import json_rule

MOST_CHARACTERS = 1_000_000  # of a grammar, with all its schemas
_DEFINITIONS = "$defs", "definitions"
_OF_ARGUMENTS = {*ANNOTATIONS, *_DEFINITIONS, "type", "properties", "required", "$id"}
_OF_ARGUMENTS |= {"additionalProperties", "propertyNames"}
_SPACE = r"/[ \n]{0,3}/"  # bounded, or a model could write nothing else
_ANY = "/(?s:.*)/"
_QUOTED = r"""/'([^'\\\x00-\x1f]|\\[nrt\\'"])*'/"""  # as Python writes a text


@dataclass(frozen=True)
class Demands:
    """What an answer must be."""

    schema: Schema | None = None  # of its text
    tools: Tools = field(default_factory=dict)  # that it may call
    must_call: bool = False
    loose: Collection[str] = ()  # the tools whose arguments need only be readable
    may_call_several: bool = True

    @property
    def allows_anything(self) -> bool:
        are_calls_free = len(self.loose) == len(self.tools) and self.may_call_several
        return self.schema is None and (not self.tools or are_calls_free)


def answer_grammar(conventions: Conventions, stage: Stage, demands: Demands) -> Grammar:
    name = "the tools' schemas" if demands.tools else "the JSON schema"
    lark = _Writer(conventions).lark(stage, demands)
    return Grammar(lark, conventions.template.tokenizer, name)


class _Writer:
    """Each method returns a piece of a rule. The lexer never goes back, so a free text is one
    terminal with the marker that ends it."""

    def __init__(self, conventions: Conventions) -> None:
        self._conventions, self._ids = conventions, conventions.template.tokenizer.special_tokens()
        self._special = re.compile(f"({any_of(self._ids).pattern})")
        self._names: dict[str, str] = {}  # of the rules and terminals, by their right sides
        self._size = 0

    def lark(self, stage: Stage, demands: Demands) -> str:
        own = self._conventions
        may_open = stage == "start" and own.may_reason
        answer = self._answer(demands, stage, [THINK] if may_open else [])
        if stage == "reasoning" or may_open:
            thought = self._until(own.end_think, [END_THINK])
            thought = f"{thought} {self._answer(demands, 'answer', [])}"
            answer = (
                f"{answer} | {self._after(_SPACE, own.think)} {thought}" if may_open else thought
            )
        return "\n".join([f"start: {answer}", *(f"{x}: {body}" for body, x in self._names.items())])

    def _answer(self, demands: Demands, stage: Stage, banned: list[str]) -> str:
        own, choices = self._conventions, []
        opening = self._literal("" if stage == "text" else own.answer_opening)
        if demands.schema is not None and not demands.must_call:
            space = f"{_SPACE}?" if stage == "answer" or own.template.lead else ""
            choices.append(f"{space} {opening} {self._rule(json_rule(demands.schema))}")
        if demands.tools:
            form = own.require_tools()
            calls = self._calls(form, demands)
            choices.append(f"{self._after(_SPACE, form.start)} {calls}")
            if demands.schema is None and not demands.must_call:
                banned = [*banned, *form.other_starts]
                text = self._text(
                    [form.start, *banned], "" if form.start else r" & ~/\s*\{(?s:.*)/"
                )
                choices.append(f"{opening} {text}?")
                if form.start and not own.answer_opening:
                    choices.append(f"{self._until(form.start, banned)} {calls}")
        return self._rule(" | ".join(choices))

    def _calls(self, form: CallFormat, demands: Demands) -> str:
        """All that follows the first block's start."""
        tools = {**demands.tools} | {x: _loosened(demands.tools[x], form) for x in demands.loose}
        call = self._rule(" | ".join(self._call(form, *tool) for tool in tools.items()))
        left, right = form.brackets
        left, right = self._literal(left), self._literal(right + form.end)
        if not (demands.may_call_several and self._conventions.takes_parallel_calls):
            return self._rule(f"{left} {call} {right}")
        if form.separator is not None:
            return self._rule(f"{left} {call} ({self._literal(form.separator)} {call})* {right}")
        block = self._rule(f"{left} {call} {right}")
        return self._rule(f"{block} ({self._literal(form.gap + form.start)} {block})*")

    def _call(self, form: CallFormat, name: str, schema: Schema) -> str:
        head, middle, tail = form.parts
        try:
            schema = _of_arguments(schema)
            whole = json_rule(schema)
            arguments = self._pairs(form.pairs, schema) if form.pairs else self._rule(whole)
        except InputError as error:
            raise InputError(f"the tool {name}: {error}") from None
        return f"{self._literal(head + name + middle)} {arguments} {self._literal(tail)}"

    def _pairs(self, pairs: Pairs, schema: Schema) -> str:
        if unknown := _unenforceable(schema):
            raise InputError(f"{unknown} cannot be enforced in this model's format of tool calls")
        (start, middle, _), separator = pairs.parts, self._literal(pairs.separator)
        properties, required = properties_of(schema), schema.get("required", [])
        keys = [*dict.fromkeys([*properties, *required])]
        further = schema.get("additionalProperties", True)
        if not keys and further is not False:
            key = f"{self._literal(start)} /[a-zA-Z_][a-zA-Z0-9_]{{0,63}}/ {self._literal(middle)}"
            entry = self._rule(f"{key} {self._value(pairs, further, schema)}")
            return f"({entry} ({separator} {entry})*)?"
        # Many arguments may refer to one large definition.
        value_of = cache(lambda text: self._value(pairs, json.loads(text), schema))
        first = later = '""'  # the entries from here on, if none or some came before
        for key in reversed(sorted(keys) if pairs.is_sorted else keys):
            if key != key.strip() or not key or middle.split()[0] in key:
                raise InputError(f"this model's format of tool calls cannot spell the key {key!r}")
            value = value_of(json.dumps(_without_annotations(properties.get(key, further))))
            entry = self._rule(f"{self._literal(start + key + middle)} {value}")
            is_required = key in required
            first = self._rule(f"{entry} {later}" + ("" if is_required else f" | {first}"))
            later = self._rule(f"({separator} {entry}){'' if is_required else '?'} {later}")
        return first

    def _value(self, pairs: Pairs, schema: Any, root: Schema) -> str:
        """With what follows it in its entry."""
        quote, after = pairs.quote, pairs.parts[2]
        if not isinstance(schema, dict):
            schema = {} if schema else {"anyOf": [False]}
        if quote is None or not (text := plain_text(schema, root)):
            if '"$ref"' in json.dumps(schema):
                schema = schema | {name: root[name] for name in _DEFINITIONS if name in root}
            choices = [self._rule(json_rule(schema))]
            if schema.keys() - ANNOTATIONS == {"type"}:
                in_python = {"boolean": '"True" | "False"'} | ({} if quote else {"string": _QUOTED})
                choices += filter(None, [in_python.get(str(schema["type"]))])
            return f"({' | '.join(choices)}) {self._literal(after)}"
        if "const" in text or "enum" in text:
            listed = [text["const"]] if "const" in text else text["enum"]
            ends = [self._literal(quote + after)] if "" in listed else []
            # One terminal, since llguidance follows at most 2,000 alternatives of a rule.
            if words := " | ".join(json.dumps(x) for x in listed if x and isinstance(x, str)):
                ends.append(self._after(self._rule(f"({words})", "T"), quote + after, True))
        else:
            ends = [self._until(quote + after, [], text.get("minLength", 0), text.get("maxLength"))]
        choices = [f"{self._literal(quote)} {end}" for end in ends]
        if "null" in types_of(schema, root):
            choices.append(self._literal(f"null{after}"))
        return self._rule(" | ".join(choices))

    def _until(
        self, marker: str, banned: Collection[str], least: int = 0, most: int | None = None
    ) -> str:
        """A text of so many characters, and this marker after it."""
        if not all(type(length) is int for length in (least, most or 0)):
            raise InputError("minLength and maxLength must be whole numbers")
        lengths = f" & /(?s:.{{{least},{'' if most is None else most}}})/"
        return self._after(self._text([marker.strip(), *banned], lengths), marker, least > 0)

    def _after(self, text: str, marker: str, is_needed: bool = False) -> str:
        found = self._special.search(marker)
        plain = marker[: found.start()] if found else marker
        if plain:
            text = self._rule(f"{text} {json.dumps(plain)}", "T")
        elif not is_needed:  # a terminal cannot be empty
            text += "?"
        return f"{text} {self._literal(marker[len(plain) :])}"

    def _text(self, banned: Collection[str], condition: str = "") -> str:
        """Special tokens are no part of it, and it cannot spell these markers out either."""
        markers = " | ".join(json.dumps(marker) for marker in banned if marker)
        return self._rule(f"{_ANY} & ~({_ANY} ({markers}) {_ANY}){condition}", "T")

    def _literal(self, text: str) -> str:
        """A text in which special tokens may be spelt out."""
        parts, ids = filter(None, self._special.split(text)), self._ids
        return " ".join(f"<[{ids[x]}]>" if x in ids else json.dumps(x) for x in parts) or '""'

    def _rule(self, body: str, kind: str = "r") -> str:
        """Its name, which is in capitals for a terminal."""
        if body not in self._names:
            self._names[body], self._size = f"{kind}{len(self._names)}", self._size + len(body)
        if self._size > MOST_CHARACTERS:
            raise InputError(f"the schemas are too large: over {MOST_CHARACTERS:,} characters")
        return self._names[body]


def _of_arguments(given: Schema) -> Schema:
    """A function takes an object, and only the arguments that it lists."""
    schema = {"type": "object"} | json.loads(schema_text(given))
    if schema["type"] != "object":
        raise InputError("its parameters must have the type object")
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise InputError("required must be a list of names")
    is_listed = "properties" in schema and properties_of(schema).keys() >= {*required}
    is_plain = not schema.keys() - _OF_ARGUMENTS
    return {"additionalProperties": False} | schema if is_listed and is_plain else schema


def _without_annotations(schema: Any) -> Any:
    is_mapping = isinstance(schema, dict)
    return {k: x for k, x in schema.items() if k not in ANNOTATIONS} if is_mapping else schema


def _loosened(schema: Schema, form: CallFormat) -> Schema:
    """A format with keys and values must still know which of them are texts."""
    if not form.pairs or not (properties := properties_of(schema)):
        return {"type": "object"}
    types = {key: types_of(own, schema) & {*TYPES.values()} for key, own in properties.items()}
    return {"properties": {key: {"type": sorted(x)} if x else {} for key, x in types.items()}}


def _unenforceable(schema: Schema) -> str | None:
    """Where each argument has a grammar of its own, nothing can relate it to the others."""
    if others := sorted(x for x in schema.keys() - _OF_ARGUMENTS if not x.startswith("x-")):
        return f"{others[0]} beside properties"
    if schema.get("propertyNames", True) not in (True, {}, {"type": "string"}):
        return "propertyNames"
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
        return "a $ref that points outside $defs"
    return None
