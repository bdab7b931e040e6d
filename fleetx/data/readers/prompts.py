"""Prompts from files or from standard input, and from rows in any form that finetuning takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.text import lines_of
from fleetx.config.data_section import DatasetConfig
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Chat, PlainText, Row
from fleetx.data.readers.delimited import Columns
from fleetx.data.readers.fields import Record
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, GUESSED, Reading
from fleetx.data.readers.records import open_data

QUESTION_FIELDS = "question", "problem"  # a user's message, which gets the chat template
REFERENCE_FIELDS = "answer", "solution", "reference"  # for a row that ends without an answer
_HINT = (
    '; a row has "prompt", "messages", "question", "instruction", "chosen" or "text". '
    "Data.Train.dataset.prompt_field names another field"
)


class Cells(str):
    """A classifier's text or pair from a table. A tab within a cell is no border."""

    cells: Sequence[str]


def read_prompts(
    name: str,
    reading: Reading = GUESSED,
    columns: Sequence[str] = (),
    dataset: DatasetConfig | None = None,
) -> list[str | Record]:
    """A prompt per line that is not blank, or per record. Those still have their answers.

    A classifier gives its `columns`, which come first. `dataset` names the other fields.
    """
    found = find_files(name, DOCUMENT_SUFFIXES, reading)
    found.warn()
    dataset = (dataset or DatasetConfig()).replace(text_field=reading.text_field)
    prompts = [x for path in found.files for x in _prompts(path, reading, columns, dataset)]
    if not prompts:
        raise InputError(f"{'standard input' if name == '-' else found.name} holds no prompt")
    return prompts


def split_answer(given: Any, where: str, dataset: DatasetConfig) -> tuple[str | Chat, str | None]:
    """What the model is to see of a text, a list of messages or a row, and the final answer."""
    if isinstance(given, str):
        return given, None
    record = dict(given) if isinstance(given, Mapping) else {"messages": given}
    if not isinstance(chat := _content(Row(where, record), dataset), Chat):
        return chat
    if all(message["role"] == "assistant" for message in chat.messages):
        raise InputError(f"{where} has no message to answer")
    *earlier, last = chat.messages
    if last["role"] != "assistant":
        return chat, None
    calls = [json.dumps(x["function"], ensure_ascii=False) for x in last.get("tool_calls", ())]
    return chat.with_messages(earlier), "\n".join(filter(None, [last["content"], *calls]))


def _prompts(
    path: Path, reading: Reading, columns: Sequence[str], dataset: DatasetConfig
) -> Iterator[str | Record]:
    names = dataset.prompt_field, "prompt", *chats.FIELDS, *QUESTION_FIELDS
    fields = [*dict.fromkeys([*columns[:1], *names, dataset.text_field])]
    wanted = Columns(one_of=fields, is_table=bool(columns))
    with open_data(path, reading, wanted, may_be_text=True) as file:
        if file.format == "text":
            yield from (line for _, line in lines_of(path, file.blocks) if line.strip())
            return
        unused: dict[str, None] = {}
        for where, record in file.records() if columns else file.rows():
            if record is not None:
                yield _prompt(row := Row(where, record), columns, dataset)
                unused |= dict.fromkeys(row.unused())
    if unused and not columns:
        log.info(f"{path}: these fields are not used: {', '.join(unused)}")


def _prompt(row: Row, columns: Sequence[str], dataset: DatasetConfig) -> str | Record:
    if columns and row.find(columns[0]):
        prompt = Cells("\t".join(cells := [row.text(column) for column in columns]))
        prompt.cells = cells
        return prompt
    if isinstance(content := _content(row, dataset), Chat):
        return {"messages": content.messages, "chat_template_kwargs": dict(content.variables)}
    text, answer = content
    return text if answer is None or columns else {"prompt": text, "completion": answer}


def _content(row: Row, dataset: DatasetConfig) -> Chat | PlainText:
    """With its right answer, if it has one."""
    content = _as_written(row, dataset)
    if not isinstance(content, Chat):
        return content if content[1] is not None else (content[0], _reference(row))
    is_open = content.messages and content.messages[-1]["role"] != "assistant"
    if is_open and (reference := _reference(row)):
        answer = {"role": "assistant", "content": reference}
        return content.with_messages([*content.messages, answer])
    return content


def _reference(row: Row) -> str | None:
    """A list or an object is for a reward function of the user's own."""
    name = row.find(*REFERENCE_FIELDS)
    if name is None or isinstance(row.record[name], list | dict | NoneType):
        return None
    return str(row.value(name)) or None


def _as_written(row: Row, dataset: DatasetConfig) -> Chat | PlainText:
    """Of a preference, the chosen side."""
    asked = row.find(dataset.prompt_field, "prompt") or dataset.prompt_field
    if all(map(row.find, chats.SIDES)):
        if chats.is_conversational(row, asked):
            question, answers = chats.preference_chats(row, asked)
            return question.with_messages(question.messages + answers[0])
        prompt, (chosen, _) = chats.preference_texts(row, asked)
        return prompt, chosen
    if chat := chats.listed_chat(row):
        is_answered = chat.messages and chat.messages[-1]["role"] == "assistant"
        if is_answered or not (name := row.find(dataset.response_field, "completion")):
            return chat
        return chat.with_messages(chat.messages + chats.answers_in(row, name, False))
    if row.find(asked, "instruction"):
        return chats.read_example(row, asked, dataset.response_field, needs_answer=False)
    if (name := row.find(*QUESTION_FIELDS)) and not row.find(dataset.text_field):
        return chats.asking(row, name, dataset.response_field)
    return row.text(dataset.text_field, _HINT), None
