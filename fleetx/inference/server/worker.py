"""Runs a server's requests on one thread, while other threads add them and take their results."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import first_line
from fleetx.inference.batching import Batcher, Decoder
from fleetx.inference.sampling import Sampling
from fleetx.inference.search import Hypothesis, Logits

_IDLE_SECONDS = 0.2  # between looks at the signal to stop


@dataclass(frozen=True)
class Token:
    """One step of one of a request's sequences."""

    index: int  # of the sequence
    id: int
    text: str  # what became certain with it
    log_probability: float
    alternatives: list[tuple[int, float]]  # the likeliest, if they were asked for
    finish_reason: str | None  # for the last: `stop` or `length`


@dataclass(eq=False)
class Job:
    searches: list[Sampling]
    alternatives: int
    report: Callable[[Token | Exception], None]  # is called on the worker's thread
    is_cancelled: bool = False
    _sent: dict[int, str] = field(default_factory=dict)

    def on_token(self, number: int, hypothesis: Hypothesis, log_probs: Logits) -> None:
        search, tokens, reason = self.searches[number], hypothesis.tokens, None
        if search.finished and search.finished[-1] is hypothesis:
            reason = "stop" if search.transcript.is_stopped(tokens) else "length"
        text = (search.transcript.text if reason else search.transcript.settled)(tokens)
        sent = self._sent.get(index := number * search.width + hypothesis.number, "")
        self._sent[index] = max(sent, text, key=len)
        best = (
            np.argpartition(-log_probs, self.alternatives)[: self.alternatives]
            if self.alternatives
            else ()
        )
        pairs = sorted(((int(x), float(log_probs[x])) for x in best), key=lambda pair: -pair[1])
        own = float(log_probs[tokens[-1]])
        self.report(Token(index, tokens[-1], text[len(sent) :], own, pairs, reason))


class Worker:
    def __init__(self, decoder: Decoder, size: int) -> None:
        self._decoder, self._size = decoder, size
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def submit(self, job: Job) -> None:
        for number, search in enumerate(job.searches):
            search.on_token = partial(job.on_token, number)
        self._arrivals.put(job)

    def run(self, stop: threading.Event) -> None:
        batcher, jobs = Batcher(self._decoder, self._size), list[Job]()
        while not stop.is_set():
            for job in self._arrived(waits=not jobs):
                jobs.append(job)
                batcher.waiting += job.searches
            for job in jobs:
                for search in job.searches if job.is_cancelled else ():
                    search.live = []
            try:
                batcher.step()
            except Exception as error:  # the server outlives the requests that met it
                log.error(f"a step failed: {first_line(error)}")
                for job in jobs:
                    job.report(error)
                    job.is_cancelled = True
            for job in [job for job in jobs if not any(search.live for search in job.searches)]:
                jobs.remove(job)
                job.searches.clear()  # they refer to the job, which would wait for the collector

    def _arrived(self, waits: bool) -> list[Job]:
        try:
            jobs = [self._arrivals.get(waits, _IDLE_SECONDS)]
        except queue.Empty:
            return []
        return jobs + [self._arrivals.get() for _ in range(self._arrivals.qsize())]
