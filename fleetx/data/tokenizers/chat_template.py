"""A model's chat template, rendered in Jinja's sandbox as transformers renders it."""

import json
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.data.readers.chats import Chat
from fleetx.data.readers.fields import whole_characters
from fleetx.data.tokenizers.base import Ids, Tokenizer

MARK = "\ue000"  # of Unicode's private use, so it stands out where a template puts it
ADVICE = "name another in Model.chat_template"

# For a model without a template: `role: content` lines. End-of-text ends the assistant's.
_PLAIN = r"""
{%- if tools %}{{ 'tools: ' + tools | tojson + '\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role + ': ' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:' }}{% endif %}""".lstrip()


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, day: date | None = None) -> None:
        """`day` is the date that the template is told, in place of the present one."""
        self.tokenizer, self._day = tokenizer, day
        start = f"{{{{ {json.dumps(tokenizer.decode([*tokenizer.prefix]))} }}}}\n"
        self.source = tokenizer.chat_template or start * bool(tokenizer.prefix) + _PLAIN
        self.is_plain = not tokenizer.chat_template or str(self.source).endswith(_PLAIN)

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        def strftime_now(pattern: str) -> str:
            now = datetime.combine(self._day, time()) if self._day else datetime.now()
            return now.strftime(pattern)

        variables: dict[str, Any] = {"tools": None, "documents": None, "strftime_now": strftime_now}
        variables |= {**self.tokenizer.named_tokens(), **chat.variables}
        variables |= {"messages": chat.messages, "add_generation_prompt": add_generation_prompt}
        try:
            text = _compiled(self._source_for(chat)).render(variables)
        except Exception as error:  # a template can raise anything
            line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            raise InputError(
                f"{chat.where}: the chat template failed{line}: {first_line(error)}"
            ) from None
        return whole_characters(text, chat.where)

    def render_whole(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        """Refuses a chat of which the template would leave something out."""
        text = self.render(chat, add_generation_prompt)
        for what, altered in _doubtful_parts(chat, text):
            if self.render(altered, add_generation_prompt) == text:
                raise InputError(f"{chat.where}: the chat template leaves out {what}; {ADVICE}")
        return text

    def encode(self, texts: list[str]) -> list[Ids]:
        """A template spells out all special tokens, BOS too, so nothing is added."""
        if (end := self._unparsed_end) is None:
            return self.tokenizer.encode(texts)
        between = np.array([self.tokenizer.end_of_text], np.int32)
        split = (self.tokenizer.encode(text.split(end)) for text in texts)
        return [np.concatenate([x for ids in parts for x in (between, ids)])[1:] for parts in split]

    @cached_property
    def end_tokens(self) -> dict[str, int]:
        """The model's, and the special token with which the template closes an answer."""
        ends = {self.tokenizer.spelling(number): number for number in self.tokenizer.end_ids}
        closing, specials = self._around_an_answer[1].lstrip(), self.tokenizer.special_tokens()
        return ends | {x: number for x, number in specials.items() if closing.startswith(x)}

    @property
    def lead(self) -> str:
        """Spaces that come between the generation prompt and an answer, and belong to neither."""
        before = self._around_an_answer[0]
        return before if before.isspace() else ""

    def end_of_turn(self, text: str, answer_end: int) -> int | None:
        """Where the first end token stops that reaches beyond the answer."""
        found = re.finditer("|".join(map(re.escape, self.end_tokens)), text)
        return next((match.end() for match in found if match.end() > answer_end), None)

    def require_trainable(self) -> None:
        name = f"the chat template of {self.tokenizer.name}"
        if MARK not in self.render(_PROBE):
            raise InputError(
                f"{name} leaves out what the assistant says, so there is nothing to learn; {ADVICE}"
            )
        if self.end_of_turn(closing := self._around_an_answer[1], 0) is None:
            raise InputError(
                f"{name} follows an answer with {closing!r}, which has no end token, so the model "
                f"would never learn to stop; add {{{{ eos_token }}}} there, or {ADVICE}"
            )

        if not self.render(_PROBE).startswith(prompt := self._probing_prompt):
            log.warning(
                f"{name} prompts with {prompt[-24:]!r}, but does not put that before a plain "
                "answer; give the answers their reasoning, or set chat_template_kwargs in the rows"
            )

    def carried(self) -> Tokenizer:
        """The tokenizer to store with a model that was trained on this template."""
        return self.tokenizer.with_template(self.source, ends=[*self.end_tokens.values()])

    @cached_property
    def _around_an_answer(self) -> tuple[str, str]:
        """What follows the generation prompt, and what follows the answer."""
        before, _, after = self.render(_PROBE).partition(MARK)
        return before.removeprefix(self._probing_prompt), after

    @cached_property
    def _probing_prompt(self) -> str:
        return self.render(_PROBE.with_messages(_PROBE.messages[:1]), True)

    @cached_property
    def _unparsed_end(self) -> str | None:
        """The end-of-text token's spelling, if the tokenizer takes that for ordinary text."""
        end = self.tokenizer.end_of_text
        spelling = self.tokenizer.spelling(end)
        return None if self.tokenizer.encode([spelling])[0].tolist() == [end] else spelling

    def _source_for(self, chat: Chat) -> str:
        if isinstance(self.source, str):
            return self.source
        named = {entry["name"]: entry["template"] for entry in self.source}
        if "default" not in named:
            raise ValueError(f"none of the templates {', '.join(named)} is called default")
        return named.get("tool_use" if "tools" in chat.variables else "", named["default"])


_PROBE = Chat(
    "a trial with one question and its answer",
    [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}],
)


def _doubtful_parts(chat: Chat, text: str) -> Iterator[tuple[str, Chat]]:
    """Each part that does not stand in `text` as it is, with a chat in which it differs."""
    for name in ("tools", "documents"):
        if name in chat.variables:
            others = {key: value for key, value in chat.variables.items() if key != name}
            yield f"the {name}", Chat(chat.where, chat.messages, others)
    for number, message in enumerate(chat.messages):
        before, after = chat.messages[:number], chat.messages[number + 1 :]
        if message["content"].strip() not in text:
            altered = message | {"content": MARK}
            what = f"message {number + 1} ({message['role']})"
            yield what, chat.with_messages([*before, altered, *after])
        if "tool_calls" in message:
            altered = {key: value for key, value in message.items() if key != "tool_calls"}
            what = f"the tool calls of message {number + 1}"
            yield what, chat.with_messages([*before, altered, *after])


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


@cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _as_json
    return sandbox.from_string(source, globals={"raise_exception": _refuse})
