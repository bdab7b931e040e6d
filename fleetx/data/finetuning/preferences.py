"""Pairs of a chosen and a rejected answer, in TRL's formats."""

from collections.abc import Iterator

import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.finetuning.loss_mask import MarkedText, completed
from fleetx.data.finetuning.packing import Example
from fleetx.data.finetuning.sft import ChatData, SftEncoder, says_something
from fleetx.data.readers import chats
from fleetx.data.readers.chats import Row


class PreferenceEncoder(SftEncoder):
    unit, titles = "pair", [f"{side}: " for side in chats.SIDES]

    def _grouped(self, examples: Iterator[Example]) -> Iterator[list[Example]]:
        """If one answer merges with the prompt's last token, the other scores that token too."""
        for pair in zip(examples, examples, strict=True):
            first = min(example.scored[0] for example in pair)
            yield [Example.predicting(x.tokens, np.arange(first, len(x.tokens) - 1)) for x in pair]

    def _texts(self, row: Row) -> list[MarkedText]:
        is_chat = chats.is_conversational(row, self._dataset.prompt_field)
        texts = self._pair_of_chats(row) if is_chat else self._pair_of_texts(row)
        if not texts:
            self._notes["have an empty answer, and are skipped"] += 1
        elif texts[0].text == texts[1].text:
            self._notes["have two equal answers, and are skipped"] += 1
            return []
        return texts

    def _pair_of_texts(self, row: Row) -> list[MarkedText]:
        prompt, answers = chats.preference_texts(row, self._dataset.prompt_field)
        is_empty = not all(map(str.strip, answers)) and answers[0] != answers[1]
        return [] if is_empty else [completed(prompt, answer) for answer in answers]

    def _pair_of_chats(self, row: Row) -> list[MarkedText]:
        asked, answers = chats.preference_chats(row, self._dataset.prompt_field)
        prompt = asked.messages
        if not all(own and says_something(own[-1]) for own in answers):
            return []
        if not prompt or any(own[i]["role"] != "assistant" for own in answers for i in (0, -1)):
            raise InputError(
                f"{row.where}: the chats must share a prompt, and part at the assistant's answer"
            )
        asked = self._switched_for(asked, (own[0] for own in answers))
        texts = []
        for own in answers:
            chat = asked.with_messages(prompt + own)
            answer = self._renderer.answer(chat, len(prompt), len(chat.messages))
            self._note_fields(chat, (), answer.unused)
            text = answer.prompt + answer.said  # scored to the very end, as in TRL
            texts.append(MarkedText(text, [(len(answer.prompt), len(text))]))
        self._template.require_whole(asked, add_generation_prompt=True)
        return texts


class PreferenceData(ChatData):
    encoder_class, group_size = PreferenceEncoder, 2
