"""Continuous batching: a search joins the batch when there is room, and leaves when it ends."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from fleetx.inference.search import Logits, Search

_PROMPT_TOKENS = 2048  # that join in one step, while the running sequences wait


class Decoder(Protocol):
    """A model with its KV cache. Both calls return the next token's logits for their sequences."""

    def start(self, prompts: list[list[int]], joins: bool) -> Logits:
        """If it `joins`, these follow the last `advance`'s sequences. Else they replace all."""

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
        if live:
            parts.append(self._decoder.advance([x.row for x in live], [x.tokens[-1] for x in live]))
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
