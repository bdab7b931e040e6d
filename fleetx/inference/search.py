"""Chooses the next tokens by sampling or beam search.

Batching is continuous: a search joins the batch when there is room, and leaves when it ends.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.common.hashing import mix
from fleetx.config.schema import GenerationConfig
from fleetx.inference.transcript import Transcript

Logits = NDArray[np.float32]
FinishReason = Literal["stop", "length"]

NOT_FINITE = "the model's logits are not finite, so its weights have diverged or are damaged"
_PROMPT_TOKENS = 2048  # that join in one step, while the running sequences wait


@dataclass
class Hypothesis:
    tokens: list[int]  # the new ones
    transcript: Transcript
    log_probability: float = 0.0
    row: int = 0  # its place in the decoder's latest batch
    number: int = 0  # which of its prompt's samples it is
    finish_reason: FinishReason | None = None
    # Of each token that was drawn, at the temperature, and before all cuts and penalties.
    log_probs: tuple[float, ...] = ()
    entropies: tuple[float, ...] = ()

    @property
    def text(self) -> str:
        return self.transcript.text


@dataclass(eq=False)
class Search(ABC):
    """One prompt's sequences. Each stops after `limit` new tokens, or where `transcript` does."""

    prompt: NDArray[np.int32]  # a tenth of a list's size, while it waits
    limit: int
    transcript: Transcript
    config: GenerationConfig
    key: int  # every draw is a hash of it, and so depends neither on the batch nor on the rank
    on_failure: Callable[[Exception], None] | None = None  # else the error is raised
    # Sampling tells it each longer hypothesis, and the log-probabilities of its token's draw.
    on_token: Callable[[Hypothesis, Logits], None] | None = None
    width: int = field(init=False)  # the most that are live at once
    live: list[Hypothesis] = field(init=False)
    finished: list[Hypothesis] = field(default_factory=list)

    @abstractmethod
    def __post_init__(self) -> None:
        """Sets `width` and `live`."""

    def advance(self, logits: Logits) -> None:
        if all(np.isfinite(logits[hypothesis.row].max()) for hypothesis in self.live):
            self.extend(logits)
        else:
            self.fail(InputError(NOT_FINITE))

    def fail(self, error: Exception) -> None:
        self.live = []
        if not self.on_failure:
            raise error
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
            values[self.transcript.ends] = -np.inf
        return values


class Sampling(Search):
    """With temperature, top-k and top-p, or greedy."""

    def __post_init__(self) -> None:
        self.width = self.config.num_return_sequences
        self.live = [Hypothesis([], self.transcript, number=n) for n in range(self.width)]
        self._keys = mix(np.array([self.key], np.uint64), np.arange(self.width))

    def extend(self, logits: Logits) -> None:
        longer: list[Hypothesis] = []
        for hypothesis in self.live:
            own = logits[hypothesis.row]
            token = self._choose(self.penalised(own, hypothesis), hypothesis)
            log_probs = log_softmax(own)
            is_greedy = self.config.decode_strategy == "greedy_search"
            tempered = log_softmax(own / (1 if is_greedy else self.config.temperature or 1))
            shorter = hypothesis
            hypothesis = self.extended(hypothesis, token, float(log_probs[token]))
            hypothesis.log_probs = (*shorter.log_probs, float(tempered[token]))
            hypothesis.entropies = (*shorter.entropies, -float(np.exp(tempered) @ tempered))
            (self.finished if hypothesis.finish_reason else longer).append(hypothesis)
            if self.on_token:
                self.on_token(hypothesis, log_probs)
        self.live = longer

    def results(self) -> list[Hypothesis]:
        return sorted([*self.finished, *self.live], key=lambda hypothesis: hypothesis.number)

    def _choose(self, logits: Logits, hypothesis: Hypothesis) -> int:
        if self.config.decode_strategy == "greedy_search" or self.config.temperature == 0:
            return int(logits.argmax())
        (bits,) = mix(self._keys[[hypothesis.number]], np.array([len(hypothesis.tokens)]))
        uniform = (int(bits) >> 11) / 2**53
        tokens, weights = candidates(logits, self.config)
        bounds = weights.cumsum()
        return int(tokens[bounds.searchsorted(uniform * bounds[-1], side="right")])


def candidates(
    logits: Logits, config: GenerationConfig
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that may be drawn, and weights in proportion to their probabilities.

    Tokens that tie at a cut all stay.
    """
    if 0 < config.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -config.top_k)[-config.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    weights = (logits - logits.max()).astype(np.float64)
    with np.errstate(over="ignore"):  # minus infinity is right for a tiny temperature
        weights /= config.temperature
    np.exp(weights, out=weights)
    if config.top_p == 1:
        return tokens, weights
    falling = np.sort(weights)[::-1]
    totals = falling.cumsum()
    kept = np.flatnonzero(weights >= falling[totals.searchsorted(config.top_p * totals[-1])])
    return tokens[kept], weights[kept]


class BeamSearch(Search):
    """By the rules that transformers follows with `early_stopping=False`."""

    def __post_init__(self) -> None:
        self.width, self.live = self.config.num_beams or 1, [Hypothesis([], self.transcript)]

    def extend(self, logits: Logits) -> None:
        # Even if each beam ends in every way that it can, this leaves enough that go on.
        endings = len(self.transcript.ends) + len(self.config.stop)
        ranked = self._best_extensions(logits, (1 + endings) * self.width)
        self.finished += [x for x in ranked[: self.width] if x.finish_reason]
        self.finished = sorted(self.finished, key=self.score, reverse=True)[: self.width]
        self.live = [hypothesis for hypothesis in ranked if not hypothesis.finish_reason]
        del self.live[self.width :]
        is_full = self.live and len(self.finished) == self.width
        if is_full and self.score(self.live[0]) <= self.score(self.finished[-1]):
            self.live = []

    def results(self) -> list[Hypothesis]:
        return self.finished[: self.config.num_return_sequences]

    def _best_extensions(self, logits: Logits, count: int) -> list[Hypothesis]:
        extensions = []
        for hypothesis in self.live:
            values = self.penalised(log_softmax(logits[hypothesis.row]), hypothesis)
            best = np.argpartition(-values, min(count, len(values)) - 1)[:count]
            allowed = np.sort(best[values[best] > -np.inf]).tolist()
            extensions += [(hypothesis, token, float(values[token])) for token in allowed]
        extensions.sort(key=lambda extension: -(extension[0].log_probability + extension[2]))
        return [self.extended(*extension) for extension in extensions[:count]]


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


class Decoder(Protocol):
    """A model with its KV cache. Both calls return the next token's logits for their sequences."""

    # A sequence that grows beyond so many tokens must start again, since all its states change.
    border: int | None

    def start(self, prompts: list[list[int]], joins: bool) -> Logits:
        """If it `joins`, these follow the present sequences. Else they replace all."""

    def advance(self, parents: list[int], tokens: list[int]) -> Logits:
        """Sequence i is now the former `parents[i]`, followed by `tokens[i]`. The others end."""


class Batcher:
    def __init__(self, decoder: Decoder, size: int, searches: Iterable[Search] = ()) -> None:
        """`size` searches run at once. One that is stopped leaves with the next step."""
        self._decoder, self._size = decoder, size
        self.waiting, self.running = deque(searches), list[Search]()
        # Whether these may run together. One that is too large by itself runs alone.
        self.has_room: Callable[[list[Search]], bool] = lambda _: True

    def step(self) -> bool:
        """Extends each running search by a token, and returns whether there was any."""
        self.running = [search for search in self.running if search.live]
        live, parts = [hypothesis for search in self.running for hypothesis in search.live], []
        if crossing := self._crossing():
            again = {id(hypothesis) for hypothesis, _ in crossing}
            live = [hypothesis for hypothesis in live if id(hypothesis) not in again]
        if live:
            parts.append(self._decoder.advance([x.row for x in live], [x.tokens[-1] for x in live]))
        for hypothesis, tokens in crossing:  # in turn, so that beams can reuse each other's start
            parts.append(self._decoder.start([tokens], bool(parts)))
            live.append(hypothesis)
        for row, hypothesis in enumerate(live):
            hypothesis.row = row
        if joining := self._admit(limits_tokens=bool(live)):
            prompts = [search.prompt.tolist() for search in joining]
            parts.append(self._decoder.start(prompts, bool(live)))
        for row, search in enumerate(joining, len(live)):
            for hypothesis in search.live:
                hypothesis.row = row
        if not parts:
            return False
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        for search in self.running:
            search.advance(logits)
        return True

    def _crossing(self) -> list[tuple[Hypothesis, list[int]]]:
        """Those whose newest token is the first beyond the border, with all their tokens."""
        if not (border := self._decoder.border):
            return []
        return [
            (hypothesis, [*search.prompt.tolist(), *hypothesis.tokens])
            for search in self.running
            for hypothesis in search.live
            if len(search.prompt) + len(hypothesis.tokens) == border + 1
        ]

    def _admit(self, limits_tokens: bool) -> list[Search]:
        first, tokens = len(self.running), 0
        while self.waiting and len(self.running) < self._size:
            if limits_tokens and tokens >= _PROMPT_TOKENS:
                break
            search = self.waiting[0]
            if search.live and self.running and not self.has_room([*self.running, search]):
                break
            if self.waiting.popleft().live:
                self.running.append(search)
                tokens += len(search.prompt)
        return self.running[first:]
