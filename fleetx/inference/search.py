"""What sampling and beam search share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.config.schema import GenerationConfig
from fleetx.inference.transcript import Transcript

Logits = NDArray[np.float32]
FinishReason = Literal["stop", "length"]

NOT_FINITE = "the model's logits are not finite, so its weights have diverged or are damaged"


@dataclass
class Hypothesis:
    tokens: list[int]  # the new ones
    transcript: Transcript
    log_probability: float = 0.0
    row: int = 0  # its place in the decoder's latest batch
    number: int = 0  # which of its prompt's samples it is
    finish_reason: FinishReason | None = None

    @property
    def text(self) -> str:
        return self.transcript.text


class Search(ABC):
    """One prompt's sequences."""

    width: int  # the most that are live at once

    def __init__(
        self, prompt: list[int], limit: int, transcript: Transcript, config: GenerationConfig
    ) -> None:
        """A sequence stops after `limit` new tokens, or where `transcript` stops it."""
        self.prompt = np.array(prompt, np.int32)  # a tenth of a list's size, while it waits
        self.limit, self.config = limit, config
        self.ends, self.live = transcript.ends, [Hypothesis([], transcript)]
        self.finished: list[Hypothesis] = []
        self.on_failure: Callable[[Exception], None] = _raise

    def advance(self, logits: Logits) -> None:
        if all(np.isfinite(logits[hypothesis.row].max()) for hypothesis in self.live):
            self.extend(logits)
        else:
            self.fail(InputError(NOT_FINITE))

    def fail(self, error: Exception) -> None:
        self.live = []
        self.on_failure(error)

    @abstractmethod
    def extend(self, logits: Logits) -> None:
        """Replaces `live` by longer hypotheses. Each reads the row that it names."""

    @abstractmethod
    def results(self) -> list[Hypothesis]: ...

    def score(self, hypothesis: Hypothesis) -> float:
        return hypothesis.log_probability / len(hypothesis.tokens) ** self.config.length_penalty

    def extended(self, hypothesis: Hypothesis, token: int, log_probability: float) -> Hypothesis:
        tokens, total = [*hypothesis.tokens, token], hypothesis.log_probability + log_probability
        transcript = hypothesis.transcript.extended(token, is_last := len(tokens) >= self.limit)
        reason: FinishReason | None = "length" if is_last else None
        reason = "stop" if transcript.is_stopped else reason
        return Hypothesis(tokens, transcript, total, hypothesis.row, hypothesis.number, reason)

    def penalised(self, values: Logits, hypothesis: Hypothesis) -> Logits:
        values, penalty = values.copy(), self.config.repetition_penalty
        if penalty != 1:
            seen = np.concatenate([self.prompt, np.array(hypothesis.tokens, np.int32)])
            values[seen] *= np.where(values[seen] < 0, penalty, 1 / penalty)
        if len(hypothesis.tokens) < self.config.min_dec_len:
            values[self.ends] = -np.inf
        return values


def _raise(error: Exception) -> NoReturn:
    raise error


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
