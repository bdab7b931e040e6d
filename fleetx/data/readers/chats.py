"""Chats, completions and preferences as OpenAI, ShareGPT, Alpaca and TRL write them.

Training and generation both read rows here, so a model is asked as it was taught.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from os.path import commonprefix
from typing import Any, NamedTuple

from fleetx.common.errors import InputError
from fleetx.data.readers.fields import AS_JSON, Record, find_name, text_field, whole_characters

Message = dict[str, Any]
PlainText = tuple[str, str | None]  # a prompt, and its completion if the row has one

LISTS = ("messages", "conversations", "conversation")  # the names of a chat's field
FIELDS = (*LISTS, "instruction", "chosen")  # a row has one of these, or else a prompt
SIDES = ("chosen", "rejected")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")  # names of an answer's field
THINK, END_THINK = "<think>", "</think>"  # around reasoning that is part of the content
ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "human": "user"}
_OTHER_NAMES |= dict.fromkeys(["observation", "function", "ipython"], "tool")
_OTHER_NAMES |= dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
# A preference's prompt, where that is a user's
_ASKED = ("messages", "conversations", "question", "instruction", "query", "input", "conversation")
_LEAST_PROMPT = 2  # characters; two answers may share a letter by chance
_HINT = (
    '; a row has "messages", "conversations", "prompt" and "response" or "completion", or '
    '"instruction" and "output". Data.Train.dataset.prompt_field and response_field name other '
    "fields. For pairs, use the recipe dpo"
)
_PREFERENCE_HINT = '; a preference has "chosen" and "rejected". For chats, use the recipe sft'


@dataclass(frozen=True)
class Chat:
    where: str  # for messages
    # `content` is text, though a tool's may be an object. A tool call's `arguments` are an object.
    messages: list[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    prompt_length: int = 0  # so many of the first messages are not learnt

    def with_messages(self, messages: list[Message]) -> "Chat":
        return Chat(self.where, messages, self.variables, self.prompt_length)

    def with_variables(self, variables: Mapping[str, Any]) -> "Chat":
        return Chat(self.where, self.messages, {**self.variables, **variables}, self.prompt_length)


class _ParsedArguments(dict[str, Any]):
    """A tool call's arguments that came as JSON text, which some templates want."""

    as_written: str


class Dialect(NamedTuple):
    """Chat templates want the same message in different forms."""

    has_parts: bool = False  # `content` is a list of typed parts
    has_null_content: bool = False  # beside tool calls, in place of an empty text
    has_text_arguments: bool = False  # a tool call's are JSON text
    has_text_results: bool = False  # a tool's `content` is JSON text, and never an object
    reasoning_fields: tuple[str, ...] = ()  # those that the template reads
    moves_reasoning: bool = False  # from between the tags in `content` to the first of those

    def translated(self, message: Message) -> Message:
        if self.moves_reasoning and message["role"] == "assistant":
            message = _with_reasoning_apart(message)
        if self.has_text_results and isinstance(message["content"], dict):
            message = message | {"content": _as_json(message["content"])}
        if len(message) == 2 and not self.has_parts:
            return message
        message = dict(message)
        name = reasoning_field(message)
        if name and self.reasoning_fields and not any(map(message.get, self.reasoning_fields)):
            message[self.reasoning_fields[0]] = message.pop(name)
        if self.has_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.has_null_content and "tool_calls" in message:
            message["content"] = message["content"] or None
        if self.has_text_arguments and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message


class Row:
    """A record that remembers which of its fields were asked for."""

    def __init__(self, where: str, record: Record) -> None:
        self.where, self.record, self._used = where, record, set[str]()

    def find(self, *names: str) -> str | None:
        """The first of these fields that it has, in its own letter case."""
        return next(filter(None, (find_name(self.record, name) for name in names)), None)

    def value(self, *names: str) -> Any:
        self._used.add(name := self.find(*names) or "")
        return self.record.get(name)

    def text(self, name: str, hint: str = "") -> str:
        self.value(name)
        return text_field(self.record, name, self.where, hint)

    def optional_text(self, name: str) -> str:
        return self.text(name) if self.find(name) else ""

    def unused(self) -> list[str]:
        return [name for name, x in self.record.items() if name not in self._used and x is not None]


def read_example(
    row: Row, prompt_field: str, response_field: str, needs_answer: bool = True
) -> Chat | PlainText:
    """A list of messages, Alpaca's instruction, or a prompt with its completion."""
    if chat := listed_chat(row):
        return chat
    if row.find("instruction") and not row.find(prompt_field):
        messages = _alpaca_history(row) + _question(row, "instruction", _HINT)
        name = row.find(response_field, "output", "completion") or "output"
        return _chat_of(row, [], messages + answers_in(row, name, needs_answer))
    name = row.find(response_field, "completion") or response_field
    if any(isinstance(row.value(x), list) for x in (prompt_field, name)):
        prompt = _messages_or_text(row, prompt_field, "user", _HINT)
        return _chat_of(row, prompt, answers_in(row, name, needs_answer))
    return _prompt_text(row, prompt_field, _HINT), _answer_text(row, name, needs_answer)


def asking(row: Row, name: str, response_field: str) -> Chat:
    """From a row in which this field is the user's message. It need not have an answer."""
    answers = answers_in(row, row.find(response_field, "completion") or response_field, False)
    return _chat_of(row, _question(row, name, _HINT), answers)


def listed_chat(row: Row) -> Chat | None:
    """From a row with a list of messages."""
    return _chat_of(row, [], _messages_of(row, name)) if (name := row.find(*LISTS)) else None


def answers_in(row: Row, name: str, is_needed: bool) -> list[Message]:
    if isinstance(row.value(name), list | dict):
        return _messages_of(row, name)
    text = _answer_text(row, name, is_needed)
    return [] if text is None else [{"role": "assistant", "content": text}]


def is_conversational(row: Row, prompt_field: str) -> bool:
    """Whether a preference is one of chats, and not of plain texts."""
    has_messages = any(isinstance(row.value(x), list | dict) for x in (*SIDES, prompt_field))
    is_asked = row.find(*_ASKED) and not row.find(prompt_field)
    return bool(has_messages or row.optional_text("system") or is_asked)


def preference_texts(row: Row, prompt_field: str) -> tuple[str, list[str]]:
    """The prompt and the two answers. Without a field for it, the prompt is what they share."""
    answers = [row.text(side, _PREFERENCE_HINT) for side in SIDES]
    if row.find(prompt_field):
        return row.text(prompt_field), answers
    prompt = commonprefix(answers).removesuffix(" ")
    if len(prompt.strip()) < _LEAST_PROMPT and all(answers):
        raise InputError(
            f'{row.where}: there is no field "{prompt_field}", and the answers share no '
            "beginning; name the prompt's field in dataset.prompt_field"
        )
    return prompt, [answer[len(prompt) :] for answer in answers]


def preference_chats(row: Row, prompt_field: str) -> tuple[Chat, list[list[Message]]]:
    """The prompt, and the messages of the two answers."""
    answers = [_messages_or_text(row, side, "assistant", _PREFERENCE_HINT) for side in SIDES]
    if any(own and own[0]["role"] != "assistant" for own in answers):  # each has the question
        agreeing = takewhile(lambda pair: eq(*pair), zip(*answers, strict=False))
        shared = max(0, min(len([*agreeing]), *(len(own) - 1 for own in answers)))
        prompt, answers = answers[0][:shared], [own[shared:] for own in answers]
        if isinstance(row.value(prompt_field), list):
            earlier = _messages_of(row, prompt_field)
            prompt = prompt if prompt[: len(earlier)] == earlier else earlier + prompt
    else:
        prompt = _question(row, row.find(prompt_field, *_ASKED) or prompt_field, _PREFERENCE_HINT)
        prompt = prompt[:-1] if prompt[-1:] in answers else prompt
    return _chat_of(row, prompt, []), answers


def reasoning_field(message: Message) -> str | None:
    """The name of the field that holds its reasoning."""
    texts = (name for name in REASONING if isinstance(message.get(name), str))
    return next((name for name in texts if message[name].strip()), None)


def split_at_reasoning(content: str) -> tuple[str, str]:
    """The reasoning with its tags, and the rest."""
    thought, tag, rest = content.rpartition(END_THINK)
    return thought + tag, rest


def _with_reasoning_apart(message: Message) -> Message:
    thought, rest = split_at_reasoning(message["content"])
    if not thought or reasoning_field(message):  # the prompt may have opened it
        return message
    reasoning = thought.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
    return message | {"content": rest.lstrip()} | ({REASONING[0]: reasoning} if reasoning else {})


def _chat_of(row: Row, prompt: list[Message], completion: list[Message]) -> Chat:
    """With the row's system prompt, and its variables for the template."""
    messages = prompt + completion
    system = row.optional_text("system")
    if system and messages[:1] != [first := {"role": "system", "content": system}]:
        messages = [first, *messages]
    variables = _parsed(row.value("chat_template_kwargs"), dict, row.where, "chat_template_kwargs")
    for name in ("tools", "documents"):
        if listed := _parsed(row.value(name), list, row.where, name):
            variables = variables | {name: listed}
    return Chat(row.where, messages, variables, len(messages) - len(completion))


def _question(row: Row, name: str, hint: str) -> list[Message]:
    if isinstance(row.value(name), list | dict) and name.lower() != "instruction":
        return _messages_of(row, name)
    return [{"role": "user", "content": _prompt_text(row, name, hint)}]


def _prompt_text(row: Row, name: str, hint: str) -> str:
    """Alpaca's instruction comes with its input."""
    text = row.text(name, hint)
    extra = row.optional_text("input") if name.lower() == "instruction" else ""
    return "\n\n".join(filter(None, [text, extra]))


def _answer_text(row: Row, name: str, is_needed: bool) -> str | None:
    """One that is not needed is only handed back, so it may also be a number."""
    if is_needed or isinstance(value := row.value(name), str):
        return row.text(name, _HINT)
    return None if value is None else json.dumps(value, default=str)


def _alpaca_history(row: Row) -> list[Message]:
    pairs = _parsed(row.value("history"), list, row.where, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f'{row.where}: "history" is a list of [question, answer] pairs')
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_message({"role": role, "content": text}, row.where) for role, text in turns]


def _messages_of(row: Row, name: str) -> list[Message]:
    given = row.value(name)
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = _parsed(given, list, row.where, name)
    given = [given] if isinstance(given, dict) else given
    if not isinstance(given, list | tuple) or not all(isinstance(x, dict) for x in given):
        raise InputError(f'{row.where}: "{name}" is a list of objects with "role" and "content"')
    return [_message(record, row.where) for record in given]


def _messages_or_text(row: Row, name: str, role: str, hint: str) -> list[Message]:
    """A text is one message of that role."""
    if isinstance(row.value(name), list | dict):
        return _messages_of(row, name)
    return [{"role": role, "content": row.text(name, hint)}]


def _message(record: Record, where: str) -> Message:
    """Further fields, such as `name`, go to the template as they are."""
    row = Row(where, record)
    is_sharegpt = row.find("from") and not row.find("role")
    name = row.text("from" if is_sharegpt else "role").strip().lower()
    if (role := _OTHER_NAMES.get(name, name)) not in ROLES:
        raise InputError(f"{where}: the role {name!r} is none of {', '.join(ROLES)}")
    calls = _parsed(row.value("tool_calls"), list, where, "tool_calls")
    if old_call := row.value("function_call"):
        calls = [*calls, old_call]
    content_name = row.find("content", "value") or "content"
    content = row.value(content_name)
    if isinstance(content, list):
        content = "".join(_text_of_part(part, where) for part in content)
    elif role != "tool" or not isinstance(content, dict):
        content = row.optional_text(content_name) if calls else row.text(content_name)
    if name == "function_call":
        calls, content = _parsed(f"[{content.strip().strip('[]')}]", list, where, name), ""
    message = {name: record[name] for name in row.unused()} | {"role": role, "content": content}
    return message | ({"tool_calls": [_tool_call(x, where) for x in calls]} if calls else {})


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return whole_characters(part, where)
    if not isinstance(part, dict) or part.get("type", "text") not in _TEXT_PARTS:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise InputError(f"{where}: a message has a part of the type {kind!r}, which is not text")
    return text_field(part, "text", f"{where}, in a message's list of parts", AS_JSON)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI gives the arguments as JSON text, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call lacks its function's name")
    arguments = _parsed(function.get("arguments"), dict, where, "arguments")
    if isinstance(text := function.get("arguments"), str) and text:
        arguments = _ParsedArguments(arguments)
        arguments.as_written = text
    outer = {} if function is call else call
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = getattr(arguments, "as_written", None) or _as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _as_json(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parsed(value: Any, kind: type, where: str, name: str) -> Any:
    """Data sets often keep a nested value as JSON text."""
    try:
        value = json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f'{where}: "{name}" is not valid JSON') from None
    if value and not isinstance(value, kind):
        raise InputError(f'{where}: "{name}" should be {"a list" if kind is list else "an object"}')
    return value or kind()
