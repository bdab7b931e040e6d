"""Which slots of a KV cache are in use. A slot holds one token's keys and values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetx.common.arithmetic import shared_length

Slots = NDArray[np.int64]

_MOST_PROMPTS = 64  # each new prompt is compared with all that are kept
_LEAST_SPARE = 256


class _Kept(NamedTuple):
    tokens: NDArray[np.int64]
    slots: Slots


class SlotPool:
    """Beams and prompts share slots, so none has an owner. When the free ones run out, all become
    free again that neither a live sequence nor a kept prompt names."""

    def __init__(self, most_kept: int) -> None:
        self.capacity, self._most_kept = 0, most_kept
        self._free: Slots = np.empty(0, np.int64)
        self._kept: list[_Kept] = []  # the latest last

    def take(self, count: int, in_use: list[Slots]) -> Slots:
        """It may raise `capacity`."""
        if count > len(self._free):
            is_used = np.zeros(self.capacity, bool)
            for slots in (*in_use, *(kept.slots for kept in self._kept)):
                is_used[slots] = True
            needed = int(is_used.sum()) + count
            if needed + needed // 8 > self.capacity:  # else it would sweep in every step
                self.capacity = needed + max(needed // 2, _LEAST_SPARE)
            more = np.arange(len(is_used), self.capacity)
            self._free = np.concatenate([np.flatnonzero(~is_used), more])
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def known_start(self, prompt: NDArray[np.int64]) -> Slots:
        """The slots of its longest kept beginning. The last token is left to give the logits."""
        starts = (kept.slots[: shared_length(kept.tokens, prompt[:-1])] for kept in self._kept)
        return max(starts, key=len, default=self._free[:0])

    def forget_prompts(self) -> None:
        self._kept = []

    def keep(self, prompt: NDArray[np.int64], slots: Slots) -> None:
        """It replaces the prompts that it continues, and pushes out the oldest."""
        new = _Kept(prompt[: self._most_kept], slots[: self._most_kept])
        others = [x for x in self._kept if shared_length(x.tokens, prompt) < len(x.tokens)]
        self._kept = [*others, new][-_MOST_PROMPTS:]
        while sum(len(kept.tokens) for kept in self._kept) > self._most_kept:
            del self._kept[0]
