"""Chats, and prompts with completions, as examples. Only what the model is to say has a loss.

A row becomes a chat (readers/chats.py), each of its answers a text (answers.py), and each text an
example (loss_mask.py).
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.common.heartbeat import heartbeat
from fleetx.config.data_section import DatasetConfig, Split
from fleetx.data.cache import Values
from fleetx.data.finetuning import loss_mask
from fleetx.data.finetuning.answers import SHORT_CHAT, Answer, AnswerRenderer, last_before
from fleetx.data.finetuning.dataset import FinetuningDataset
from fleetx.data.finetuning.loss_mask import MarkedText, Truncation, said_length
from fleetx.data.finetuning.packing import Example, Examples, NoExamplesError
from fleetx.data.finetuning.split_rows import SplitRows
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Chat, Message, Row
from fleetx.data.readers.formats import Reading
from fleetx.data.readers.records import read_records
from fleetx.data.tokenizers.base import in_batches
from fleetx.data.tokenizers.chat_renderer import QUESTION
from fleetx.data.tokenizers.chat_template import ChatTemplate

_MASKS = "weight", "train", "loss_mask"  # a message's fields that turn its loss off
_SLACK = 32  # tokens at the end of a prompt that a later one may lack
_SHOWN = 500  # characters at each end of the example in the log
# With the configured fields, these hold all that a row says.
_BEFORE_THE_PROMPT = "system", "history", *chats.LISTS, "instruction", "question", "query"
_ANSWERS = "completion", "output", "chosen", "rejected"


class SftEncoder:
    """Turns one split's rows into examples, and tells the log what it could not use."""

    unit, titles = "example", [""]  # what the log calls a sample, and each of its examples

    def __init__(
        self, name: str, dataset: DatasetConfig, template: ChatTemplate, length: int
    ) -> None:
        self._name, self._dataset, self._template = name, dataset, template
        self._renderer = AnswerRenderer(template)
        self._truncation = Truncation(template, length, self.unit)
        self.has_chats = False
        self.first = ""  # the first sample, for the log
        self._row_count, self._notes, self._switched = 0, Counter[str](), Counter[str]()
        self._unused: dict[str, None] = {}  # fields of the rows, in order
        self._is_used: dict[str, bool] = {}  # for each field of the messages

    def samples(self, rows: Iterable[Row]) -> Iterator[list[Example]]:
        """An example that is too long loses its end."""
        for whole in self._grouped(self._examples(rows)):
            if sample := self._truncation.cut(whole):
                self.first = self.first or self._shown(whole)
                yield sample
        self._report()

    def _grouped(self, examples: Iterator[Example]) -> Iterator[list[Example]]:
        return ([example] for example in examples)

    def _examples(self, rows: Iterable[Row]) -> Iterator[Example]:
        for batch in in_batches(self._all_texts(rows), lambda own: sum(len(x.text) for x in own)):
            texts = [text for own in batch for text in own]
            examples = loss_mask.tokenized(texts, self._template)
            for text, example in zip(texts, examples, strict=True):
                self._truncation.targets += text.beyond * len(example.targets)
                yield example

    def _all_texts(self, rows: Iterable[Row]) -> Iterator[list[MarkedText]]:
        for row in rows:
            if texts := self._texts(row):
                yield texts
            self._row_count += 1
            self._unused |= dict.fromkeys(row.unused())

    def _texts(self, row: Row) -> list[MarkedText]:
        found = chats.read_example(row, self._dataset.prompt_field, self._dataset.response_field)
        if isinstance(found, Chat):
            return self._chat_texts(found)
        prompt, response = found
        if response and response.strip():
            return [loss_mask.completed(prompt, response)]
        self._notes["have an empty response, and are skipped"] += 1
        return []

    def _chat_texts(self, chat: Chat) -> list[MarkedText]:
        messages, turns = chat.messages, _trained_turns(chat)
        chat = self._switched_for(chat, (messages[number] for number in turns))
        if not turns:
            self._notes["have only empty or masked answers, and are skipped"] += 1
            return []
        if not all(says_something(x) for x in messages if x["role"] == "assistant"):
            self._notes["have an empty answer, which gets no loss"] += 1
        if messages[-1]["role"] != "assistant":
            self._notes["have messages after the last answer, which are left out"] += 1

        texts, unused = self._rendered(chat, turns)
        last = turns[(done := _answer_count(texts)) - 1]
        if last:
            self._template.require_whole(chat.with_messages(messages[:last]), True)
        self._note_fields(chat.with_messages(messages[: last + 1]), _MASKS, unused)
        if done == len(turns):
            return texts
        is_apart = len(texts) > 1 and len(texts[-1].spans) == 1
        whole = chat.with_messages(messages[: turns[-1] + 1])
        self._truncation.lose_end(whole, len(turns) - done if is_apart else 0)
        sizes = [said_length(messages[number]) for number in turns]
        beyond = sum(sizes[done:]) / sum(sizes[:done])
        return [text._replace(beyond=beyond) for text in texts]

    def _rendered(self, chat: Chat, turns: list[int]) -> tuple[list[MarkedText], set[str]]:
        """From excerpts of the chat, if those agree with the whole at the last answer."""
        renderer = self._renderer
        with suppress(InputError):  # the error must name the message by its number in the whole
            texts, unused = self._joined(chat, turns, renderer.from_excerpts(chat, turns))
            last = turns[_answer_count(texts) - 1]
            if last < SHORT_CHAT or texts[-1].text == renderer.answer(chat, last, last + 1).text:
                return texts, unused
        # The template counts the turns, say.
        return self._joined(chat, turns, (renderer.answer(chat, n, n + 1) for n in turns))

    def _joined(
        self, chat: Chat, turns: list[int], answers: Iterable[Answer]
    ) -> tuple[list[MarkedText], set[str]]:
        """The texts, until the prompts are too long for good, and the fields that they leave out.

        Usually it is one text. But a template may rewrite a turn once others follow, as to drop its
        reasoning. That turn then gets a text of its own, so it is learnt as it is generated.
        """
        texts: list[MarkedText] = []
        unused: set[str] = set()
        length = self._truncation.length
        last_question, limit = last_before(chat, turns[-1], "user"), 2 * length
        for number, answer in zip(turns, answers, strict=True):
            text = answer.text
            spans = texts.pop().spans if texts and text.startswith(texts[-1].text) else []
            spans.append((len(answer.prompt), len(text)))
            texts.append(MarkedText(text, spans))
            unused |= answer.unused
            if len(answer.prompt) > limit and number != turns[-1]:
                shortest = answer.prompt
                if number < last_question and chat.messages[number - 1]["role"] != "user":
                    # The next question may drop the reasoning of the tool calls so far.
                    asked = chat.with_messages([*chat.messages[: number + 1], QUESTION])
                    shortest = self._template.try_render(asked, True) or shortest
                tokens = len(self._template.encode([shortest])[0])
                if tokens > length + _SLACK:
                    break
                limit = len(answer.prompt) * (length + _SLACK) * 5 // (4 * max(tokens, 1))
            heartbeat.beat()
        return texts, unused

    def _switched_for(self, chat: Chat, answers: Iterable[Message]) -> Chat:
        """The chat, as it is rendered to learn these answers."""
        if not self.has_chats:
            self._template.require_trainable()
            self.has_chats = True
        switch = self._renderer.switch_for(chat, answers)
        for name, value in switch.items():
            self._switched[f"{name}: {json.dumps(value)}"] += 1
        return chat.with_variables(switch)

    def _note_fields(self, chat: Chat, read: Sequence[str], lost: Iterable[str]) -> None:
        """A message's field is used if we `read` it, or if the text differs without it."""

        def matters(names: set[str]) -> bool:
            bare = [{key: x[key] for key in x if key not in names} for x in chat.messages]
            return self._template.try_render(chat.with_messages(bare)) != text

        self._unused |= dict.fromkeys(f"a message's {name}" for name in sorted(lost))
        known = {"role", "content", "tool_calls", *chats.REASONING, *read}
        names = {name for message in chat.messages for name in message} - known
        if doubtful := {name for name in names if not self._is_used.get(name)}:
            text = self._template.try_render(chat)
            any_matters = matters(doubtful)
            self._is_used |= {name: any_matters and matters({name}) for name in doubtful}

    def _shown(self, sample: list[Example]) -> str:
        lines, length, tokenizer = [], self._truncation.length, self._template.tokenizer
        for title, example in zip(self.titles, sample, strict=True):
            if len(text := loss_mask.shown(example, length, tokenizer)) > 3 * _SHOWN:
                text = f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
            lines.append(title + text)
        return "\n".join(lines)

    def _report(self) -> None:
        name, notes = self._name, "; ".join(f"{n:,} {what}" for what, n in self._notes.items())
        if not self._truncation.total:
            raise NoExamplesError(f"{name} has nothing to learn: {notes or 'no rows'}")
        if notes:
            log.warning(f"{name}: of {counted(self._row_count, 'row')}, {notes}")
        for switch, count in self._switched.items():
            log.info(
                f"{name}: {count:,} of {self._row_count:,} rows have reasoning, so they are "
                f"rendered with {switch}; put that in a prompt's chat_template_kwargs to get it"
            )
        unknown = sorted(field for field, is_used in self._is_used.items() if not is_used)
        if unused := [*self._unused, *(f"a message's {field}" for field in unknown)]:
            log.info(f"{name}: these fields are not used: {', '.join(unused)}")
        self._truncation.report(name, self._dataset.allow_truncation)


class ChatData(FinetuningDataset[Row]):
    encoder_class = SftEncoder
    other_fields: tuple[str, ...] = ()  # that may hold a prompt
    template_advice = 'give "messages"'

    def read(self, file: Path, dataset: DatasetConfig, split: Split) -> Iterator[Row]:
        fields = [dataset.prompt_field, *chats.FIELDS, *self.other_fields]
        return (Row(*item) for item in read_records(file, fields, Reading.of(dataset)))

    def texts_of(self, row: Row, dataset: DatasetConfig) -> Iterator[str]:
        """Alike for a row that is saved in another format, or with another id or source."""
        fields = [*_BEFORE_THE_PROMPT, dataset.prompt_field, "input", dataset.response_field]
        fields += self.other_fields
        names = dict.fromkeys(map(str.lower, [*fields, *_ANSWERS]))
        record = {name.strip().lower(): value for name, value in row.record.items()}
        return _texts_in([record[name] for name in names if name in record])

    @cached_property
    def cache_key(self) -> list[Any]:
        """The tokenizer and template as a checkpoint has them, since a resume takes those."""
        try:
            tokenizer = self.template.carried().checksum + str(self.template.source)
        except InputError:  # plain texts need no template that works
            tokenizer = self.tokenizer.checksum
        return [tokenizer, self.config.model.chat_date]

    def encode(self, rows: SplitRows[Row]) -> tuple[Examples, Values]:
        encoder = self.encoder_class(rows.name, rows.dataset, self.template, rows.length)
        examples = Examples.of(encoder.samples(rows))
        if rows.dataset.pack and self.group_size == 1:
            examples = examples.packed(rows.length)
        return examples, {"first": encoder.first, "has_chats": encoder.has_chats}

    def take(self, split: Split, facts: Values) -> None:
        if split != "train":
            return
        self.show(facts["first"])
        self.has_chats = facts["has_chats"]
        if self.has_chats:
            self.files |= self.template.carried().files()
        elif not self.template.is_plain:
            log.info(f"texts are used as they are; {self.template_advice} to use the chat template")

    def joined_facts(self, each: list[Values]) -> Values:
        return each[0] | {"has_chats": any(facts["has_chats"] for facts in each)}

    def show(self, first: str) -> None:
        log.info(f"the first example, with what is learnt in [[brackets]]:\n{first}")


def says_something(message: Message) -> bool:
    return bool(str(message["content"]).strip() or "tool_calls" in message)


def _trained_turns(chat: Chat) -> list[int]:
    """The numbers of the assistant's messages after the prompt, unless masked or empty."""
    completion, numbers = chat.messages[chat.prompt_length :], []
    if all(message["role"] != "assistant" for message in completion):
        raise InputError(
            f"{chat.where}: no message is the assistant's, so there is nothing to learn"
        )
    for number, message in enumerate(completion, chat.prompt_length):
        if (weight := next((message[x] for x in _MASKS if x in message), 1)) not in (0, 1):
            raise InputError(f"{chat.where}: a message's weight is {weight!r}; use 0 or 1")
        if message["role"] == "assistant" and weight and says_something(message):
            numbers.append(number)
    return numbers


def _answer_count(texts: list[MarkedText]) -> int:
    return sum(len(text.spans) for text in texts)


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += [x for name, x in sorted(value.items()) if name not in ("role", "from")]
        elif value is not None:
            yield str(value)
