"""Chooses the next tokens by sampling or beam search."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import isfinite
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fleetx.common.errors import InputError, counted
from fleetx.common.hashing import mix
from fleetx.config.generation_section import GenerationConfig
from fleetx.inference.draws import Draw, Drawn, Logits, log_softmax, within_min_p
from fleetx.inference.grammar import Grammar, Guide
from fleetx.inference.transcript import Transcript

FinishReason = Literal["stop", "length"]

NOT_FINITE = "the model's logits are not finite, so its weights have diverged or are damaged"
_FIRST_RESERVE = 1024  # new tokens, for which a search gets room in the cache when it starts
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
    guide: Guide | None = None  # while it is live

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
    on_start: Callable[[], None] | None = None  # is called when its turn has come
    grammar: Grammar | None = None
    is_open_ended: bool = False  # then `limit` gives way if the memory is too small for it
    width: int = field(init=False)  # the most that are live at once
    live: list[Hypothesis] = field(init=False)
    finished: list[Hypothesis] = field(default_factory=list)
    # The batcher keeps these.
    cached_tokens: int = field(init=False, default=0)  # of the prompt, which were not computed
    reserved: int = field(init=False)  # new tokens for which the cache has room
    decoded: int = field(init=False, default=0)  # new tokens that the cache holds

    def __post_init__(self) -> None:
        """A subclass sets `width` and `live`."""
        self.reserved = min(self.limit, _FIRST_RESERVE)

    @property
    def length(self) -> int:
        """The new tokens of each live hypothesis."""
        return len(self.live[0].tokens)

    def begin(self) -> None:
        """Before its first step. A grammar's states are large, so those who wait have none."""
        if self.on_start:
            self.on_start()
        for hypothesis in self.live:
            hypothesis.guide = self.grammar.guide() if self.grammar else None
            hypothesis.finish_reason = None if self.limit else "length"
        if not self.limit:
            self.finished, self.live = self.live, []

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
        if transcript.is_stopped:  # a stop text may cut off what a grammar would have completed
            is_open = self.config.json_schema or (hypothesis.guide and not hypothesis.guide.may_end)
            reason = "length" if is_open and token not in transcript.ends else "stop"
        place, guide = (hypothesis.row, hypothesis.number), None if reason else hypothesis.guide
        return Hypothesis(tokens, transcript, total, *place, reason, guide=guide)

    @property
    def adjusts(self) -> bool:
        """Whether `adjusted` has anything to do in this step."""
        config = self.config
        adds = config.logit_bias or config.presence_penalty or config.frequency_penalty
        forbids = self.grammar or self.length < config.min_dec_len
        return bool(adds or forbids) or config.repetition_penalty != 1

    def adjusted(self, values: Logits, hypothesis: Hypothesis) -> Logits:
        """A copy with the biases and penalties, and minus infinity for what may not come next."""
        values, config, ends = values.copy(), self.config, self.transcript.ends
        if config.logit_bias:
            tokens, biases = self._biases
            is_known = tokens < len(values)  # a tokenizer may have tokens that its model lacks
            values[tokens[is_known]] += biases[is_known]
        if (penalty := config.repetition_penalty) != 1:
            seen = np.concatenate([self.prompt, np.array(hypothesis.tokens, np.int32)])
            values[seen] *= np.where(values[seen] < 0, penalty, 1 / penalty)
        if config.presence_penalty or config.frequency_penalty:
            seen, counts = np.unique(np.array(hypothesis.tokens, np.int32), return_counts=True)
            values[seen] -= config.presence_penalty + config.frequency_penalty * counts
        if hypothesis.guide:
            hypothesis.guide.restrict(values, ends)
        elif len(hypothesis.tokens) < config.min_dec_len:
            values[ends] = -np.inf
        return values

    @cached_property
    def _biases(self) -> tuple[NDArray[np.int64], Logits]:
        given = self.config.logit_bias
        return np.array([*given], np.int64), np.array([*given.values()], np.float32)

    def follow_grammar(self, branches: bool) -> None:
        """Tells the guides the newest tokens. If it `branches`, hypotheses may share a parent."""
        try:
            for hypothesis in self.live:
                if guide := hypothesis.guide:
                    hypothesis.guide = guide.branch() if branches else guide
                    hypothesis.guide.take(hypothesis.tokens[-1])
        except InputError as error:
            self.fail(error)


class Sampling(Search):
    """With temperature, top-k, top-p and min-p, or greedy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.width = self.config.num_return_sequences
        self.live = [Hypothesis([], self.transcript, number=n) for n in range(self.width)]
        self._keys = mix(np.array([self.key], np.uint64), np.arange(self.width))

    def draws(self) -> list[Draw]:
        config = self.config
        is_greedy = config.decode_strategy == "greedy_search" or config.temperature == 0
        least, most = _TEMPERATURES
        temperature = 1.0 if is_greedy else min(max(config.temperature, least), most)
        rules = temperature, is_greedy, config.top_k, config.top_p
        keys = mix(self._keys, np.array([self.length])).tolist()
        return [self._adjusting(Draw(x.row, keys[x.number], *rules), x) for x in self.live]

    def _adjusting(self, draw: Draw, hypothesis: Hypothesis) -> Draw:
        adjusted = partial(self.adjusted, hypothesis=hypothesis)
        if (min_p := self.config.min_p) and not draw.is_greedy:
            return draw._replace(
                top_p=1.0, adjusted=lambda values: within_min_p(adjusted(values), draw, min_p)
            )
        return draw._replace(adjusted=adjusted) if self.adjusts else draw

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
        self.follow_grammar(branches=False)

    def results(self) -> list[Hypothesis]:
        return sorted([*self.finished, *self.live], key=lambda hypothesis: hypothesis.number)


class BeamSearch(Search):
    """By the rules that transformers follows with `early_stopping=False`."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if not self.live and len(self.finished) < self.config.num_return_sequences:
            found = counted(len(self.finished), "sequence")
            self.fail(InputError(f"the beam search finds only {found}; ask for fewer"))
        self.follow_grammar(branches=True)

    def results(self) -> list[Hypothesis]:
        return self.finished[: self.config.num_return_sequences]

    def _best_extensions(self, logits: Logits, count: int) -> list[Hypothesis]:
        extensions = []
        for hypothesis in self.live:
            values = self.adjusted(log_softmax(logits[hypothesis.row]), hypothesis)
            best = np.argpartition(-values, min(count, len(values)) - 1)[:count]
            allowed = np.sort(best[values[best] > -np.inf]).tolist()
            extensions += [(hypothesis, token, float(values[token])) for token in allowed]
        extensions.sort(key=lambda extension: -(extension[0].log_probability + extension[2]))
        return [self.extended(*extension) for extension in extensions[:count]]
