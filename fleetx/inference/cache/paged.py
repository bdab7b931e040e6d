"""The cache on a CPU, whose kernels find each token through a table."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx import ops
from fleetx.common.arithmetic import shared_length
from fleetx.inference.cache import Cache
from fleetx.inference.search import Search
from fleetx.nn.context import Mixer
from fleetx.ops.runtime import native

Numbers = NDArray[np.int64]

_TABLE_STEP = 128  # columns; a pass can be replayed for as long as the table keeps its shape
_PASS_TOKENS = 1024  # of a prefill, which bounds its activations
_MOST_PROMPTS = 64  # each new prompt is compared with all that are kept
_LEAST_SPARE = 256  # slots
_STEPS_AHEAD = 16  # for which sequences that branch get room, since growing ends a replay
_LEAST_SHARED = 8  # tokens, for which a prompt is worth dividing


class _Piece(NamedTuple):
    """What one pass computes of a prompt."""

    slots: Numbers  # up to its end
    tokens: Numbers
    prompt_length: int


class PagedCache(Cache):
    """Each token takes any free slot, and a table lists each sequence's slots.

    So sequences that branch share their past, and nothing moves when one joins or ends. Only
    prompts are kept for later: a prefill gives the same bits wherever it starts, but other last
    bits than decoding does.
    """

    def __init__(self, cached_tokens: int, border: int | None = None) -> None:
        """`border` is the `Decoder`'s."""
        self.pool, self._border = SlotPool(cached_tokens, border), border
        self._stores: dict[str, Tensor] = {}  # [slots, *state_shape] for each mixer
        self._sequences: list[Numbers] = []
        self._replay: ops.Replay | None = None  # on the present stores

    def prefills(self, prompts: list[list[int]], joins: bool) -> Iterator[tuple[Numbers, Numbers]]:
        """Each pass is one row. What prompts have in common is computed for the first of them."""
        self._sequences = self._sequences if joins else []
        first, arrays = len(self._sequences), [np.array(prompt, np.int64) for prompt in prompts]
        self._sequences += map(self.pool.known_start, arrays)
        pieces, room = [], _PASS_TOKENS  # of the next pass
        for number, (done, *stops) in enumerate(self._share_slots(arrays, first)):
            prompt, slots = arrays[number], self._sequences[first + number]
            while done < len(prompt):
                tokens = prompt[done : min(stop for stop in stops if stop > done)][:room]
                done, room = done + len(tokens), room - len(tokens)
                pieces.append(_Piece(slots[:done], tokens, len(prompt)))
                if not room:
                    yield self._prefill(pieces)
                    pieces, room = [], _PASS_TOKENS
        if pieces:
            yield self._prefill(pieces)
        for prompt, slots in zip(arrays, self._sequences[first:], strict=True):
            self.pool.keep(prompt, slots)

    def extend(self, parents: list[int], tokens: list[int]) -> Numbers:
        soon = _STEPS_AHEAD * max(0, len(parents) - len(self._sequences))
        self._sequences = [self._sequences[parent] for parent in parents]
        for row, slot in enumerate(self._take(len(parents), soon)[:, None]):
            self._add_slots(row, slot)
        self._pages = _pages(self._sequences)
        self._positions = self._lasts = self._pages.lengths[:, None] - 1
        return np.array(tokens, np.int64)[:, None]

    def mix(self, mixer: Mixer, x: Any) -> Tensor:
        if (name := mixer.layer_name) not in self._stores:
            self._stores[name] = native.empty(self.pool.capacity, *mixer.state_shape)
        return mixer.mix_paged(x, self._stores[name], self._pages)

    def most_bytes(self, searches: Sequence[Search]) -> int:
        each = sum(math.prod(x.shape[1:]) * x.element_size() for x in self._stores.values())
        return each * sum(map(self._most_slots, searches))

    def run(self, step: Callable[[Tensor], Tensor], x: Tensor, weights: list[Tensor]) -> Tensor:
        self._replay = self._replay or ops.Replay(step, [*weights, *self._stores.values()])
        # These are all that it gives to kernels and that changes between passes of one shape.
        return self._replay(x, self._pages.table, self._pages.lengths, self._positions)

    def forget_prompts(self) -> None:
        self.pool.kept = []

    def _share_slots(self, prompts: list[Numbers], first: int) -> list[list[int]]:
        """Gives all slots to the sequences from `first` on, which have those of a kept beginning.

        For each, it returns where its own tokens start, and then where its pieces end. One ends
        where another prompt branches off, since a mask would not hide a later token's NaN.
        """
        borders: list[list[int]] = []
        for number, prompt in enumerate(prompts):
            row, earlier = first + number, range(number)[-_MOST_PROMPTS:]
            alike = (n for n in earlier if self.pool.are_alike(len(prompts[n]), len(prompt)))
            lengths = {n: shared_length(prompts[n], prompt[:-1]) for n in alike}
            if (shared := max(lengths.values(), default=0)) >= len(
                self._sequences[row]
            ) + _LEAST_SHARED:
                source = next(n for n, length in lengths.items() if length == shared)
                self._sequences[row] = self._sequences[first + source][:shared]
                borders[source].append(shared)
            borders.append([done := len(self._sequences[row]), len(prompt)])
            self._add_slots(row, self._take(len(prompt) - done))
        return borders

    def _most_slots(self, search: Search) -> int:
        """Its sequences share their prompt, unless they grow past the border."""
        prompt = len(search.prompt)
        crosses = self._border and prompt <= self._border < prompt + search.limit
        return prompt * (search.width if crosses else 1) + search.width * search.limit

    def _prefill(self, pieces: list[_Piece]) -> tuple[Numbers, Numbers]:
        slots, tokens, lengths = zip(*pieces, strict=True)
        self._pages = _pages(slots, starts := np.cumsum([0, *map(len, tokens)]))
        spans = zip(self._pages.lengths, tokens, strict=True)
        self._positions = np.concatenate([np.arange(n - len(new), n) for n, new in spans])[None]
        self._lasts = np.repeat(lengths, np.diff(starts))[None] - 1
        return np.concatenate(tokens)[None], starts[1:][self._pages.lengths == lengths] - 1

    def _add_slots(self, row: int, slots: Numbers) -> None:
        self._sequences[row] = np.concatenate([self._sequences[row], slots])

    def _take(self, count: int, soon: int = 0) -> Numbers:
        before, slots = self.pool.capacity, self.pool.take(count, self._sequences, soon)
        if self.pool.capacity > before:
            self._replay = None
            for name, store in self._stores.items():
                self._stores[name] = native.empty(self.pool.capacity, *store.shape[1:])
                paddle.assign(store, self._stores[name][:before])
        return slots


def _pages(sequences: Sequence[Numbers], starts: Numbers | None = None) -> ops.Pages:
    lengths = np.array([len(slots) for slots in sequences], np.int64)
    table = np.empty((len(sequences), -(-lengths.max() // _TABLE_STEP) * _TABLE_STEP), np.int64)
    for row, slots in zip(table, sequences, strict=True):
        # The reference reads the padding too, so that must name a slot that was written.
        row[: len(slots)], row[len(slots) :] = slots, slots[0]
    return ops.Pages(table, lengths, starts)


class _Kept(NamedTuple):
    tokens: Numbers
    slots: Numbers
    length: int  # of the whole prompt


class SlotPool:
    """Beams and prompts share slots, so none has an owner. When the free ones run out, all become
    free again that neither a live sequence nor a kept prompt names."""

    def __init__(self, most_kept: int, border: int | None = None) -> None:
        self.capacity, self._most_kept, self._border = 0, most_kept, border or math.inf
        self._free: Numbers = np.empty(0, np.int64)
        self.kept: list[_Kept] = []  # the latest last

    def take(self, count: int, in_use: list[Numbers], soon: int = 0) -> Numbers:
        """It may raise `capacity`, also for those that will `soon` be taken."""
        if count + soon > len(self._free):
            is_used = np.zeros(self.capacity, bool)
            for slots in (*in_use, *(kept.slots for kept in self.kept)):
                is_used[slots] = True
            needed = int(is_used.sum()) + count + soon
            if needed + needed // 8 > self.capacity:  # else it would sweep in every step
                self.capacity = needed + max(needed // 2, _LEAST_SPARE)
            more = np.arange(len(is_used), self.capacity)
            self._free = np.concatenate([np.flatnonzero(~is_used), more])
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def are_alike(self, first: int, second: int) -> bool:
        """Whether prompts of these lengths have the same states: not across the border."""
        return (first > self._border) == (second > self._border)

    def known_start(self, prompt: Numbers) -> Numbers:
        """The slots of its longest kept beginning. The last token is left to give the logits."""
        alike = (kept for kept in self.kept if self.are_alike(kept.length, len(prompt)))
        starts = (kept.slots[: shared_length(kept.tokens, prompt[:-1])] for kept in alike)
        return max(starts, key=len, default=self._free[:0])

    def keep(self, prompt: Numbers, slots: Numbers) -> None:
        """It replaces the prompts that it continues, and pushes out the oldest."""
        new = _Kept(prompt[: self._most_kept], slots[: self._most_kept], len(prompt))
        others = [
            x
            for x in self.kept
            if not self.are_alike(x.length, new.length)
            or shared_length(x.tokens, prompt) < len(x.tokens)
        ]
        self.kept = [*others, new][-_MOST_PROMPTS:]
        while sum(len(kept.tokens) for kept in self.kept) > self._most_kept:
            del self.kept[0]
