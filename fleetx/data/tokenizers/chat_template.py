"""A model's chat template: where its answers begin and end, and what it leaves out."""

import re
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError
from fleetx.data.readers.chats import Chat
from fleetx.data.tokenizers.base import Ids, Tokenizer
from fleetx.data.tokenizers.chat_renderer import (
    ANSWER,
    CALL,
    MARK,
    QUESTION,
    RESULT,
    WORD,
    ChatRenderer,
    any_of,
)
from fleetx.data.tokenizers.tagged_chat import Part, TaggedChat

ADVICE = "name another in Model.chat_template"


class Ending(NamedTuple):
    """How a template ends an answer."""

    written: str = ""  # after the last one of a chat
    withheld: str = ""  # up to the end token, if that only comes with the next message
    token: str = ""  # a special token that ends it, but is none of the model's end tokens


class ChatTemplate(ChatRenderer):
    def render_whole(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        """Refuses a chat of which the template would leave something out."""
        text = self.render(chat, add_generation_prompt)
        self.require_whole(chat, add_generation_prompt)
        return text

    def require_whole(self, chat: Chat, add_generation_prompt: bool) -> None:
        tagged = TaggedChat(chat)
        if (text := self.try_render(tagged.chat, add_generation_prompt)) is None:
            return
        for part in tagged.missing_from_prompt(text):
            if not self._is_shown_at_first(tagged.chat, part):
                raise left_out(chat, part.name)

    def encode(self, texts: list[str]) -> list[Ids]:
        """A template spells out all special tokens, BOS too, so nothing is added."""
        if not (ends := self._unparsed_ends):
            return self.tokenizer.encode(texts)
        pattern, encoded = any_of(ends), []
        for text in texts:
            first, *others = self.tokenizer.encode(pattern.split(text))
            pairs = zip(map(ends.get, pattern.findall(text)), others, strict=True)
            rest = (part for end, ids in pairs for part in (np.array([end], np.int32), ids))
            encoded.append(np.concatenate([first, *rest]))
        return encoded

    @cached_property
    def end_tokens(self) -> dict[str, int]:
        """The model's, and the special tokens with which the template ends an answer or a call."""
        specials = self.tokenizer.special_tokens()
        own = (ending.token for ending in (self._ending, self._call_ending) if ending.token)
        return self._model_ends | {token: specials[token] for token in own}

    @cached_property
    def end_pattern(self) -> re.Pattern[str]:
        return any_of(self.end_tokens)

    @cached_property
    def generation_prompt(self) -> str:
        """After a trial question."""
        return self._tried([QUESTION], True)

    @cached_property
    def lead(self) -> str:
        """Spaces that come between the generation prompt and an answer, and belong to neither."""
        if before := self._before(ANSWER, self.dialect):
            return before if before.isspace() else ""
        # The tokenizer may put one there, as SentencePiece's do after a special token.
        prompt = self.generation_prompt
        asked, answered = (
            self.tokenizer.decode(x.tolist()) for x in self.encode([prompt, f"{prompt}a"])
        )
        return " " if prompt and answered == f"{asked} a" else ""

    @property
    def closing(self) -> str:
        """What the template writes after a chat's last answer."""
        return self._ending.written

    @property
    def after_an_answer(self) -> str:
        """The rest of a chat in which another question follows."""
        return self._tried([QUESTION, ANSWER, QUESTION]).partition(MARK)[2]

    def with_end(self, said: str, has_calls: bool) -> tuple[str, int | None]:
        """What follows a prompt, ended if the template would do so later, and where it stops."""
        if not self.end_pattern.search(said):
            said += (self._call_ending if has_calls else self._ending).withheld
        ends = [match.end() for match in self.end_pattern.finditer(said)]
        # The answer may spell out an end token, and the template may write two.
        closing = commonprefix([said[::-1], self.closing[::-1]])
        beyond = (end for end in ends if end > len(said) - len(closing))
        return said, next(beyond, max(ends, default=None))

    def require_trainable(self) -> None:
        name = f"the chat template of {self.tokenizer.name}"
        if not self.trial([QUESTION, ANSWER]):
            return  # it needs something that only the rows have
        if MARK not in self._tried([QUESTION, ANSWER]):
            raise InputError(
                f"{name} leaves out what the assistant says, so there is nothing to learn; {ADVICE}"
            )
        if self.with_end(self.closing, False)[1] is None:
            raise InputError(
                f"{name} follows an answer with {self.closing!r}, which has no end token, so the "
                f"model would never learn to stop; add {{{{ eos_token }}}} there, or {ADVICE}"
            )

    def carried(self) -> Tokenizer:
        """The tokenizer to store with a model that was trained on this template."""
        return self.tokenizer.with_template(self.source, ends=[*self.end_tokens.values()])

    def _is_shown_at_first(self, tagged: Chat, part: Part) -> bool:
        """Some of Mistral's show the system text only while the user has the last word."""
        if part.number != 0 or tagged.messages[0]["role"] != "system":
            return False
        text = self.try_render(tagged.with_messages(tagged.messages[:2]), True) or ""
        return part.opening in text and part.tag in text

    @cached_property
    def _model_ends(self) -> dict[str, int]:
        return {self.tokenizer.spelling(number): number for number in self.tokenizer.end_ids}

    @cached_property
    def _ending(self) -> Ending:
        before, _, written = self._tried([QUESTION, ANSWER]).partition(MARK)
        # A token that also comes before the answer closes a part of it, such as its reasoning.
        opening = before[len(commonprefix([before, self.generation_prompt])) :]
        tokens = [x for x in self._specials.findall(written) if x not in opening]
        if tokens and written.lstrip().startswith(tokens[0]):
            return Ending(written, token=tokens[0])
        if any(token in written for token in self._model_ends):
            return Ending(written)
        if tokens:
            return Ending(written, token=tokens[-1])
        return self._withheld(written, self.after_an_answer)

    @cached_property
    def _call_ending(self) -> Ending:
        written = self._tried([QUESTION, CALL]).partition(WORD)[2]
        if any(token in written for token in filter(None, (*self._model_ends, self._ending.token))):
            return Ending(written)
        tokens = self._specials.findall(written)
        if shared := [token for token in tokens if token in self.closing]:
            return Ending(written, token=shared[0])
        followed = self._tried([QUESTION, CALL, RESULT]).partition(WORD)[2]
        if self._ending.withheld and (ending := self._withheld(written, followed)).token:
            return ending
        return Ending(written, token=tokens[-1]) if tokens else self._ending

    def _withheld(self, written: str, followed: str) -> Ending:
        """As in GLM's, where the token that opens the next message ends the answer."""
        rest = followed[len(written) :] if written and followed.startswith(written) else followed
        if match := self._specials.match(rest, len(rest) - len(rest.lstrip())):
            return Ending(written, rest[: match.end()], match[0])
        return Ending(written)

    @cached_property
    def _unparsed_ends(self) -> dict[str, int]:
        """The end tokens that the tokenizer takes for ordinary text."""
        ends = self.end_tokens.items()
        return {x: end for x, end in ends if self.tokenizer.encode([x])[0].tolist() != [end]}


def left_out(chat: Chat, what: str) -> InputError:
    return InputError(f"{chat.where}: the chat template leaves out {what}; {ADVICE}")
