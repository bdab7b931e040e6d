"""Pairs of a chosen and a rejected answer, in TRL's formats."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import eq
from os.path import commonprefix

import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.finetuning import turns
from fleetx.data.finetuning.instructions import ChatData, MarkedRow, SftExamples
from fleetx.data.finetuning.packing import Example, Examples, PackedSamples
from fleetx.data.finetuning.targets import MarkedText, MarkedTokens, completed
from fleetx.data.finetuning.truncation import Truncation
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Message, Row

_SIDES = "chosen", "rejected"
_ASKED = "messages", "conversations", "question", "instruction", "query", "input"  # by a user
_LEAST_PROMPT = 2  # characters; two answers may share a letter by chance
_HINT = '; a preference has "chosen" and "rejected", and may have "prompt"'


class PreferenceSamples(PackedSamples):
    group_size, noun = 2, "pair"  # the chosen answer, and then the rejected one


class Preferences(SftExamples):
    def samples(self, rows: Iterable[Row], length: int) -> Examples:
        return Examples.of(self.pairs(rows, length))

    def pairs(self, rows: Iterable[Row], length: int) -> Iterator[list[Example]]:
        cuts = Truncation(self.template, length, "pair")
        for _, marked in self.tokenized(rows, lambda row: MarkedRow(self._pair(row))):
            _from_one_border(marked)
            pair = [example for x in marked if (example := x.example(length))]
            is_tie = len(pair) == 2 and all(map(np.array_equal, *pair))
            cuts.count(marked, is_kept := len(pair) == 2 and not is_tie, is_tie)
            if is_kept:
                self.show(marked, length, [f"{side}: " for side in _SIDES])
                yield pair
        self.report(cuts)

    def _pair(self, row: Row) -> list[MarkedText]:
        field = self.dataset.prompt_field
        has_messages = any(isinstance(row.value(x), list | dict) for x in (*_SIDES, field))
        if (
            has_messages
            or row.optional_text("system")
            or (row.find(*_ASKED) and not row.find(field))
        ):
            texts = self._pair_of_chats(row)
        else:
            texts = self._pair_of_texts(row)
        is_tie = len({marked.text for marked in texts}) == 1
        self.notes["have two equal answers, and are skipped"] += is_tie
        self.notes["have an empty answer, and are skipped"] += not texts
        return [] if is_tie else texts

    def _pair_of_texts(self, row: Row) -> list[MarkedText]:
        answers = [row.text(side, _HINT) for side in _SIDES]
        if row.find(self.dataset.prompt_field):
            prompt = row.text(self.dataset.prompt_field)
        else:
            prompt = commonprefix(answers).removesuffix(" ")
            if len(prompt.strip()) < _LEAST_PROMPT and all(answers):
                raise InputError(
                    f'{row.where}: there is no field "{self.dataset.prompt_field}", and the '
                    "answers share no beginning; name the prompt's field in dataset.prompt_field"
                )
            answers = [x[len(prompt) :] for x in answers] if len(set(answers)) > 1 else answers
        are_said = all(answer.strip() for answer in answers)
        return [completed(prompt, answer) for answer in answers] if are_said else []

    def _pair_of_chats(self, row: Row) -> list[MarkedText]:
        prompt, answers = self._prompt_and_answers(row)
        if not all(own and turns.says_something(own[-1]) for own in answers):
            return []
        if not prompt or any(own[i]["role"] != "assistant" for own in answers for i in (0, -1)):
            raise InputError(
                f"{row.where}: the chats must share a prompt, and part at the assistant's answer"
            )
        given = chats.chat_of(row, prompt)
        asked = self.begin(given, (own[0] for own in answers))
        self.note_switch(given, asked)
        marked, first = [], len(asked.messages)
        for own in answers:
            chat = asked.with_messages(asked.messages + own)
            answer = self.answers.answer(chat, first, len(chat.messages))
            self.note_fields(chat, (), filter(None, [answer.unused]))
            text = answer.prompt + answer.said  # scored to the very end, as in TRL
            marked.append(MarkedText(text, [(len(answer.prompt), len(text))]))
        self.template.require_whole(asked, add_generation_prompt=True)
        return marked

    def _prompt_and_answers(self, row: Row) -> tuple[list[Message], list[list[Message]]]:
        answers = [chats.messages_or_text(row, side, "assistant", _HINT) for side in _SIDES]
        field = self.dataset.prompt_field
        if any(own and own[0]["role"] != "assistant" for own in answers):  # each has the question
            agreeing = takewhile(lambda pair: eq(*pair), zip(*answers, strict=False))
            shared = max(0, min(len([*agreeing]), *(len(own) - 1 for own in answers)))
            prompt = answers[0][:shared]
            earlier = chats.messages_of(row, field) if isinstance(row.value(field), list) else []
            is_repeated = prompt[: len(earlier)] == earlier
            return prompt if is_repeated else earlier + prompt, [own[shared:] for own in answers]
        if (name := row.find(field, *_ASKED) or field).lower() == "instruction":
            return [{"role": "user", "content": chats.alpaca_prompt(row.text(name), row)}], answers
        prompt = chats.messages_or_text(row, name, "user", _HINT)
        return prompt[:-1] if prompt[-1:] in answers else prompt, answers


class PreferenceData(ChatData):
    maker, kind = Preferences, PreferenceSamples


def _from_one_border(pair: list[MarkedTokens]) -> None:
    """If one answer merges with the prompt's last token, the other scores that token too."""
    first = min(marked.is_target.argmax() for marked in pair)
    for marked in pair:
        marked.is_target[first:] = True
