"""Prompts from files or from standard input, and from rows in any form that finetuning takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.text import lines_of
from fleetx.config.data_section import DatasetConfig
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Chat, Message, Row
from fleetx.data.readers.fields import Record
from fleetx.data.readers.finding import find_files
from fleetx.data.readers.formats import DOCUMENT_SUFFIXES, GUESSED, Reading
from fleetx.data.readers.records import open_data

_ASKED = "question", "instruction", "query", "input"  # a preference's prompt, as a user's message
_HINT = (
    '; a row has "prompt", "messages", "instruction", "chosen" or "text". '
    "Data.Train.dataset.prompt_field names another field"
)

Answered = tuple[str, str | None]  # a text, and its completion if the row has one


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
        raise InputError(f"{'standard input' if name == '-' else name} holds no prompt")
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
    names = dataset.prompt_field, "prompt", *chats.LISTS, "instruction", "chosen"
    fields = [*dict.fromkeys([*columns[:1], *names, dataset.text_field])]
    with open_data(path, reading, fields, may_be_text=True) as file:
        if file.format == "text":
            yield from (line for _, line in lines_of(path, file.blocks) if line.strip())
            return
        records = file.records(one_of=fields, is_table=True) if columns else file.rows(fields)
        unused: dict[str, None] = {}
        for where, record in records:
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
        return content.as_record()
    text, answer = content
    return text if answer is None or columns else {"prompt": text, "completion": answer}


def _content(row: Row, dataset: DatasetConfig) -> Chat | Answered:
    """A row is a chat or a text just as in training, so the model is asked as it was taught."""
    asked = row.find(dataset.prompt_field, "prompt")
    answered = row.find(dataset.response_field, "completion")
    if row.find("chosen") and row.find("rejected"):
        return _preference(row, asked)
    if chat := chats.listed_chat(row):
        return chat.with_messages(_answered(chat.messages, row, answered))
    if row.find("instruction") and not asked:
        question = chats.alpaca_prompt(row.text("instruction"), row)
        messages = [*chats.alpaca_history(row), {"role": "user", "content": question}]
        return chats.chat_of(row, messages + _answers(row, answered or "output"))
    if not asked:
        return row.text(dataset.text_field, _HINT), None
    if any(isinstance(row.value(name), list) for name in (asked, answered) if name):
        messages = chats.messages_or_text(row, asked, "user", _HINT)
        return chats.chat_of(row, messages + _answers(row, answered))
    text = row.text(asked)
    if asked.lower() == "instruction":
        text = chats.alpaca_prompt(text, row)
    return text, _answer_text(row, answered)


def _preference(row: Row, asked: str | None) -> Chat | Answered:
    """The chosen answer is the row's answer."""
    name = asked or row.find(*chats.LISTS, *_ASKED)
    has_messages = any(isinstance(row.value(x), list | dict) for x in ("chosen", asked) if x)
    if not (has_messages or row.optional_text("system") or name != asked):
        chosen, rejected = row.text("chosen"), row.text("rejected")
        if asked:
            return row.text(asked), chosen
        if not (shared := commonprefix([chosen, rejected]).removesuffix(" ")):
            raise InputError(f"{row.where}: there is no prompt, and the answers share no beginning")
        return shared, chosen[len(shared) :]
    answers = _answers(row, "chosen")
    if answers and answers[0]["role"] != "assistant":  # it has the question too
        earlier = (
            chats.messages_of(row, asked) if asked and isinstance(row.value(asked), list) else []
        )
        is_repeated = answers[: len(earlier)] == earlier
        return chats.chat_of(row, answers if is_repeated else earlier + answers)
    if name and name.lower() == "instruction":
        messages = [{"role": "user", "content": chats.alpaca_prompt(row.text(name), row)}]
    else:
        messages = chats.messages_or_text(row, name or "prompt", "user", _HINT)
    return chats.chat_of(row, _answered(messages, row, "chosen"))


def _answered(messages: list[Message], row: Row, name: str | None) -> list[Message]:
    """With the answer in that field, unless they end with one already."""
    has_answer = bool(messages) and messages[-1]["role"] == "assistant"
    return messages if has_answer else messages + _answers(row, name)


def _answers(row: Row, name: str | None) -> list[Message]:
    if name and isinstance(row.value(name), list | dict):
        return chats.messages_of(row, name)
    text = _answer_text(row, name)
    return [] if text is None else [{"role": "assistant", "content": text}]


def _answer_text(row: Row, name: str | None) -> str | None:
    """An answer is only handed back, so it may also be a number."""
    value = row.value(name) if name else None
    if name and isinstance(value, str):
        return row.text(name)
    return None if value is None else json.dumps(value, default=str)
