"""Which places of the paged cache's stores are in use: by tokens, and by sequences' states."""

from collections.abc import Iterable, Sequence
from itertools import count, islice

import numpy as np

from fleetx import ops
from fleetx.ops.tree import Numbers

_LEAST_SPARE = 256  # slots


class TokenSlots:
    """Beams and prompts share slots, so none has an owner. When the free ones run out, all become
    free again that neither a live sequence nor a kept prompt names."""

    def __init__(self) -> None:
        self.capacity = 0
        self._free: Numbers = np.empty(0, np.int64)

    def take(self, count: int, in_use: Iterable[Numbers], soon: int = 0) -> Numbers:
        """It may raise `capacity`, also for those that will `soon` be taken."""
        if count + soon > len(self._free):
            is_used = np.zeros(self.capacity, bool)
            for slots in in_use:
                is_used[slots] = True
            needed = int(is_used.sum()) + count + soon
            if needed + needed // 8 > self.capacity:  # else it would sweep in every step
                self.capacity = needed + max(needed // 2, _LEAST_SPARE)
            more = np.arange(len(is_used), self.capacity)
            self._free = np.concatenate([np.flatnonzero(~is_used), more])
        taken, self._free = self._free[:count], self._free[count:]
        return taken


class StateSlots:
    """Each live sequence has a slot for its recurrent states, and so has each snapshot.

    No state is ever copied. To branch, a segment reads one slot and writes another. A token's slot
    stands for all that leads up to that token, so it also names the state after it.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self._live: list[int] = []
        self._snapshots: dict[int, int] = {}  # by the slot of the token before
        self._after: dict[int, int] = {}  # the same for all states of the latest prefill

    def start(self, first: int, sequences: Sequence[tuple[Numbers, int]], kept: set[int]) -> None:
        """These follow the `first` live ones. Each has its tokens' slots, and how many of those an
        earlier one computes or were kept. There are to be snapshots after the `kept` tokens."""
        inherited = [int(slots[done - 1]) if done else None for slots, done in sequences]
        needed = kept.union(inherited)
        self._snapshots = {x: slot for x, slot in self._snapshots.items() if x in needed}
        del self._live[first:]
        self._live += self._take(len(sequences))
        missing = sorted(kept - self._snapshots.keys())
        self._snapshots.update(zip(missing, self._take(len(missing)), strict=True))
        own = self._live[first:]
        # Where prompts branch off, the state waits in the slot of the last that starts from it.
        forks = {x: slot for x, slot in zip(inherited, own, strict=True) if x is not None}
        self._after = forks | self._snapshots

    def of_pieces(self, pieces: Sequence[tuple[int, Numbers]], starts: Numbers) -> ops.Carry:
        """For a pass of that prefill. Each has its sequence's row, and the slots up to its end."""
        sources, targets = [], []
        for (row, slots), new in zip(pieces, np.diff(starts), strict=True):
            own, done = self._live[row], len(slots) - new
            sources.append(self._after.get(int(slots[done - 1]), own) if done else -1)
            targets.append(self._after.get(int(slots[-1]), own))
        return ops.Carry(starts, np.array(sources, np.int64), np.array(targets, np.int64))

    def extend(self, parents: list[int]) -> ops.Carry:
        """A parent's last child takes over its slot, once the others have read it."""
        self._live = sources = [self._live[parent] for parent in parents]
        heirs = {slot: row for row, slot in enumerate(sources)}
        if len(heirs) < len(sources):
            free = iter(self._take(len(sources) - len(heirs)))
            self._live = [x if heirs[x] == row else next(free) for row, x in enumerate(sources)]
        starts = np.arange(len(parents) + 1)
        return ops.Carry(starts, np.array(sources, np.int64), np.array(self._live, np.int64))

    def _take(self, number: int) -> list[int]:
        """The lowest, since memory that was never written costs nothing."""
        used = {*self._live, *self._snapshots.values()}
        taken = [*islice((slot for slot in count() if slot not in used), number)]
        if taken and taken[-1] >= self.capacity:
            self.capacity = max(taken[-1] + 1, self.capacity * 3 // 2)
        return taken
