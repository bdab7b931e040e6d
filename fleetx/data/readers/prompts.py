"""Prompts from a file or from standard input."""

from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.common.text import read_lines
from fleetx.data.readers.chats import Chat, Row, chat_of, listed_chat, messages_of
from fleetx.data.readers.documents import JSON_SUFFIXES, Record, content_suffix, json_records


def read_prompts(name: str) -> list[str | Record]:
    """A prompt per line that is not blank: the line or, in JSON Lines, its `prompt` or chat."""
    path, prompts = Path("/dev/stdin" if name == "-" else name).expanduser(), list[str | Record]()
    if content_suffix(path) in JSON_SUFFIXES:
        for where, record in json_records(path):
            row = Row(where, record)
            if isinstance(row.value("prompt"), list):
                chat: Chat | None = chat_of(row, messages_of(row, "prompt"))
            else:
                chat = None if row.find("prompt") else listed_chat(row)
            hint = '; a row has "prompt" or "messages"'
            prompts.append(chat.as_record() if chat else row.text("prompt", hint))
    else:
        prompts += [line for _, line in read_lines(path) if line.strip()]
    if not prompts:
        raise InputError(f"{'standard input' if name == '-' else path} holds no prompt")
    return prompts
