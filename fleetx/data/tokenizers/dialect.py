"""Chat templates want the same message in different forms."""

import json
from typing import Any, NamedTuple

from fleetx.data.readers.chats import Message, ParsedArguments, reasoning_field


class Dialect(NamedTuple):
    has_parts: bool = False  # `content` is a list of typed parts
    has_null_content: bool = False  # beside tool calls, in place of an empty text
    has_text_arguments: bool = False  # a tool call's are JSON text
    reasoning_fields: tuple[str, ...] = ()  # those that the template reads

    def translated(self, message: Message) -> Message:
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


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, ParsedArguments):
        text = arguments.as_written
    else:
        text = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}
