"""Renders a chat template as transformers does, in the form of messages that the template reads."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from functools import cached_property
from itertools import product
from typing import Any

from fleetx.common.errors import InputError, first_line
from fleetx.data.readers.chats import END_THINK, REASONING, THINK, Chat, Dialect, Message
from fleetx.data.readers.fields import whole_characters
from fleetx.data.tokenizers.base import Tokenizer

MARK = "\ue000"  # of Unicode's private use, so it stands out where a template puts it
# The variables with which templates turn reasoning on
THINKING_SWITCHES: tuple[Mapping[str, Any], ...] = (
    {"enable_thinking": True},
    {"thinking": True},
    {"reasoning_effort": "high"},
)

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

# A template's habits are found by rendering trial chats of these messages.
QUESTION = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": MARK}
_NAME, _ID, WORD, _HOUR = "tide", "123456789", "Tobermory", "daybreak"
_FUNCTION = {"name": _NAME, "arguments": {"port": WORD}}
CALL, _MARKED_CALL = (
    ANSWER | {"content": "", "tool_calls": [{"type": "function", "id": _ID, "function": function}]}
    for function in (_FUNCTION, _FUNCTION | {"arguments": {"port": MARK}})
)
RESULT = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "high"}
_PORT = {"port": {"type": "string", "description": "A port"}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
_TOOL = {"name": _NAME, "description": "The tide", "parameters": _PARAMETERS}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, day: date | None = None) -> None:
        """`day` is the date that the template is told, in place of the present one."""
        self.tokenizer, self._day = tokenizer, day
        self._named_tokens = tokenizer.named_tokens()
        start = f"{{{{ {json.dumps(tokenizer.decode([*tokenizer.prefix]))} }}}}\n"
        self.source = tokenizer.chat_template or (start if tokenizer.prefix else "") + _PLAIN
        self.is_plain = not tokenizer.chat_template or str(self.source).endswith(_PLAIN)

    def render(
        self, chat: Chat, add_generation_prompt: bool = False, dialect: Dialect | None = None
    ) -> str:
        from fleetx.data.tokenizers.sandbox import compiled  # Jinja is slow to import

        variables: dict[str, Any] = {"tools": None, "documents": None}
        variables |= {"strftime_now": self._strftime_now, **self._named_tokens, **chat.variables}
        messages = list(map((dialect or self.dialect).translated, chat.messages))
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        template = compiled(self._source_for(chat))
        try:
            text = template.render(variables)
        except Exception as error:  # a template can raise anything
            cause = first_line(error)
            raise InputError(f"{chat.where}: the chat template failed: {cause}") from None
        return whole_characters(text, chat.where)

    def try_render(self, chat: Chat, add_generation_prompt: bool = False) -> str | None:
        """For a chat that is not the user's own, so that the template's refusal says nothing."""
        try:
            return self.render(chat, add_generation_prompt)
        except InputError:
            return None

    @cached_property
    def markup(self) -> dict[str, str]:
        """What a model writes to open its answer and its reasoning, as harmony's channels are
        opened, and what a reader is shown for it. Most templates have none."""
        return self._markup(self.dialect)

    @cached_property
    def dialect(self) -> Dialect:
        def shows(dialect: Dialect, message: Message, word: str, **variables: Any) -> bool:
            chat = self.trial([QUESTION, message], dialect, **variables)
            text = self.render(chat, False, dialect) if chat else ""
            return word in text and str(_FUNCTION["arguments"]) not in text  # Python's, not JSON

        def reads(field: str) -> bool:
            answers: list[Message] = [ANSWER | {"content": "Hi"}, CALL]
            settings = product(answers, ({}, *THINKING_SWITCHES))
            return any(shows(found, x | {field: MARK}, MARK, **switch) for x, switch in settings)

        found = next((x for x in map(Dialect, (False, True)) if shows(x, ANSWER, MARK)), Dialect())
        forms = (Dialect(found.has_parts, x, y) for x, y in product((False, True), repeat=2))
        found = next((x for x in forms if shows(x, CALL, WORD)), found)
        chat = self.trial([QUESTION, CALL, RESULT | {"content": {"high": _HOUR}}], found)
        takes_objects = chat and _HOUR in self.render(chat, False, found)
        found = found._replace(has_text_results=not takes_objects)
        found = found._replace(reasoning_fields=tuple(filter(reads, REASONING)))
        return found._replace(moves_reasoning=THINK in self._markup(found).values())

    def trial(
        self, messages: list[Message], dialect: Dialect | None = None, **variables: Any
    ) -> Chat | None:
        """These messages, with whatever else the template insists on."""
        chat = Chat("a trial of the template", messages, variables)
        thinking = [{REASONING[0]: ""} | x if x["role"] == "assistant" else x for x in messages]
        system = [{"role": "system", "content": "Be brief."}, *messages]
        has_calls = any("tool_calls" in message for message in messages)
        for own, tools in product((messages, system, thinking), (has_calls, not has_calls)):
            trial = chat.with_messages(own).with_variables(_TOOLS if tools else {})
            with suppress(InputError):
                self.render(trial, False, dialect)
                return trial
        return None

    def _tried(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """A trial's rendering, which is empty if the template refuses it."""
        chat = self.trial(messages)
        return (chat and self.try_render(chat, add_generation_prompt)) or ""

    def _before(self, answer: Message, dialect: Dialect, **variables: Any) -> str:
        """What lies between the generation prompt and the MARK in this answer, if it goes on so."""
        chats = [QUESTION], [QUESTION, answer]
        asked, answered = (self.trial(messages, dialect, **variables) for messages in chats)
        with suppress(InputError):
            if asked and answered:
                prompt = self.render(asked, True, dialect)
                before, mark, _ = self.render(answered, False, dialect).partition(MARK)
                return before[len(prompt) :] if mark and before.startswith(prompt) else ""
        return ""

    def _markup(self, dialect: Dialect) -> dict[str, str]:
        plain = self._before(ANSWER, dialect)
        if END_THINK in plain:
            return {}
        shown = {plain: ""} if self._specials.search(plain) else {}
        if not dialect.reasoning_fields:
            return shown
        for answer, tools in ((ANSWER, {}), (_MARKED_CALL, _TOOLS)):
            forms, switch = (answer, answer | {REASONING[0]: WORD}), THINKING_SWITCHES[0]
            bare, thought = (self._before(x, dialect, **tools, **switch) for x in forms)
            opening, _, rest = thought.partition(WORD)
            closing = rest.removesuffix(bare).lstrip()
            if END_THINK not in closing and all(map(self._specials.search, (opening, closing))):
                return shown | {opening: THINK, closing: END_THINK}
        return shown

    def _strftime_now(self, pattern: str) -> str:
        now = datetime.combine(self._day, time()) if self._day else datetime.now()
        return now.strftime(pattern)

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.special_tokens())

    def _source_for(self, chat: Chat) -> str:
        if isinstance(self.source, str):
            return self.source
        named = {entry["name"]: entry["template"] for entry in self.source}
        if "default" not in named:
            raise InputError(f"none of the chat templates {', '.join(named)} is called default")
        return named.get("tool_use" if "tools" in chat.variables else "", named["default"])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as tokenizers do."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
