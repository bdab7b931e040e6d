"""What sampling and beam search share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetx.config.schema import GenerationConfig
from fleetx.inference.transcript import Transcript

Logits = NDArray[np.float32]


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
        self, prompt: list[int], limit: int, transcript: Transcript, config: GenerationConfig
    ) -> None:
        """A sequence stops after `limit` new tokens, or where `transcript` stops it."""
        self.prompt, self.limit, self.config = prompt, limit, config
        self.transcript, self.ends = transcript, transcript.ends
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
        return len(hypothesis.tokens) >= self.limit or self.transcript.is_stopped(hypothesis.tokens)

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
