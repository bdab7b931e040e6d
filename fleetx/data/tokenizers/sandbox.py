"""Compiles a chat template."""

import json
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fleetx.common.errors import InputError, first_line


@cache
def compiled(source: str) -> jinja2.Template:
    """In Jinja's sandbox, with what transformers adds to it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _as_json
    sandbox.globals["raise_exception"] = _refuse
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
        line = f" in line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"the chat template failed{line}: {first_line(error)}") from None


class _GenerationTag(Extension):
    """transformers' mark for what the assistant says. fleetx finds that without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys, and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
