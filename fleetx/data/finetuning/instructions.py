"""Prompts with responses, and chats. Only what the model is to say has a loss."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fleetx.common.console import log, printable
from fleetx.common.errors import InputError, counted
from fleetx.common.heartbeat import heartbeat
from fleetx.config import Config
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.data.finetuning import targets, turns
from fleetx.data.finetuning.dataset import FinetuneData, RowReader
from fleetx.data.finetuning.generated import Answers
from fleetx.data.finetuning.packing import Example, Examples, PackedSamples
from fleetx.data.finetuning.targets import MarkedText, MarkedTokens
from fleetx.data.finetuning.truncation import Truncation, said_length
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Chat, Message, Row
from fleetx.data.readers.formats import Reading
from fleetx.data.readers.records import read_records
from fleetx.data.samples import Dataset
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.control.plane import ControlPlane

_BATCH = 1 << 18  # characters that are tokenized at once
_SHOWN = 500  # characters at each end of the example in the log
# With the configured fields, these hold all that a row says.
_BEFORE_THE_PROMPT = "system", "history", *chats.LISTS, "instruction", "question", "query"
_ANSWERS = "completion", "output", "chosen", "rejected"
_HINT = (
    '; a row has "messages", "conversations", "prompt" and "response" or "completion", or '
    '"instruction" and "output". dataset.prompt_field and response_field name other fields'
)


def read_rows(path: Path, dataset: DatasetConfig) -> Iterator[Row]:
    fields = [dataset.prompt_field, *chats.LISTS, "instruction", "chosen"]
    return (Row(*item) for item in read_records(path, fields, Reading.of(dataset)))


class MarkedRow(NamedTuple):
    """What a row gives."""

    texts: list[MarkedText]
    # The answers that were not rendered since they start beyond the length, per answer that was
    beyond: float = 0
    left_out: int = 0  # the examples that they would have made


class SftExamples:
    """Turns one split's rows into examples, and tells the log what it could not use."""

    def __init__(self, name: str, dataset: DatasetConfig, template: ChatTemplate) -> None:
        self.name, self.dataset, self.template = name, dataset, template
        self.answers = Answers(template)
        self.notes: Counter[str] = Counter()
        self.has_chats = False
        self.sample = ""  # the first example, for the log
        self._row_count, self._switched = 0, Counter[str]()
        self._unused: dict[str, None] = {}  # fields of the rows, in order
        self._is_used: dict[str, bool] = {}  # for each field of the messages

    def samples(self, rows: Iterable[Row], length: int) -> Examples:
        examples = Examples.of([example] for example in self.examples(rows, length))
        return examples.packed(length) if self.dataset.pack else examples

    def examples(self, rows: Iterable[Row], length: int) -> Iterator[Example]:
        """An example that is too long loses its end."""
        cuts = Truncation(self.template, length, "example")
        for lesson, own in self.tokenized(rows, lambda row: self._marked(row, cuts)):
            cuts.count_beyond(own, lesson.beyond, lesson.left_out)
            for marked in own:
                example = marked.example(length)
                cuts.count([marked], is_kept=example is not None)
                if example:
                    self.show([marked], length)
                    yield example
        self.report(cuts)

    def tokenized(
        self, rows: Iterable[Row], read: Callable[[Row], MarkedRow]
    ) -> Iterator[tuple[MarkedRow, list[MarkedTokens]]]:
        """Of the rows that give any text."""
        batch: list[MarkedRow] = []
        size = 0
        for row in rows:
            if (lesson := read(row)).texts:
                batch.append(lesson)
                size += sum(len(marked.text) for marked in lesson.texts)
            self._row_count += 1
            self._unused |= dict.fromkeys(row.unused())
            if size >= _BATCH:
                yield from self._tokenized(batch)
                batch, size = [], 0
        yield from self._tokenized(batch)

    def begin(self, chat: Chat, answers: Iterable[Message]) -> Chat:
        """The chat, as it is rendered to learn these answers."""
        if not self.has_chats:
            self.template.require_trainable()
        self.has_chats = True
        return chat.with_variables(self.answers.switch_for(chat, answers))

    def note_switch(self, given: Chat, used: Chat) -> None:
        for name in used.variables.keys() - given.variables.keys():
            self._switched[f"{name}: {json.dumps(used.variables[name])}"] += 1

    def note_fields(self, chat: Chat, read: Sequence[str], lost: Iterable[str]) -> None:
        """A message's field is used if we `read` it, or if the text differs without it."""

        def matters(names: set[str]) -> bool:
            bare = [{key: x[key] for key in x if key not in names} for x in chat.messages]
            return self.template.try_render(chat.with_messages(bare)) != text

        self._unused |= dict.fromkeys(f"a message's {name}" for name in sorted(lost))
        known = {"role", "content", "tool_calls", *chats.REASONING, *read}
        names = {name for message in chat.messages for name in message} - known
        if doubtful := {name for name in names if not self._is_used.get(name)}:
            text = self.template.try_render(chat)
            any_matters = matters(doubtful)
            self._is_used |= {name: any_matters and matters({name}) for name in doubtful}

    def show(self, example: list[MarkedTokens], length: int, labels: Sequence[str] = ("",)) -> None:
        if not self.sample:
            shown = (targets.shown(x.cut(length), self.template.tokenizer) for x in example)
            self.sample = "\n".join(x + _shortened(y) for x, y in zip(labels, shown, strict=True))

    def report(self, cuts: Truncation) -> None:
        notes = [f"{count:,} {what}" for what, count in self.notes.items() if count]
        if not cuts.total:
            raise InputError(f"{self.name} has nothing to learn: {'; '.join(notes) or 'no rows'}")
        if notes:
            log.warning(f"{self.name}: of {counted(self._row_count, 'row')}, {'; '.join(notes)}")
        for switch, count in self._switched.items():
            log.info(
                f"{self.name}: {count:,} of {self._row_count:,} rows have reasoning, so they are "
                f"rendered with {switch}; put that in a prompt's chat_template_kwargs to get it"
            )
        unknown = sorted(name for name, is_used in self._is_used.items() if not is_used)
        if unused := [*self._unused, *(f"a message's {name}" for name in unknown)]:
            log.info(f"{self.name}: these fields are not used: {printable(', '.join(unused))}")
        cuts.report(self.name, self.dataset.allow_truncation)

    def _tokenized(self, batch: list[MarkedRow]) -> Iterator[tuple[MarkedRow, list[MarkedTokens]]]:
        marked = targets.tokenized([text for x in batch for text in x.texts], self.template)
        heartbeat.beat()
        return ((lesson, list(islice(marked, len(lesson.texts)))) for lesson in batch)

    def _marked(self, row: Row, cuts: Truncation) -> MarkedRow:
        if chat := chats.listed_chat(row):
            return self._marked_chat(chat, 0, cuts)
        prompt_field, response_field = self.dataset.prompt_field, self.dataset.response_field
        if row.find("instruction") and not row.find(prompt_field):
            question = chats.alpaca_prompt(row.text("instruction"), row)
            answer = row.text(row.find(response_field) or "output", _HINT)
            pair = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            return self._marked_chat(chats.chat_of(row, chats.alpaca_history(row) + pair), 0, cuts)
        response_field = row.find(response_field, "completion") or response_field
        if any(isinstance(row.value(name), list) for name in (prompt_field, response_field)):
            prompt = chats.messages_or_text(row, prompt_field, "user", _HINT)
            answers = chats.messages_or_text(row, response_field, "assistant", _HINT)
            chat = chats.chat_of(row, prompt + answers)
            return self._marked_chat(chat, len(chat.messages) - len(answers), cuts)
        text, response = row.text(prompt_field, _HINT), row.text(response_field, _HINT)
        if prompt_field.lower() == "instruction":
            text = chats.alpaca_prompt(text, row)
        self.notes["have an empty response, and are skipped"] += not response.strip()
        return MarkedRow([targets.completed(text, response)] if response.strip() else [])

    def _marked_chat(self, given: Chat, first: int, cuts: Truncation) -> MarkedRow:
        messages = given.messages
        if all(message["role"] != "assistant" for message in messages[first:]):
            raise InputError(
                f"{given.where}: no message is the assistant's, so there is nothing to learn"
            )
        numbers = turns.trained_turns(given, first)
        chat = self.begin(given, (messages[number] for number in numbers))
        self.note_switch(given, chat)
        self.notes["have only empty or masked answers, and are skipped"] += not numbers
        if not numbers:
            return MarkedRow([])
        has_gap = not all(turns.says_something(x) for x in messages if x["role"] == "assistant")
        self.notes["have an empty answer, which gets no loss"] += has_gap
        is_open = messages[-1]["role"] != "assistant"
        self.notes["have messages after the last answer, which are left out"] += is_open
        texts, done, lost = turns.marked_chat(self.answers, chat, numbers, cuts.length)
        self.note_fields(chat.with_messages(messages[: done[-1] + 1]), turns.MASKS, lost)
        if len(done) == len(numbers):
            return MarkedRow(texts)
        cuts.remember(chat.with_messages(messages[: numbers[-1] + 1]))
        sizes = [said_length(messages[number]) for number in numbers]
        beyond = sum(sizes[len(done) :]) / sum(sizes[: len(done)])
        is_apart = len(texts) > 1 and len(texts[-1].spans) == 1
        return MarkedRow(texts, beyond, len(numbers) - len(done) if is_apart else 0)


class ChatData(Dataset):
    maker, kind = SftExamples, PackedSamples

    def __init__(self, config: Config, tokenizer: Tokenizer | None, control: ControlPlane) -> None:
        super().__init__(config, tokenizer, control)
        assert tokenizer
        self._template = ChatTemplate(tokenizer, config.model.chat_day)
        self._reader = RowReader(lambda path, dataset, _: read_rows(path, dataset), _texts_of)

    def samples(self, split: Split) -> PackedSamples | None:
        data = FinetuneData(self.config, split, self._reader)
        if not data.files:
            return None

        def make() -> tuple[Examples, dict[str, Any]]:
            maker = self.maker(data.name, data.dataset, self._template)
            examples = maker.samples(data, data.length)
            return examples, {"first": maker.sample, "has_chats": maker.has_chats}

        what = [self.maker.__name__, self._tokenizer_checksum, self.config.model.chat_date]
        samples, facts = data.samples(self.kind, what, make)
        if split == "train":
            self._introduce(**facts)
        return samples

    @cached_property
    def _tokenizer_checksum(self) -> str:
        """With the template, as a checkpoint stores both, since a resume takes them from there."""
        try:
            return self._template.carried().checksum + str(self._template.source)
        except InputError:  # plain texts need no template that works
            return self._template.tokenizer.checksum

    def _introduce(self, first: str, has_chats: bool) -> None:
        log.info(f"the first example, with what is learnt in [[brackets]]:\n{first}")
        self.has_chats = has_chats
        if has_chats:
            self.files |= self._template.carried().files()
        elif not self._template.is_plain:
            log.info('texts are used as they are; give "messages" to use the chat template')


def _texts_of(row: Row, dataset: DatasetConfig) -> Iterator[str]:
    """Alike for a row that is saved in another format, or with another id or source."""
    fields = [*_BEFORE_THE_PROMPT, dataset.prompt_field, "input", dataset.response_field, *_ANSWERS]
    record = {name.strip().lower(): value for name, value in row.record.items()}
    return _texts_in([record[x] for x in dict.fromkeys(map(str.lower, fields)) if x in record])


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += [x for name, x in sorted(value.items()) if name not in ("role", "from")]
        elif value is not None:
            yield str(value)


def _shortened(text: str) -> str:
    is_long = len(text) > 3 * _SHOWN
    return printable(f"{text[:_SHOWN]} ... {text[-_SHOWN:]}" if is_long else text)
