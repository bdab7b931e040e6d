"""The assistant's turn in a chat: what the model is asked, may write, and is understood to say."""

import json
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleetx.common.errors import InputError
from fleetx.data.readers.chats import END_THINK, THINK, Chat, Message
from fleetx.inference.chat.arguments import Schema
from fleetx.inference.chat.conventions import ID_LENGTH, NO_PARAMETERS, Conventions
from fleetx.inference.chat.formats import Call
from fleetx.inference.chat.grammar import Demands, answer_grammar
from fleetx.inference.chat.literals import as_json
from fleetx.inference.chat.parser import Answer, AnswerParser, Stage
from fleetx.inference.completions import EncodedPrompt
from fleetx.inference.grammar import Grammar

_NAMED = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class ToolUse:
    """With the names and values of OpenAI's parameters."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True

    @property
    def offered(self) -> Sequence[Mapping[str, Any]]:
        return () if self.tool_choice == "none" else self.tools

    def demands(self, schema: Schema | None) -> Demands:
        functions = self._functions()
        tools = {name: x.get("parameters") or NO_PARAMETERS for name, x in functions.items()}
        choice, several = self.tool_choice, self.parallel_tool_calls
        if choice in ("auto", "none"):
            loose = [name for name, x in functions.items() if not x.get("strict")]
            return Demands(schema, tools, loose=loose, may_call_several=several)
        if choice == "required":
            if not tools:
                raise InputError("tool_choice is required, but there are no tools")
            return Demands(tools=tools, must_call=True, may_call_several=several)
        if (name := _function_of(choice).get("name")) is None:
            raise InputError(f"tool_choice should be auto, none, required or {_NAMED}")
        if name not in tools:
            raise InputError(f"tool_choice names {name!r:.200}, which is not in tools")
        return Demands(tools={name: tools[name]}, must_call=True, may_call_several=False)

    def _functions(self) -> dict[str, Mapping[str, Any]]:
        functions = {}
        for function in map(_function_of, self.offered):
            if not function or not isinstance(function.get("parameters") or {}, dict):
                raise InputError(f"a tool should be {_NAMED}, with a JSON schema as its parameters")
            if function["name"] in functions:
                raise InputError(f"two tools are called {function['name']}")
            functions[function["name"]] = function
        return functions


class Turn:
    def __init__(
        self,
        conventions: Conventions,
        chat: Chat,
        use: ToolUse,
        json_schema: str | None,
        positions: int,
        continues: bool | None = None,  # the final message; if None, wherever that can be done
    ) -> None:
        last, self._conventions = chat.messages[-1], conventions
        self._demands = use.demands(json.loads(json_schema) if json_schema else None)
        if continues is None:  # agents ask for JSON or a call after the assistant's own last word
            is_text = last["role"] == "assistant" and "tool_calls" not in last
            continues = is_text and not self.is_constrained
        if continues and "tool_calls" in last:
            raise InputError(f"{chat.where}: a message with tool calls cannot be continued")
        chat, template = conventions.adapted(chat, use.offered), conventions.template
        self.prompt = EncodedPrompt.of(chat, template, chat.where, positions, continues)
        self._stage = (
            _stage_within(last) if continues else conventions.stage_after(self.prompt.text)
        )

    @property
    def is_constrained(self) -> bool:
        return not self._demands.allows_anything

    def grammar(self) -> Grammar:
        return answer_grammar(self._conventions, self._stage, self._demands)

    def parser(self) -> AnswerParser:
        """For one of its answers."""
        return self._conventions.parser(self._stage, self._demands.tools)


def _stage_within(message: Message) -> Stage:
    """Of a prompt that ends within this message of the assistant's."""
    content = message["content"].lstrip()
    if content.startswith(THINK) and END_THINK not in content:
        return "reasoning"
    return "text" if content else "start"


def as_message(answer: Answer) -> Message:
    """As OpenAI's API has it. Each call gets a new id."""
    content = None if answer.calls and not answer.content else answer.content
    message: Message = {"role": "assistant", "content": content}
    message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    return message | ({"tool_calls": [*map(_with_id, answer.calls)]} if answer.calls else {})


def _with_id(call: Call) -> dict[str, Any]:
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
    function = {"name": call.name, "arguments": as_json(call.arguments)}
    return {"id": name, "type": "function", "function": function}


def _function_of(tool: Any) -> Mapping[str, Any]:
    """Empty unless it has a name."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return (
        function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else {}
    )
