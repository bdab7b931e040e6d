"""Whatever a schema's grammar allows passes jsonschema and pydantic, and the rest is refused."""

import datetime
import ipaddress
import json
import random
import socket
import time
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.config.json_schema import schema_text
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.inference.chat.formats import Call
from fleetx.inference.chat.grammar import Demands, answer_grammar
from fleetx.inference.grammar import Grammar
from tests.inference import test_tool_calls

BYTES, END = ByteTokenizer(), 256
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
OPEN = {"type": "object", "properties": {"a": {"type": "integer"}}}
DATE, MOMENT = ({"type": "string", "format": name} for name in ("date", "date-time"))


def allowed(guide):
    guide.restrict(values := np.zeros(257, np.float32), [END])
    return np.flatnonzero(values == 0).tolist()


def random_answers(schema, count):
    """It prefers the bytes that end a value, make a number extreme or begin an escape."""
    grammar, chance, answers = Grammar.of_schema(schema, BYTES), random.Random(0), []
    for _ in range(count):
        guide, tokens = grammar.guide(), []
        while tokens[-1:] != [END] and len(tokens) < 1500:
            options = allowed(guide)
            telling = [token for token in options if token in [*b'"]}029\\u']]
            tokens.append(chance.choice(telling if telling and chance.random() < 0.5 else options))
            if tokens[-1] != END:
                guide.take(tokens[-1])
        answers += [bytes(tokens[:-1]).decode()] if tokens[-1] == END else []
    return answers


def accepts(grammar, text):
    guide = grammar.guide()
    for token in text.encode():
        if token not in allowed(guide):
            return False
        guide.take(token)
    return END in allowed(guide)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    share: float = pydantic.Field(gt=0, lt=1)
    kittens: list["Cat"] = pydantic.Field(max_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str = pydantic.Field(min_length=2, max_length=4)
    tag: str | None = pydantic.Field(None, pattern=r"^[A-Z]\s\d+$")


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        tuple[datetime.date, datetime.datetime, datetime.time, datetime.timedelta],
        tuple[uuid.UUID, ipaddress.IPv4Address, ipaddress.IPv6Address],
        tuple[pydantic.AnyUrl, pydantic.HttpUrl],
        dict[str, tuple[int, float, bool, str]],
        Literal["a/b\n", "é😀", 3],
        tuple[Literal["a\x01\x7f"], dict[str, str]],
    ],
    ids=["models", "times", "ids", "addresses", "values", "texts", "controls"],
)
def test_every_answer_validates(kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    validator = jsonschema.Draft202012Validator(schema, format_checker=FORMATS)
    answers = random_answers(schema, 30)
    assert len(answers) > 20
    for answer in answers:
        adapter.validate_json(answer)
        validator.validate(json.loads(answer))


@settings(max_examples=30)
@given(
    st.lists(st.decimals(-1000, 1000, places=2).map(float), min_size=2, max_size=2).map(sorted),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
    st.sampled_from(["number", "integer"]),
)
def test_numbers_next_to_a_bound_are_allowed_only_if_they_validate(bounds, lower, upper, kind):
    low, high = bounds[0], bounds[1] + 2
    schema = {"type": kind, lower: low, upper: high}
    grammar, validator = Grammar.of_schema(schema, BYTES), jsonschema.Draft202012Validator(schema)
    for near in (bound + step for bound in (low, high) for step in (-0.01, 0, 0.01)):
        plain = f"{near:.2f}"
        for text in (f"{near:.0f}", plain, plain + "9" * 20, plain + "0" * 20 + "1"):
            assert validator.is_valid(json.loads(text)) or not accepts(grammar, text), text
    assert accepts(grammar, str(round((low + high) / 2)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (OPEN, '{\n    "a": 1\n}', "{" + " " * 40 + "}"),
        (OPEN, '{"a":1}', "{\n\n}"),
        (OPEN, "{}", "{} "),
        (OPEN, '{"a": 1, "b": "x"}', r'{"a": 1, "\u0061": "x"}'),
        (OPEN, '{"😀": 1}', r'{"\ud83d": 1}'),
        (OPEN | {"title": "\x01"}, r'{"\u0001": 1}', r'{"\ud83d": 1}'),
        ({"type": "string"}, r'"\"\\\n"', r'"\ud83d"'),
        ({"type": "string", "pattern": r"^a\x01b$"}, r'"a\u0001b"', '"ab"'),
        (DATE, '"2024-02-29"', '"1900-02-29"'),
        (DATE, '"2000-02-29"', '"0000-01-01"'),
        (MOMENT, '"2016-12-31T23:59:59.5+01:00"', '"2016-12-31T23:59:60Z"'),
        ({"type": "string", "format": "email"}, '"a.b@example.org"', '"a@b"'),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**53 - 1), str(2**63)),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": True}, "0.999", "1"),
        ({"type": "number", "exclusiveMinimum": -0.25}, "-0.2", "-0.25"),
        ({"type": ["integer", "null"], "maximum": 2.75}, "2", "2.7"),
        ({"type": "array", "uniqueItems": False}, "[1, 1]", "[1,]"),
    ],
)
def test_the_edges_of_json(schema, good, bad):
    grammar = Grammar.of_schema(schema, BYTES)
    assert accepts(grammar, good) and not accepts(grammar, bad)


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def many(count, make):
    return {f"p{number}": make(number) for number in range(count)}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (nested(65), "too deep: over 64 levels"),
        (nested(5000), "too deep: over 64 levels"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "too deep: over 64 levels"),
        ({"const": "x" * 100_000}, "too large: over 100,000 characters"),
        ({"enum": [[[0] * 1000] * 1000] * 1000}, "too large: over 100,000 characters"),
        ({"properties": many(401, lambda _: {})}, "# has over 400 optional properties"),
        ({"properties": many(257, lambda n: {"$ref": f"#/{n}"})}, "over 256 targets"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, r"Unsatisfiable.*minimum \(3\)"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end"),
        ({"$ref": "#/$defs/gone"}, r"#/\$defs/gone points at nothing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "not": {"const": "a"}}, '"not"'),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf may overlap"),
        ({"type": "object", "minProperties": 2}, "minProperties 2"),
        ({"enum": [2**53 + 1]}, "beyond 2"),
        ({"items": {"max_length": 3}}, "#/items has the unknown keyword max_length"),
        ({"name": "person", "schema": OPEN}, "has 'name', but no keyword such as type"),
        ({"type": "string", "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud83d"}, "not valid JSON"),
        ([OPEN], "should be a mapping"),
    ],
    ids=lambda given: given[:20] if isinstance(given, str) else None,
)
def test_a_schema_is_refused_quickly_and_by_name(schema, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        Grammar.of_schema(schema, BYTES)
    assert time.process_time() - start < 2


def test_schemas_at_the_limits_are_followed():
    assert accepts(Grammar.of_schema(nested(64), BYTES), "[" * 63 + "null" + "]" * 63)
    wide = {"type": "object", "properties": many(400, lambda _: {"type": "integer"})}
    assert accepts(Grammar.of_schema(wide, BYTES), '{ "p0": 1, "p399": 2}')


def test_no_address_in_a_schema_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(InputError, match="fetches nothing"):
            Grammar.of_schema({"items": {"$ref": address}}, BYTES)
        named = {"$id": address, "$schema": address, "$ref": "#/$defs/a", "$defs": {"a": OPEN}}
        assert accepts(Grammar.of_schema(named, BYTES), '{"a": 1}')
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_key_keeps_a_schemas_types_however_it_is_given():
    schema = {"enum": ["1", 1, 2e-5, "true", True, None, "no", "None", ""]}
    Path("schema.json").write_text(json.dumps(schema, indent=2), "utf-8-sig")
    Path("base.yaml").write_text("_base_: gpt_base\nGeneration: {json_schema: {type: object}}")
    listed = "['1', 1, 2e-5, 'true', True, null, no, 'None', '']"
    Path("own.yaml").write_text(f"_base_: base.yaml\nGeneration:\n json_schema:\n  enum: {listed}")
    configs = [
        fleetx.load_config("own.yaml"),
        fleetx.load_config("base.yaml", [f"Generation.json_schema={json.dumps(schema)}"]),
        fleetx.load_config("base.yaml", ["Generation.json_schema=schema.json"]),
        fleetx.load_config({"_base_": "base.yaml", "Generation": {"json_schema": schema}}),
    ]
    Path("schema.json").unlink()
    Path("stored.yaml").write_text(configs[2].as_yaml())
    for config in [*configs, fleetx.load_config("stored.yaml")]:
        assert config.generation.json_schema == json.dumps(schema, separators=(",", ":"))


def test_a_pydantic_model_gets_no_keys_that_it_would_drop():
    grammar = Grammar.of_schema(schema_text(Dog), BYTES)
    assert accepts(grammar, '{"kind": "dog", "name": "Rex"}')
    assert not accepts(grammar, '{"kind": "dog", "name": "Rex", "age": 3}')


def test_arguments_that_share_a_definition_cost_no_more_than_their_schema():
    ports = {f"p{n}": {"$ref": "#/$defs/port", "title": str(n)} for n in range(300)}
    schema = {"properties": ports, "$defs": {"port": {"enum": [*map(str, range(3000))]}}}
    own, start = test_tool_calls.conventions("qwen3_6"), time.process_time()
    grammar = answer_grammar(own, "answer", Demands(tools={"tide": schema}, must_call=True))
    assert time.process_time() - start < 2
    for port in ("2999", "3000"):
        (call,) = own.template.encode([own.call_format.written([Call("tide", {"p7": port})])])
        assert test_tool_calls.accepts(grammar, own, call.tolist()) == (port == "2999")


@pytest.mark.parametrize("name", ["qwen3_6", "glm4moe", "gemma4_v5"])
def test_a_listed_argument_without_quotes_may_be_empty_or_begin_another(name):
    own, listed = test_tool_calls.conventions(name), ["", "a", "a\nb", "é🙂"]
    demands = Demands(tools={"tide": {"properties": {"port": {"enum": listed}}}}, must_call=True)
    grammar = answer_grammar(own, "answer", demands)
    for port in (*listed, "b", "a\n"):
        (call,) = own.template.encode([own.call_format.written([Call("tide", {"port": port})])])
        assert test_tool_calls.accepts(grammar, own, call.tolist()) == (port in listed)
