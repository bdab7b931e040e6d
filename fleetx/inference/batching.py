"""Continuous batching: a search joins the batch when there is room, and leaves when it ends."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Protocol

from fleetx.inference.draws import Draw, Drawn, Logits, Results
from fleetx.inference.search import Hypothesis, Search

_PROMPT_TOKENS = 2048  # that join in one step, while the running sequences wait
_LEAST_TWINS = 4  # rows saved; a pass whose shape has changed cannot be replayed


class Decoder(Protocol):
    """A model with its KV cache, and with a row of the next token's logits for each sequence."""

    # A sequence that grows beyond so many tokens must start again, since all its states change.
    border: int | None

    def start(self, prompts: list[list[int]], joins: bool) -> list[int] | None:
        """If it `joins`, these follow the present sequences. Else they replace all.

        It may return how many tokens of each it did not have to compute.
        """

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
        """Gives each running search a token, and returns whether there was any."""
        self.running = [search for search in self.running if search.live]
        self._reserve()
        rows = self._advance()
        if joining := self._admit(limits_tokens=rows > 0):
            prompts = [search.prompt.tolist() for search in joining]
            cached = self._decoder.start(prompts, joins=rows > 0) or [0] * len(prompts)
            for number, search in enumerate(joining):
                search.cached_tokens = search.cached_tokens if search.length else cached[number]
                for hypothesis in search.live:
                    hypothesis.row = rows + number
        self._extend()
        return bool(self.running)

    def _reserve(self) -> None:
        """Long searches get more room as they grow. If it runs out, the youngest pause.

        Those later decode their tokens again, since a prefill would give other last bits.
        """
        growing = [x for x in self.running if x.length + 1 >= x.reserved and x.reserved < x.limit]
        for search in growing:
            before, search.reserved = search.reserved, min(search.limit, search.reserved * 3 // 2)
            if search.is_open_ended and not self.has_room([search]):
                search.limit = search.reserved = before
        while growing and len(self.running) > 1 and not self.has_room(self.running):
            self.waiting.appendleft(self.running.pop())

    def _advance(self) -> int:
        """Returns the number of rows."""
        going, crossing = list[Search](), list[Search]()
        for search in self.running:
            search.decoded += 1
            is_beyond = len(search.prompt) + search.decoded - 1 == self._decoder.border
            (crossing if is_beyond else going).append(search)
        steps = [(x, x.tokens[search.decoded - 1]) for search in going for x in search.live]
        rows = self._decode(steps) if steps else 0
        for search in crossing:
            for hypothesis in search.live:  # in turn, so that beams can reuse each other's start
                tokens = [*search.prompt.tolist(), *hypothesis.tokens[: search.decoded]]
                self._decoder.start([tokens], joins=rows > 0)
                hypothesis.row, rows = rows, rows + 1
        return rows

    def _decode(self, live: list[tuple[Hypothesis, int]]) -> int:
        """Each with its next token. A prompt's samples share a row for as long as they agree."""
        steps = [(hypothesis.row, token) for hypothesis, token in live]
        distinct = {step: row for row, step in enumerate(dict.fromkeys(steps))}
        rows: Sequence[int] = range(len(steps))
        if len(steps) - len(distinct) >= _LEAST_TWINS:
            rows, steps = [distinct[step] for step in steps], [*distinct]
        self._decoder.advance([parent for parent, _ in steps], [token for _, token in steps])
        for (hypothesis, _), row in zip(live, rows, strict=True):
            hypothesis.row = row
        return len(steps)

    def _extend(self) -> None:
        ready = [x for x in self.running if x.live and x.decoded == x.length]
        wanted = [search.draws() for search in ready]
        draws, logits = [draw for own in wanted for draw in own], cache(self._decoder.logits)
        results = iter(self._decoder.draw(draws).tolist() if draws else ())
        for search, own in zip(ready, wanted, strict=True):
            drawn = [Drawn(int(token), *numbers) for token, *numbers in islice(results, len(own))]
            if search.live:  # the failure of another may have stopped it
                search.extend(drawn, logits)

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
                tokens, search.decoded = tokens + len(search.prompt), 0
                if not search.length:
                    search.begin()
        self.running[first:] = [search for search in self.running[first:] if search.live]
        return self.running[first:]
