"""Which beginnings of earlier prompts the paged cache keeps, so that later ones start from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fleetx.common.arithmetic import shared_length
from fleetx.ops.tree import Numbers

MOST_PROMPTS = 64  # each new prompt is compared with all that are kept
STATE_TOKENS = 256  # that a snapshot counts as; their keys and values are about as large
# Prompts that have a purpose in common may also agree on a few words by chance, and a chat template
# may write a prompt's last tokens in another way once the answer follows them.
MARGIN = 16


class NewPrompt(NamedTuple):
    tokens: Numbers
    slots: Numbers
    known: int  # how many of its tokens were kept


@dataclass(frozen=True, eq=False)
class Kept:
    tokens: Numbers
    slots: Numbers
    length: int  # of the whole prompt


class KeptPrompts:
    """For a model whose states are all per token, which can go on from any kept token."""

    _overhead = 0  # of an entry, in tokens

    def __init__(self, most_tokens: int, border: int | None = None) -> None:
        self._most_tokens, self._border = most_tokens, border or math.inf
        self.entries: list[Kept] = []  # the last one goes last

    def are_alike(self, first: int, second: int) -> bool:
        """Whether prompts of these lengths have the same states: not across the border."""
        return (first > self._border) == (second > self._border)

    def known_start(self, prompt: Numbers) -> Numbers:
        """The slots of its longest kept beginning. The last token is left to give the logits."""
        usable = self._usable(self._shared(self.entries, prompt))
        starts = (entry.slots[:length] for entry, length in usable.items())
        return max(starts, key=len, default=np.empty(0, np.int64))

    def after(self, prompts: Iterable[NewPrompt]) -> list[Kept]:
        """What `entries` should be once these are computed."""
        entries = self.entries
        for prompt in prompts if self._most_tokens else ():
            entries = self._within_bound(self._with(entries, prompt))
        return entries

    def _shared(self, entries: list[Kept], prompt: Numbers) -> dict[Kept, int]:
        alike = (entry for entry in entries if self.are_alike(entry.length, len(prompt)))
        return {entry: shared_length(entry.tokens, prompt[:-1]) for entry in alike}

    def _usable(self, shared: dict[Kept, int]) -> dict[Kept, int]:
        return shared

    def _with(self, entries: list[Kept], prompt: NewPrompt) -> list[Kept]:
        """It replaces the prompts that it continues."""
        tokens, slots, _ = prompt
        others = [
            entry
            for entry in entries
            if not self.are_alike(entry.length, len(tokens))
            or shared_length(entry.tokens, tokens) < len(entry.tokens)
        ]
        return [*others, Kept(tokens[: self._most_tokens], slots[: self._most_tokens], len(tokens))]

    def _within_bound(self, entries: list[Kept]) -> list[Kept]:
        """Without the oldest. A slot that several have counts once."""
        is_held = np.zeros(max((entry.slots.max() + 1 for entry in entries), default=0), bool)
        staying: list[Kept] = []
        for entry in reversed(entries[-MOST_PROMPTS:]):
            is_held[entry.slots] = True
            if np.count_nonzero(is_held) + self._overhead * (len(staying) + 1) > self._most_tokens:
                break
            staying.insert(0, entry)
        return staying


class Snapshots(KeptPrompts):
    """For a model with recurrent mixers, which can go on only from the end of an entry.

    Each has a snapshot of their states there. A prompt leaves one near its end, for a repetition
    and for a conversation's next turn. It leaves another near the place where it parts from an
    earlier prompt, which is likely the end of a system prompt.
    """

    _overhead = STATE_TOKENS

    def _usable(self, shared: dict[Kept, int]) -> dict[Kept, int]:
        return {entry: length for entry, length in shared.items() if length == len(entry.tokens)}

    def _with(self, entries: list[Kept], prompt: NewPrompt) -> list[Kept]:
        tokens, slots, known = prompt
        shared = self._shared(entries, tokens)
        line = sorted(self._usable(shared), key=shared.__getitem__)[-1:]  # along the prompt
        for end in (max(shared.values(), default=0), len(tokens)):
            last = max([known, *(len(entry.tokens) for entry in line)])
            place = min(end - MARGIN, self._most_tokens - STATE_TOKENS * (len(line) + 1))
            if place >= last + MARGIN:
                line.append(Kept(tokens[:place], slots[:place], len(tokens)))
        # The shorter ones stay longer, since they serve more prompts.
        return [*(entry for entry in entries if entry not in line), *reversed(line)]
