"""What sampling and beam search share, and the loop that drives either."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.config.schema import GenerationConfig

Logits = NDArray[np.float32]


class Decoder(Protocol):
    """A model with its cache. Both calls return the next token's logits for each sequence."""

    def start(self, prompts: list[list[int]], further_tokens: int) -> Logits:
        """`further_tokens` bounds what all calls of `advance` add together."""

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        """Sequence i is now the last call's sequence `parents[i]`, followed by `tokens[i]`."""


@dataclass
class Hypothesis:
    tokens: list[int]  # the new ones
    log_probability: float = 0.0
    row: int = 0  # its place in the decoder's latest batch
    number: int = 0  # which of its prompt's samples it is

    def extended(self, token: int, log_probability: float) -> "Hypothesis":
        total = self.log_probability + log_probability
        return Hypothesis([*self.tokens, token], total, self.row, self.number)


class Search(ABC):
    """One prompt's sequences."""

    width: int  # the most that are live at once

    def __init__(
        self, prompt: list[int], limit: int, ends: Sequence[int], config: GenerationConfig
    ) -> None:
        """A sequence stops after `limit` new tokens, or with one of the tokens `ends`."""
        self.prompt, self.limit, self.ends, self.config = prompt, limit, list(ends), config
        self.live = [Hypothesis([])]
        self.finished: list[Hypothesis] = []

    @abstractmethod
    def extend(self, logits: Logits) -> None:
        """Replaces `live` by longer hypotheses. Each reads the row that it names."""

    @abstractmethod
    def results(self) -> list[Hypothesis]: ...

    def score(self, hypothesis: Hypothesis) -> float:
        return hypothesis.log_probability / len(hypothesis.tokens) ** self.config.length_penalty

    def is_over(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.tokens[-1] in self.ends or len(hypothesis.tokens) >= self.limit

    def penalised(self, values: Logits, hypothesis: Hypothesis) -> Logits:
        values, penalty = values.copy(), self.config.repetition_penalty
        if penalty != 1:
            seen = self.prompt + hypothesis.tokens
            values[seen] *= np.where(values[seen] < 0, penalty, 1 / penalty)
        if len(hypothesis.tokens) < self.config.min_dec_len:
            values[self.ends] = -np.inf
        return values


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def decode(decoder: Decoder, searches: list[Search], after_step: Callable[[], None]) -> None:
    """Runs all searches to their ends, in one batch that shrinks as sequences finish."""
    room = sum(search.width * (search.limit - 1) for search in searches)
    logits = decoder.start([search.prompt for search in searches], room)
    for row, search in enumerate(searches):
        for hypothesis in search.live:
            hypothesis.row = row
    while True:
        if not np.isfinite(logits.max(1)).all():
            raise InputError("the model's logits are not finite; its weights have diverged")
        for search in searches:
            if search.live:
                search.extend(logits)
        after_step()
        live = [hypothesis for search in searches for hypothesis in search.live]
        if not live:
            return
        logits = decoder.advance([h.row for h in live], [h.tokens[-1] for h in live])
        for row, hypothesis in enumerate(live):
            hypothesis.row = row
