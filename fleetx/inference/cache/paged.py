"""The cache on a CPU, whose kernels find each token and each sequence's state through a table."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.arithmetic import shared_length
from fleetx.inference.cache import Cache
from fleetx.inference.cache.kept import MOST_PROMPTS, KeptPrompts, NewPrompt, Snapshots
from fleetx.inference.cache.slots import StateSlots, TokenSlots
from fleetx.inference.search import Search
from fleetx.nn.context import Mixer, RecurrentMixer
from fleetx.ops.runtime import native
from fleetx.ops.tree import Numbers

_TABLE_STEP = 128  # columns; a pass can be replayed for as long as the table keeps its shape
_PASS_TOKENS = 1024  # of a prefill, which bounds its activations
_STEPS_AHEAD = 16  # for which sequences that branch get room, since growing ends a replay
_LEAST_SHARED = 8  # tokens, for which a prompt is worth dividing


class _Piece(NamedTuple):
    """What one pass computes of a prompt."""

    row: int
    slots: Numbers  # up to its end
    tokens: Numbers
    prompt_length: int


class PagedCache(Cache):
    """Each token takes any free slot, and a table lists each sequence's slots.

    So sequences that branch share their past, and nothing moves when one joins or ends. Only
    prompts are kept for later: a prefill gives the same bits wherever it starts, but other last
    bits than decoding does.
    """

    def __init__(
        self, cached_tokens: int, border: int | None = None, is_recurrent: bool = False
    ) -> None:
        """`border` is the `Decoder`'s. `is_recurrent` tells of all stages, whose passes agree."""
        self._border, self._is_recurrent = border, is_recurrent
        self.kept = (Snapshots if is_recurrent else KeptPrompts)(cached_tokens, border)
        self.token_slots, self.state_slots = TokenSlots(), StateSlots()
        self._stores: dict[str, Tensor] = {}  # [token slots, *state_shape] for each mixer
        self._states: dict[str, list[Tensor]] = {}  # [state slots, *shape] for each recurrent one
        self._sequences: list[Numbers] = []
        self._replay: ops.Replay | None = None  # on the present stores

    def prefills(self, prompts: list[list[int]], joins: bool) -> Iterator[tuple[Numbers, Numbers]]:
        """Each pass is one row. What prompts have in common is computed for the first of them."""
        self._sequences = self._sequences if joins else []
        first, arrays = len(self._sequences), [np.array(prompt, np.int64) for prompt in prompts]
        self._sequences += map(self.kept.known_start, arrays)
        known = [len(slots) for slots in self._sequences[first:]]
        self.reused = own_starts = self._share_slots(arrays, first)
        sequences = [*zip(self._sequences[first:], own_starts, strict=True)]
        kept = self.kept.after(map(NewPrompt, arrays, self._sequences[first:], known))
        self.kept.entries = [entry for entry in self.kept.entries if entry in kept]
        # A piece ends where a prompt branches off, since a mask would not hide a later token's NaN.
        cuts = {int(slots[done - 1]) for slots, done in sequences if done}
        if self._is_recurrent:
            snapshots = {int(entry.slots[-1]) for entry in kept}
            self.state_slots.start(first, sequences, snapshots)
            self._grow_states()
            cuts |= snapshots
        rows = zip(range(first, len(self._sequences)), arrays, own_starts, strict=True)
        yield from map(self._prefill, self._passes(rows, [*cuts]))
        self.kept.entries = kept  # only now, since a pass may be interrupted

    def extend(self, parents: list[int], tokens: list[int]) -> Numbers:
        soon = _STEPS_AHEAD * max(0, len(parents) - len(self._sequences))
        self._sequences = [self._sequences[parent] for parent in parents]
        for row, slot in enumerate(self._take(len(parents), soon)[:, None]):
            self._add_slots(row, slot)
        self._pages = _pages(self._sequences)
        self._positions = self._lasts = self._pages.lengths[:, None] - 1
        if self._is_recurrent:
            self._carry = self.state_slots.extend(parents)
            self._grow_states()
        return np.array(tokens, np.int64)[:, None]

    def mix(self, mixer: Mixer, x: Any) -> Tensor:
        if (name := mixer.layer_name) not in self._stores:
            self._stores[name] = native.empty(self.token_slots.capacity, *mixer.state_shape)
        return mixer.mix_paged(x, self._stores[name], self._pages)

    def recur(self, mixer: RecurrentMixer, x: Any) -> Tensor:
        if (name := mixer.layer_name) not in self._states:
            slots = self.state_slots.capacity
            self._states[name] = [native.empty(slots, *shape) for shape in mixer.state_shapes]
        return mixer.mix_from_slots(x, self._states[name], self._carry)

    def narrow_to(self, places: Numbers) -> bool:
        table, _, starts = self._pages
        assert starts is not None
        self._positions = self._positions[0, places, None]
        self._lasts = self._lasts[0, places, None]
        rows = starts.searchsorted(places, "right") - 1
        self._pages = ops.Pages(table[rows], self._positions[:, 0] + 1)
        return True

    def most_bytes(self, searches: Sequence[Search]) -> int:
        tokens, states = sum(map(self._most_slots, searches)), sum(x.width for x in searches)
        of_token, of_state = self._stores.values(), chain(*self._states.values())
        return tokens * _slot_bytes(of_token) + states * _slot_bytes(of_state)

    def run(self, step: Callable[[Tensor], Tensor], x: Tensor, weights: list[Tensor]) -> Tensor:
        if not self._replay:
            stores = chain(self._stores.values(), *self._states.values())
            self._replay = ops.Replay(step, [*weights, *stores])
        # These are all that it gives to kernels and that changes between passes of one shape.
        carry = self._carry if self._is_recurrent else ()
        return self._replay(x, self._pages.table, self._pages.lengths, self._positions, *carry)

    def forget_prompts(self) -> None:
        self.kept.entries = []

    def _share_slots(self, prompts: list[Numbers], first: int) -> list[int]:
        """Gives all slots to the sequences from `first` on, which have those of a kept beginning.

        For each, it returns where its own tokens start. Its last token is shared with no other,
        since that gives its logits and its own state.
        """
        starts: list[int] = []
        for number, prompt in enumerate(prompts):
            row, earlier = first + number, range(number)[-MOST_PROMPTS:]
            alike = (n for n in earlier if self.kept.are_alike(len(prompts[n]), len(prompt)))
            lengths = {n: shared_length(prompts[n][:-1], prompt[:-1]) for n in alike}
            if self._is_recurrent:  # there is no state within what a prompt has inherited
                lengths = {n: length for n, length in lengths.items() if length >= starts[n]}
            shared = max(lengths.values(), default=0)
            if shared >= len(self._sequences[row]) + _LEAST_SHARED:
                source = next(n for n, length in lengths.items() if length == shared)
                self._sequences[row] = self._sequences[first + source][:shared]
            starts.append(done := len(self._sequences[row]))
            self._add_slots(row, self._take(len(prompt) - done))
        return starts

    def _passes(
        self, prompts: Iterable[tuple[int, Numbers, int]], cuts: list[int]
    ) -> Iterator[list[_Piece]]:
        """For each prompt's row, tokens and own start. A piece ends after each slot of `cuts`."""
        is_cut = np.zeros(self.token_slots.capacity, bool)
        is_cut[cuts] = True
        pieces, room = [], _PASS_TOKENS  # of the next pass
        for row, prompt, done in prompts:
            slots = self._sequences[row]
            for stop in [*(np.flatnonzero(is_cut[slots]) + 1).tolist(), len(prompt)]:
                while done < stop:
                    tokens = prompt[done:stop][:room]
                    done, room = done + len(tokens), room - len(tokens)
                    pieces.append(_Piece(row, slots[:done], tokens, len(prompt)))
                    if not room:
                        yield pieces
                        pieces, room = [], _PASS_TOKENS
        if pieces:
            yield pieces

    def _most_slots(self, search: Search) -> int:
        """Its sequences share their prompt, unless they grow past the border."""
        prompt = len(search.prompt)
        crosses = self._border and prompt <= self._border < prompt + search.reserved
        return prompt * (search.width if crosses else 1) + search.width * search.reserved

    def _prefill(self, pieces: list[_Piece]) -> tuple[Numbers, Numbers]:
        rows, slots, tokens, lengths = zip(*pieces, strict=True)
        self._pages = _pages(slots, starts := np.cumsum([0, *map(len, tokens)]))
        if self._is_recurrent:
            self._carry = self.state_slots.of_pieces([*zip(rows, slots, strict=True)], starts)
        spans = zip(self._pages.lengths, tokens, strict=True)
        self._positions = np.concatenate([np.arange(n - len(new), n) for n, new in spans])[None]
        self._lasts = np.repeat(lengths, np.diff(starts))[None] - 1
        return np.concatenate(tokens)[None], starts[1:][self._pages.lengths == lengths] - 1

    def _add_slots(self, row: int, slots: Numbers) -> None:
        self._sequences[row] = np.concatenate([self._sequences[row], slots])

    def _take(self, count: int, soon: int = 0) -> Numbers:
        in_use = chain(self._sequences, (entry.slots for entry in self.kept.entries))
        before, slots = self.token_slots.capacity, self.token_slots.take(count, in_use, soon)
        if self.token_slots.capacity > before:
            for name, store in self._stores.items():
                self._stores[name] = self._grown(store, self.token_slots.capacity)
        return slots

    def _grow_states(self) -> None:
        for stores in self._states.values():
            if stores[0].shape[0] == self.state_slots.capacity:
                return
            stores[:] = [self._grown(store, self.state_slots.capacity) for store in stores]

    def _grown(self, store: Tensor, slots: int) -> Tensor:
        self._replay = None
        larger = native.empty(slots, *store.shape[1:])
        paddle.assign(store, larger[: store.shape[0]])
        return larger


def _slot_bytes(stores: Iterable[Tensor]) -> int:
    return sum(math.prod(store.shape[1:]) * store.element_size() for store in stores)


def _pages(sequences: Sequence[Numbers], starts: Numbers | None = None) -> ops.Pages:
    lengths = np.array([len(slots) for slots in sequences], np.int64)
    table = np.empty((len(sequences), -(-lengths.max() // _TABLE_STEP) * _TABLE_STEP), np.int64)
    for row, slots in zip(table, sequences, strict=True):
        # The reference reads the padding too, so that must name a slot that was written.
        row[: len(slots)], row[len(slots) :] = slots, slots[0]
    return ops.Pages(table, lengths, starts)
