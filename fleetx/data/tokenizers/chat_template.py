"""A model's chat template, rendered as transformers renders it."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from fleetx.common.errors import InputError, first_line
from fleetx.data.readers.chats import END_THINK, REASONING, THINK, Chat, Dialect, Message
from fleetx.data.readers.fields import whole_characters
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.tagged_chat import Part, TaggedChat

MARK = "\ue000"  # of Unicode's private use, so it stands out where a template puts it
ADVICE = "name another in Model.chat_template"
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
_ANSWER: Message = {"role": "assistant", "content": MARK}
_NAME, _ID, _WORD, _HOUR = "tide", "123456789", "Tobermory", "daybreak"
_FUNCTION = {"name": _NAME, "arguments": {"port": _WORD}}
_CALL, _MARKED_CALL = (
    _ANSWER | {"content": "", "tool_calls": [{"type": "function", "id": _ID, "function": function}]}
    for function in (_FUNCTION, _FUNCTION | {"arguments": {"port": MARK}})
)
_RESULT = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "high"}
_PORT = {"port": {"type": "string", "description": "A port"}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
_TOOL = {"name": _NAME, "description": "The tide", "parameters": _PARAMETERS}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}


class Ending(NamedTuple):
    """How a template ends an answer."""

    written: str = ""  # after the last one of a chat
    withheld: str = ""  # up to the end token, if that only comes with the next message
    token: str = ""  # a special token that ends it, but is none of the model's end tokens


class ChatTemplate:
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

    def render_whole(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        """Refuses a chat of which the template would leave something out."""
        text = self.render(chat, add_generation_prompt)
        self.require_whole(chat, add_generation_prompt)
        return text

    def require_whole(self, chat: Chat, add_generation_prompt: bool) -> None:
        tagged = TaggedChat(chat)
        if (text := self.try_render(tagged.chat, add_generation_prompt)) is None:
            return
        for part in tagged.missing_from_prompt(text):
            if not self._is_shown_at_first(tagged.chat, part):
                raise left_out(chat, part.name)

    def encode(self, texts: list[str]) -> list[Ids]:
        """A template spells out all special tokens, BOS too, so nothing is added."""
        if not (ends := self._unparsed_ends):
            return self.tokenizer.encode(texts)
        pattern, encoded = any_of(ends), []
        for text in texts:
            first, *others = self.tokenizer.encode(pattern.split(text))
            pairs = zip(map(ends.get, pattern.findall(text)), others, strict=True)
            rest = (part for end, ids in pairs for part in (np.array([end], np.int32), ids))
            encoded.append(np.concatenate([first, *rest]))
        return encoded

    @cached_property
    def end_tokens(self) -> dict[str, int]:
        """The model's, and the special tokens with which the template ends an answer or a call."""
        specials = self.tokenizer.special_tokens()
        own = (ending.token for ending in (self._ending, self._call_ending) if ending.token)
        return self._model_ends | {token: specials[token] for token in own}

    @cached_property
    def end_pattern(self) -> re.Pattern[str]:
        return any_of(self.end_tokens)

    @cached_property
    def generation_prompt(self) -> str:
        """After a trial question."""
        return self._tried([QUESTION], True)

    @cached_property
    def lead(self) -> str:
        """Spaces that come between the generation prompt and an answer, and belong to neither."""
        if before := self._before(_ANSWER, self.dialect):
            return before if before.isspace() else ""
        # The tokenizer may put one there, as SentencePiece's do after a special token.
        prompt = self.generation_prompt
        asked, answered = (
            self.tokenizer.decode(x.tolist()) for x in self.encode([prompt, f"{prompt}a"])
        )
        return " " if prompt and answered == f"{asked} a" else ""

    @cached_property
    def markup(self) -> dict[str, str]:
        """What a model writes to open its answer and its reasoning, as harmony's channels are
        opened, and what a reader is shown for it. Most templates have none."""
        return self._markup(self.dialect)

    @property
    def closing(self) -> str:
        """What the template writes after a chat's last answer."""
        return self._ending.written

    @property
    def after_an_answer(self) -> str:
        """The rest of a chat in which another question follows."""
        return self._tried([QUESTION, _ANSWER, QUESTION]).partition(MARK)[2]

    def with_end(self, said: str, has_calls: bool) -> tuple[str, int | None]:
        """What follows a prompt, ended if the template would do so later, and where it stops."""
        if not self.end_pattern.search(said):
            said += (self._call_ending if has_calls else self._ending).withheld
        ends = [match.end() for match in self.end_pattern.finditer(said)]
        # The answer may spell out an end token, and the template may write two.
        closing = commonprefix([said[::-1], self.closing[::-1]])
        beyond = (end for end in ends if end > len(said) - len(closing))
        return said, next(beyond, max(ends, default=None))

    def require_trainable(self) -> None:
        name = f"the chat template of {self.tokenizer.name}"
        if not self.trial([QUESTION, _ANSWER]):
            return  # it needs something that only the rows have
        if MARK not in self._tried([QUESTION, _ANSWER]):
            raise InputError(
                f"{name} leaves out what the assistant says, so there is nothing to learn; {ADVICE}"
            )
        if self.with_end(self.closing, False)[1] is None:
            raise InputError(
                f"{name} follows an answer with {self.closing!r}, which has no end token, so the "
                f"model would never learn to stop; add {{{{ eos_token }}}} there, or {ADVICE}"
            )

    def carried(self) -> Tokenizer:
        """The tokenizer to store with a model that was trained on this template."""
        return self.tokenizer.with_template(self.source, ends=[*self.end_tokens.values()])

    @cached_property
    def dialect(self) -> Dialect:
        def shows(dialect: Dialect, message: Message, word: str, **variables: Any) -> bool:
            chat = self.trial([QUESTION, message], dialect, **variables)
            text = self.render(chat, False, dialect) if chat else ""
            return word in text and str(_FUNCTION["arguments"]) not in text  # Python's, not JSON

        def reads(field: str) -> bool:
            answers: list[Message] = [_ANSWER | {"content": "Hi"}, _CALL]
            settings = product(answers, ({}, *THINKING_SWITCHES))
            return any(shows(found, x | {field: MARK}, MARK, **switch) for x, switch in settings)

        found = next((x for x in map(Dialect, (False, True)) if shows(x, _ANSWER, MARK)), Dialect())
        forms = (Dialect(found.has_parts, x, y) for x, y in product((False, True), repeat=2))
        found = next((x for x in forms if shows(x, _CALL, _WORD)), found)
        chat = self.trial([QUESTION, _CALL, _RESULT | {"content": {"high": _HOUR}}], found)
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
        plain = self._before(_ANSWER, dialect)
        if END_THINK in plain:
            return {}
        shown = {plain: ""} if self._specials.search(plain) else {}
        if not dialect.reasoning_fields:
            return shown
        for answer, tools in ((_ANSWER, {}), (_MARKED_CALL, _TOOLS)):
            forms, switch = (answer, answer | {REASONING[0]: _WORD}), THINKING_SWITCHES[0]
            bare, thought = (self._before(x, dialect, **tools, **switch) for x in forms)
            opening, _, rest = thought.partition(_WORD)
            closing = rest.removesuffix(bare).lstrip()
            if END_THINK not in closing and all(map(self._specials.search, (opening, closing))):
                return shown | {opening: THINK, closing: END_THINK}
        return shown

    def _is_shown_at_first(self, tagged: Chat, part: Part) -> bool:
        """Some of Mistral's show the system text only while the user has the last word."""
        if part.number != 0 or tagged.messages[0]["role"] != "system":
            return False
        text = self.try_render(tagged.with_messages(tagged.messages[:2]), True) or ""
        return part.opening in text and part.tag in text

    def _strftime_now(self, pattern: str) -> str:
        now = datetime.combine(self._day, time()) if self._day else datetime.now()
        return now.strftime(pattern)

    @cached_property
    def _model_ends(self) -> dict[str, int]:
        return {self.tokenizer.spelling(number): number for number in self.tokenizer.end_ids}

    @cached_property
    def _ending(self) -> Ending:
        before, _, written = self._tried([QUESTION, _ANSWER]).partition(MARK)
        # A token that also comes before the answer closes a part of it, such as its reasoning.
        opening = before[len(commonprefix([before, self.generation_prompt])) :]
        tokens = [x for x in self._specials.findall(written) if x not in opening]
        if tokens and written.lstrip().startswith(tokens[0]):
            return Ending(written, token=tokens[0])
        if any(token in written for token in self._model_ends):
            return Ending(written)
        if tokens:
            return Ending(written, token=tokens[-1])
        return self._withheld(written, self.after_an_answer)

    @cached_property
    def _call_ending(self) -> Ending:
        written = self._tried([QUESTION, _CALL]).partition(_WORD)[2]
        if any(token in written for token in filter(None, (*self._model_ends, self._ending.token))):
            return Ending(written)
        tokens = self._specials.findall(written)
        if shared := [token for token in tokens if token in self.closing]:
            return Ending(written, token=shared[0])
        followed = self._tried([QUESTION, _CALL, _RESULT]).partition(_WORD)[2]
        if self._ending.withheld and (ending := self._withheld(written, followed)).token:
            return ending
        return Ending(written, token=tokens[-1]) if tokens else self._ending

    def _withheld(self, written: str, followed: str) -> Ending:
        """As in GLM's, where the token that opens the next message ends the answer."""
        rest = followed[len(written) :] if written and followed.startswith(written) else followed
        if match := self._specials.match(rest, len(rest) - len(rest.lstrip())):
            return Ending(written, rest[: match.end()], match[0])
        return Ending(written)

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.special_tokens())

    @cached_property
    def _unparsed_ends(self) -> dict[str, int]:
        """The end tokens that the tokenizer takes for ordinary text."""
        ends = self.end_tokens.items()
        return {x: end for x, end in ends if self.tokenizer.encode([x])[0].tolist() != [end]}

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


def left_out(chat: Chat, what: str) -> InputError:
    return InputError(f"{chat.where}: the chat template leaves out {what}; {ADVICE}")
