"""Runs a server's requests on one thread, while other threads add them and take their results."""

import queue
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import InputError, first_line
from fleetx.inference.batching import Batcher
from fleetx.inference.draws import Drawn, Logits
from fleetx.inference.engine import InferenceEngine
from fleetx.inference.scoring import TokenScore
from fleetx.inference.search import NOT_FINITE, FinishReason, Hypothesis, Search

_IDLE_SECONDS = 0.2  # between looks at the signal to stop
_CACHE_SHARE = 1 / 3  # of the spare memory, since a cache has slack and is copied when it grows
_LEAST_LOG_PROBABILITY = -9999.0  # as OpenAI's, since JSON has no infinity


@dataclass(frozen=True)
class Token:
    """One step of one of a request's sequences."""

    index: int  # of the sequence
    id: int
    start: int  # of its own characters in the sequence's text
    text: str  # what became certain with it
    log_probability: float | None  # a prompt's first token has none
    alternatives: list[tuple[int, float]]  # the likeliest, if they were asked for
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Echo:
    """A sequence's prompt, before its first new token."""

    index: int
    scores: list[TokenScore]  # of all its tokens but the first, if they were asked for
    finish_reason: FinishReason | None  # if no new token is wanted


@dataclass(eq=False)
class Job:
    searches: list[Search]
    alternatives: int | None  # None for no log-probabilities at all
    echoes: bool
    report: Callable[[Token | Echo | Exception], None]  # is called on the worker's thread
    _sent: Counter[int] = field(default_factory=Counter)  # characters of each sequence

    def on_start(self, number: int, engine: InferenceEngine) -> None:
        search, scores = self.searches[number], []
        if self.echoes and self.alternatives is not None:
            try:
                scores = [*map(_finite, engine.prompt_scores(search.prompt, self.alternatives))]
            except InputError as error:
                return search.fail(error)
        if self.echoes or not search.limit:
            for index in range(number * search.width, (number + 1) * search.width):
                self.report(Echo(index, scores, None if search.limit else "length"))

    def on_token(
        self, first_index: int, hypothesis: Hypothesis, logits: Callable[[], Logits]
    ) -> None:
        index, drawn = first_index + hypothesis.number, hypothesis.drawn[-1]
        text, self._sent[index] = hypothesis.text[self._sent[index] :], len(hypothesis.text)
        pairs = self._likeliest(logits()[hypothesis.row], drawn) if self.alternatives else []
        start, reason = hypothesis.transcript.token_start, hypothesis.finish_reason
        value = max(drawn.log_probability, _LEAST_LOG_PROBABILITY)
        self.report(Token(index, drawn.token, start, text, value, pairs, reason))

    def _likeliest(self, logits: Logits, drawn: Drawn) -> list[tuple[int, float]]:
        count = min(self.alternatives or 0, len(logits))
        best = np.argpartition(-logits, count - 1)[:count]
        values = logits[best].astype(np.float64) - logits[drawn.token] + drawn.log_probability
        pairs = zip(best.tolist(), values.clip(_LEAST_LOG_PROBABILITY, 0).tolist(), strict=True)
        return sorted(pairs, key=lambda pair: -pair[1])

    def on_failure(self, error: Exception) -> None:
        if self.searches:
            self.stop()
            log.error(f"a request failed: {first_line(error)}")
            self.report(error)

    def stop(self) -> None:
        for search in self.searches:
            search.live = []
        self.searches = []  # they refer to the job, which would wait for the collector


def _finite(score: TokenScore) -> TokenScore:
    others = [(token, max(x, _LEAST_LOG_PROBABILITY)) for token, x in score.alternatives]
    return TokenScore(max(score.log_probability, _LEAST_LOG_PROBABILITY), others)


class Worker:
    def __init__(self, engine: InferenceEngine, size: int) -> None:
        self._engine, self._decoder = engine, engine.decoder
        self._batcher, room = Batcher(self._decoder, size), _CACHE_SHARE * engine.spare_bytes()
        self._batcher.has_room = lambda searches: self._decoder.cache.most_bytes(searches) <= room
        # A SimpleQueue can miss its timeout after a signal, and then waits for ever.
        self._orders: queue.Queue[Callable[[], None]] = queue.Queue()  # from other threads
        self.fault = self._trial()  # why the model can answer no request at all

    def submit(self, job: Job) -> None:
        for number, search in enumerate(job.searches):
            search.on_token = partial(job.on_token, number * search.width)
            search.on_start = partial(job.on_start, number, self._engine)
            search.on_failure = job.on_failure
        self._orders.put(partial(self._batcher.waiting.extend, job.searches))

    def end(self, job: Job) -> None:
        """Frees its places, if it is still running."""
        self._orders.put(job.stop)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(queue.Empty):
                while True:
                    is_idle = not (self._batcher.waiting or self._batcher.running)
                    self._orders.get(is_idle, _IDLE_SECONDS)()
            self._step()

    def _step(self) -> None:
        try:
            if self._batcher.step():
                self.fault = None
        except Exception as error:  # the cache is in doubt, but the requests that wait can go on
            self._decoder.clear()
            self.fault = self._trial()
            for failed in self._batcher.running:
                if failed.live:
                    failed.fail(error)

    def _trial(self) -> str | None:
        """What goes wrong with each of a few prompts of one token. It ends all sequences."""
        size = self._engine.tokenizer.vocab_size
        try:
            self._decoder.start([[size * part // 4] for part in range(4)], joins=False)
            logits = self._decoder.logits()
        except Exception as error:
            return first_line(error)
        return None if np.isfinite(logits.max(1)).any() else NOT_FINITE
