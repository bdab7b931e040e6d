"""Counts what `max_seq_len` costs a finetuning set, and refuses one that would lose most."""

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted
from fleetx.data.finetuning.targets import MarkedTokens
from fleetx.data.readers.chats import Chat, Message
from fleetx.data.tokenizers.chat_template import ChatTemplate


def said_length(message: Message) -> int:
    """In characters, roughly."""
    return sum(len(str(value)) for value in message.values())


class Truncation:
    def __init__(self, template: ChatTemplate, length: int, unit: str) -> None:
        self._template, self.length, self._unit = template, length, unit
        self.total = self._cut = self._left_out = self._ties = 0  # samples
        self._targets, self._kept_targets = 0.0, 0
        self._needed = 0  # tokens
        self._longest: tuple[int, Chat | None] = 0, None  # of the chats not rendered to their end

    def count(self, sample: list[MarkedTokens], is_kept: bool, is_tie: bool = False) -> None:
        """`is_tie` tells of a pair that is left out because its answers are equal once cut."""
        targets = sum(int(x.is_target.sum()) for x in sample)
        kept = sum(int(x.is_target[: self.length + 1].sum()) for x in sample)
        self.total += 1
        self._cut += is_kept and kept < targets
        self._left_out += not is_kept and not is_tie
        self._ties += is_tie
        self._targets += targets
        self._kept_targets += kept if is_kept else 0
        self._needed = max(self._needed, *(len(x.tokens) - 1 for x in sample))

    def count_beyond(self, rendered: list[MarkedTokens], share: float, examples: int) -> None:
        """Answers that were never tokenized, as a share of those of their chat that were."""
        if share:
            self._targets += share * sum(np.count_nonzero(x.is_target) for x in rendered)
            self.total += examples
            self._left_out += examples

    def remember(self, chat: Chat) -> None:
        """A chat that was not rendered to its end. A refusal measures the longest of them."""
        if (size := sum(map(said_length, chat.messages))) > self._longest[0]:
            self._longest = size, chat

    def report(self, name: str, is_allowed: bool) -> None:
        costs = [
            f"cuts {self._cut:,} short" if self._cut else "",
            f"leaves out {self._left_out:,} whose prompt alone is longer" if self._left_out else "",
            f"leaves out {self._ties:,} whose answers are equal up to there" if self._ties else "",
        ]
        if not any(costs):
            return
        lost = 1 - self._kept_targets / self._targets
        what = (
            f"{name}: of {counted(self.total, self._unit)}, max_seq_len {self.length} "
            f"{', and '.join(filter(None, costs))}, which loses {lost:.0%} of the targets"
        )
        if lost > 0.5 and not (is_allowed and self._kept_targets):
            way_out = ", or set dataset.allow_truncation to go on with the rest" if lost < 1 else ""
            raise InputError(f"{what}; raise dataset.max_seq_len to {self._measured()}{way_out}")
        log.warning(what)

    def _measured(self) -> int:
        """The length of the longest sample."""
        chat = self._longest[1]
        text = (chat and self._template.try_render(chat)) or ""
        return max(self._needed, len(self._template.encode([text])[0]))
