"""Prompts with responses, and chats. Only what the model is to say has a loss."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fleetx.common.console import log, printable
from fleetx.common.errors import InputError
from fleetx.config.data_section import DatasetConfig
from fleetx.data.finetuning import turns
from fleetx.data.finetuning.packing import Example
from fleetx.data.finetuning.turns import MarkedText, MarkedTokens
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Chat, Row
from fleetx.data.readers.formats import Reading
from fleetx.data.readers.records import read_records
from fleetx.data.tokenizers.chat_template import ChatTemplate

_SHOWN = 500  # characters at each end of the example in the log
_HINT = (
    '; a row has "messages", "conversations", "prompt" and "response" or "completion", or '
    '"instruction" and "output". dataset.prompt_field and response_field name other fields'
)


def read_rows(path: Path, dataset: DatasetConfig) -> list[Row]:
    fields = [dataset.prompt_field, *chats.LISTS, "instruction", "chosen"]
    return [Row(*item) for item in read_records(path, fields, Reading.of(dataset))]


class Lessons:
    """Turns one split's rows into examples, and tells the log what it could not use."""

    def __init__(self, name: str, dataset: DatasetConfig, template: ChatTemplate) -> None:
        self.name, self.dataset, self.template = name, dataset, template
        self.notes: Counter[str] = Counter()
        self.has_chats, self._message_fields = False, set[str]()
        self.sample = ""  # the first example, for the log

    def examples(self, rows: Sequence[Row], length: int) -> list[Example]:
        """An example that is too long loses its end."""
        texts = [text for row in rows for text in self._marked(row)]
        marked = list(turns.tokenized(texts, self.template))
        examples = [example for tokens in marked if (example := tokens.example(length))]
        self.report(rows, marked[:1])
        self.warn_of_cuts([[x] for x in marked], length, "examples")
        return examples

    def begin(self, chat: Chat, read: Sequence[str]) -> None:
        """Before a chat is rendered. `read` has the fields of a message that we look at."""
        if not self.has_chats:
            self.template.require_trainable()
        self.has_chats = True
        self._message_fields |= {name for x in chat.messages for name in x if name not in read}

    def report(self, rows: Sequence[Row], first: list[MarkedTokens]) -> None:
        notes = [f"{count:,} {what}" for what, count in self.notes.items() if count]
        if not first:
            raise InputError(f"{self.name} has nothing to learn: {'; '.join(notes)}")
        if notes:
            log.warning(f"{self.name}: of {len(rows):,} rows, {'; '.join(notes)}")
        unused = [*dict.fromkeys(name for row in rows for name in row.unused())]
        unknown = (x for x in self._message_fields if x not in str(self.template.source))
        unused += [f"a message's {name}" for name in sorted(unknown)]
        if unused:
            log.info(f"{self.name}: these fields are not used: {printable(', '.join(unused))}")
        shown = (turns.shown(marked, self.template.tokenizer) for marked in first)
        self.sample = "\n".join(map(_shortened, shown))

    def warn_of_cuts(self, samples: list[list[MarkedTokens]], length: int, unit: str) -> None:
        kept = [own for own in samples if all(x.is_target[1 : length + 1].any() for x in own)]
        cut = sum(any(x.is_cut_by(length) for x in own) for own in kept)
        if cut or len(kept) < len(samples):
            log.warning(
                f"of {len(samples):,} {unit}, max_seq_len {length} cuts {cut:,} short, and leaves "
                f"out {len(samples) - len(kept):,} whose prompt alone is longer"
            )

    def _marked(self, row: Row) -> list[MarkedText]:
        if chat := chats.listed_chat(row):
            return self._marked_chat(chat, 0)
        prompt_field, response_field = self.dataset.prompt_field, self.dataset.response_field
        if row.find("instruction") and not row.find(prompt_field):
            question = chats.alpaca_prompt(row.text("instruction"), row)
            answer = row.text(row.find(response_field) or "output", _HINT)
            pair = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            return self._marked_chat(chats.chat_of(row, chats.alpaca_history(row) + pair), 0)
        response_field = row.find(response_field, "completion") or response_field
        if any(isinstance(row.value(name), list) for name in (prompt_field, response_field)):
            prompt = chats.messages_or_text(row, prompt_field, "user", _HINT)
            answers = chats.messages_or_text(row, response_field, "assistant", _HINT)
            chat = chats.chat_of(row, prompt + answers)
            return self._marked_chat(chat, len(chat.messages) - len(answers))
        text, response = row.text(prompt_field, _HINT), row.text(response_field, _HINT)
        if prompt_field.lower() == "instruction":
            text = chats.alpaca_prompt(text, row)
        self.notes["have an empty response, and are skipped"] += not response.strip()
        return [turns.completed(text, response)] if response.strip() else []

    def _marked_chat(self, chat: Chat, first: int) -> list[MarkedText]:
        if all(message["role"] != "assistant" for message in chat.messages[first:]):
            raise InputError(
                f"{chat.where}: no message is the assistant's, so there is nothing to learn"
            )
        self.begin(chat, turns.MASKS)
        numbers = turns.trained_turns(chat, first)
        answers = (message for message in chat.messages if message["role"] == "assistant")
        has_gap = not all(map(turns.says_something, answers))
        self.notes["have only empty or masked answers, and are skipped"] += not numbers
        self.notes["have an empty answer, which gets no loss"] += bool(numbers) and has_gap
        return turns.marked_chats(self.template, chat, numbers)


def _shortened(text: str) -> str:
    is_long = len(text) > 3 * _SHOWN
    return printable(f"{text[:_SHOWN]} ... {text[-_SHOWN:]}" if is_long else text)
