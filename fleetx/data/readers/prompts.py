"""Prompts from files or from standard input."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetx.common.errors import InputError
from fleetx.common.text import lines_of
from fleetx.data.readers.chats import LISTS, Chat, Row, chat_of, listed_chat, messages_of
from fleetx.data.readers.fields import Record
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, GUESSED, Reading
from fleetx.data.readers.records import open_data


class Cells(str):
    """A classifier's text or pair from a table. A tab within a cell is no border."""

    cells: Sequence[str]


def read_prompts(
    name: str, reading: Reading = GUESSED, columns: Sequence[str] = ()
) -> list[str | Record]:
    """A prompt per line that is not blank, or per record: its `prompt`, chat or text.

    A classifier gives its `columns`, which come first.
    """
    found = find_files(name, DOCUMENT_SUFFIXES, reading)
    found.warn()
    prompts = [prompt for path in found.files for prompt in _prompts(path, reading, columns)]
    if not prompts:
        raise InputError(f"{'standard input' if name == '-' else name} holds no prompt")
    return prompts


def _prompts(path: Path, reading: Reading, columns: Sequence[str]) -> Iterator[str | Record]:
    fields = [*columns[:1], "prompt", *LISTS, reading.text_field]
    with open_data(path, reading, fields, may_be_text=True) as file:
        if file.format == "text":
            yield from (line for _, line in lines_of(path, file.blocks) if line.strip())
            return
        for where, record in file.records(one_of=[*dict.fromkeys(fields)], is_table=bool(columns)):
            if record is not None:
                yield _prompt(Row(where, record), reading.text_field, columns)


def _prompt(row: Row, text_field: str, columns: Sequence[str]) -> str | Record:
    if columns and row.find(columns[0]):
        prompt = Cells("\t".join(cells := [row.text(column) for column in columns]))
        prompt.cells = cells
        return prompt
    if isinstance(row.value("prompt"), list):
        chat: Chat | None = chat_of(row, messages_of(row, "prompt"))
    else:
        chat = None if row.find("prompt") else listed_chat(row)
    hint = f'; a row has "prompt", "messages" or "{text_field}"'
    return chat.as_record() if chat else row.text(row.find("prompt", text_field) or "prompt", hint)
