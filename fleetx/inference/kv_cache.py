"""The KV cache on a CPU: the keys and values of the tokens so far."""

from collections.abc import Iterator, Sequence

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.inference.slots import SlotPool, Slots
from fleetx.nn.context import AttentionLayer, Context
from fleetx.ops.runtime import native

Numbers = NDArray[np.int64]

_TABLE_STEP = 128  # columns; a pass can be replayed for as long as the table keeps its shape
_PASS_TOKENS = 1024  # of a prefill, which bounds its activations


class KVCache(Context):
    """Each token takes any free slot, and a table lists each sequence's slots.

    So sequences that branch share their past, and nothing moves when one joins or ends. Only
    prompts are kept for later: a prefill gives the same bits wherever it starts, but other last
    bits than decoding does.
    """

    def __init__(self, cached_tokens: int) -> None:
        self.pool = SlotPool(cached_tokens)
        self.stores: dict[str, Tensor] = {}  # [slots, key heads, 2, head size] for each layer
        self._sequences: list[Slots] = []
        self._starts: Numbers | None = None  # in a prefill, of each sequence's tokens in the row

    def prefills(self, prompts: list[list[int]], joins: bool) -> Iterator[tuple[Numbers, Numbers]]:
        """For each pass, its tokens as one row, and the places in it at which prompts end."""
        self._sequences = self._sequences if joins else []
        first, arrays = len(self._sequences), [np.array(prompt, np.int64) for prompt in prompts]
        self._sequences += map(self.pool.known_start, arrays)
        pieces, room = [], _PASS_TOKENS  # of the next pass: a prompt's slots and its new tokens
        for row, prompt in enumerate(arrays, first):
            done = len(self._sequences[row])
            self._add_slots(row, self._take(len(prompt) - done))
            while done < len(prompt):
                tokens = prompt[done:][:room]
                done, room = done + len(tokens), room - len(tokens)
                pieces.append((self._sequences[row][:done], tokens, done == len(prompt)))
                if not room:
                    yield self._prefill(pieces)
                    pieces, room = [], _PASS_TOKENS
        if pieces:
            yield self._prefill(pieces)
        for prompt, slots in zip(arrays, self._sequences[first:], strict=True):
            self.pool.keep(prompt, slots)

    def extend(self, parents: list[int], tokens: list[int]) -> Numbers:
        """In the next pass, sequence i adds `tokens[i]` to the sequence `parents[i]`."""
        self._sequences = [self._sequences[parent] for parent in parents]
        for row, slot in enumerate(self._take(len(parents))[:, None]):
            self._add_slots(row, slot)
        self._set_table(self._sequences)
        self._starts, self._positions = None, self._lengths[:, None] - 1
        return np.array(tokens, np.int64)[:, None]

    def positions(self, hidden: Tensor, layout: Layout) -> Numbers:
        return self._positions

    def rotary_positions(self) -> Numbers:
        return self._positions

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        if layer.layer_name not in self.stores:
            self.stores[layer.layer_name] = native.empty(
                self.pool.capacity, qkv.shape[2], 2, qkv.shape[4]
            )
        known = self.stores[layer.layer_name], self._table, self._lengths
        if self._starts is None:
            return ops.cached_attention(qkv, *known, layer.window)
        return ops.prefill_attention(qkv, self._starts, *known, layer.window)

    def replay_inputs(self) -> tuple[np.ndarray, ...]:
        assert self._starts is None, "a prefill is not replayed"
        return self._table, self._lengths, self._positions

    def _prefill(self, pieces: list[tuple[Slots, Numbers, bool]]) -> tuple[Numbers, Numbers]:
        slots, tokens, are_last = zip(*pieces, strict=True)
        self._set_table(slots)
        self._starts = np.cumsum([0, *map(len, tokens)])
        spans = zip(self._lengths, tokens, strict=True)
        self._positions = np.concatenate([np.arange(n - len(new), n) for n, new in spans])[None]
        return np.concatenate(tokens)[None], self._starts[1:][np.array(are_last)] - 1

    def _set_table(self, sequences: Sequence[Slots]) -> None:
        self._lengths = np.array([len(slots) for slots in sequences], np.int64)
        width = -(-self._lengths.max() // _TABLE_STEP) * _TABLE_STEP
        self._table = np.empty((len(sequences), width), np.int64)
        for row, slots in zip(self._table, sequences, strict=True):
            # The reference reads the padding too, so that must name a slot that was written.
            row[: len(slots)], row[len(slots) :] = slots, slots[0]

    def _add_slots(self, row: int, slots: Slots) -> None:
        self._sequences[row] = np.concatenate([self._sequences[row], slots])

    def _take(self, count: int) -> Slots:
        slots = self.pool.take(count, self._sequences)
        for layer_name, store in self.stores.items():
            if len(store) < self.pool.capacity:
                self.stores[layer_name] = native.empty(self.pool.capacity, *store.shape[1:])
                paddle.assign(store, self.stores[layer_name][: len(store)])
        return slots
