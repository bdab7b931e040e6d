"""Chooses the next tokens by sampling or beam search.

Batching is continuous: a search joins the batch when there is room, and leaves when it ends.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from math import isfinite
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError
from fleetx.common.hashing import mix
from fleetx.config.schema import GenerationConfig
from fleetx.inference.draws import Draw, Drawn, Logits, Results, log_softmax
from fleetx.inference.transcript import Transcript

FinishReason = Literal["stop", "length"]

NOT_FINITE = "the model's logits are not finite, so its weights have diverged or are damaged"
_PROMPT_TOKENS = 2048  # that join in one step, while the running sequences wait
_LEAST_TWINS = 4  # rows saved; a pass whose shape has changed cannot be replayed
_TEMPERATURES = 1e-30, 1e30  # beyond which nothing changes


@dataclass
class Hypothesis:
    tokens: list[int]  # the new ones
    transcript: Transcript
    log_probability: float = 0.0
    row: int = 0  # its place in the decoder's latest batch
    number: int = 0  # which of its prompt's samples it is
    finish_reason: FinishReason | None = None
    drawn: tuple[Drawn, ...] = ()  # for each token, unless a beam search found it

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
    # Sampling tells it each longer hypothesis, and the means to get the step's logits.
    on_token: Callable[[Hypothesis, Callable[[], Logits]], None] | None = None
    width: int = field(init=False)  # the most that are live at once
    live: list[Hypothesis] = field(init=False)
    finished: list[Hypothesis] = field(default_factory=list)

    @abstractmethod
    def __post_init__(self) -> None:
        """Sets `width` and `live`."""

    def draws(self) -> list[Draw]:
        """What `extend` wants to have drawn."""
        return []

    def fail(self, error: Exception) -> None:
        self.live = []
        if not self.on_failure:
            raise error
        self.on_failure(error)

    @abstractmethod
    def extend(self, drawn: list[Drawn], logits: Callable[[], Logits]) -> None:
        """Replaces `live` by longer hypotheses. Whole logits cost a copy or a collective."""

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

    def draws(self) -> list[Draw]:
        config, position = self.config, len(self.live[0].tokens)
        is_greedy = config.decode_strategy == "greedy_search" or config.temperature == 0
        least, most = _TEMPERATURES
        temperature = 1.0 if is_greedy else min(max(config.temperature, least), most)
        rules = temperature, is_greedy, config.top_k, config.top_p
        has_penalty = config.repetition_penalty != 1 or position < config.min_dec_len
        keys = mix(self._keys, np.array([position])).tolist()
        return [
            Draw(
                hypothesis.row,
                keys[hypothesis.number],
                *rules,
                partial(self.penalised, hypothesis=hypothesis) if has_penalty else None,
            )
            for hypothesis in self.live
        ]

    def extend(self, drawn: list[Drawn], logits: Callable[[], Logits]) -> None:
        if not all(isfinite(own.log_probability) for own in drawn):
            self.fail(InputError(NOT_FINITE))
            return
        longer: list[Hypothesis] = []
        for shorter, own in zip(self.live, drawn, strict=True):
            hypothesis = self.extended(shorter, own.token, own.log_probability)
            hypothesis.drawn = (*shorter.drawn, own)
            (self.finished if hypothesis.finish_reason else longer).append(hypothesis)
            if self.on_token:
                self.on_token(hypothesis, logits)
        self.live = longer

    def results(self) -> list[Hypothesis]:
        return sorted([*self.finished, *self.live], key=lambda hypothesis: hypothesis.number)


class BeamSearch(Search):
    """By the rules that transformers follows with `early_stopping=False`."""

    def __post_init__(self) -> None:
        self.width, self.live = self.config.num_beams or 1, [Hypothesis([], self.transcript)]

    def extend(self, drawn: list[Drawn], logits: Callable[[], Logits]) -> None:
        if not all(np.isfinite(logits()[hypothesis.row].max()) for hypothesis in self.live):
            self.fail(InputError(NOT_FINITE))
            return
        # Even if each beam ends in every way that it can, this leaves enough that go on.
        endings = len(self.transcript.ends) + len(self.config.stop)
        ranked = self._best_extensions(logits(), (1 + endings) * self.width)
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


class Decoder(Protocol):
    """A model with its KV cache, and with a row of the next token's logits for each sequence."""

    # A sequence that grows beyond so many tokens must start again, since all its states change.
    border: int | None

    def start(self, prompts: list[list[int]], joins: bool) -> None:
        """If it `joins`, these follow the present sequences. Else they replace all."""

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """Sequence i is now the former `parents[i]`, followed by `tokens[i]`. The others end."""

    def logits(self) -> Logits: ...

    def draw(self, draws: Sequence[Draw]) -> Results:
        """As `reference_draws` does from those logits."""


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
        live = [hypothesis for search in self.running for hypothesis in search.live]
        if crossing := self._crossing():
            again = {id(hypothesis) for hypothesis, _ in crossing}
            live = [hypothesis for hypothesis in live if id(hypothesis) not in again]
        rows = self._advance(live) if live else 0
        for hypothesis, tokens in crossing:  # in turn, so that beams can reuse each other's start
            self._decoder.start([tokens], joins=rows > 0)
            hypothesis.row, rows = rows, rows + 1
        if joining := self._admit(limits_tokens=rows > 0):
            self._decoder.start([search.prompt.tolist() for search in joining], joins=rows > 0)
        for row, search in enumerate(joining, rows):
            for hypothesis in search.live:
                hypothesis.row = row
        self._extend()
        return bool(self.running)

    def _advance(self, live: list[Hypothesis]) -> int:
        """Returns the number of rows. A prompt's samples share one for as long as they agree."""
        steps = [(hypothesis.row, hypothesis.tokens[-1]) for hypothesis in live]
        distinct = {step: row for row, step in enumerate(dict.fromkeys(steps))}
        rows: Sequence[int] = range(len(steps))
        if len(steps) - len(distinct) >= _LEAST_TWINS:
            rows, steps = [distinct[step] for step in steps], [*distinct]
        self._decoder.advance([parent for parent, _ in steps], [token for _, token in steps])
        for hypothesis, row in zip(live, rows, strict=True):
            hypothesis.row = row
        return len(steps)

    def _extend(self) -> None:
        wanted = [search.draws() for search in self.running]
        draws, logits = [draw for own in wanted for draw in own], cache(self._decoder.logits)
        results = iter(self._decoder.draw(draws).tolist() if draws else ())
        for search, own in zip(self.running, wanted, strict=True):
            drawn = [Drawn(int(token), *numbers) for token, *numbers in islice(results, len(own))]
            if search.live:  # the failure of another may have stopped it
                search.extend(drawn, logits)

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
