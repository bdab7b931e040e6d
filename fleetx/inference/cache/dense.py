"""The caches that stock ops read: a GPU's, and that of an exported graph."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.data.batching import padded
from fleetx.inference.cache import Cache
from fleetx.inference.search import Search
from fleetx.nn.context import DenseContext, RecurrentMixer

_ROOM_STEP = 128  # positions by which the cache grows


class DenseCache(DenseContext, Cache):
    """Each part of a state is [sequences, heads, room, size], which matmuls read in place.

    They are copied only when the room grows, or when sequences join, end or branch. A decoding
    step uploads one small array. Paddle's masked_multihead_attention is not used, since it keeps
    the keys in a layout of its own, which only a GPU could check.

    A recurrent mixer's parts are [sequences, ...], and each step replaces them.
    """

    def __init__(self) -> None:
        self._lengths, self._room = np.empty(0, np.int64), 0
        self._stores: dict[str, list[Tensor]] = {}
        self._heads: set[int] = set()  # the numbers of heads that the stores have
        self._carried: dict[str, Sequence[Tensor]] = {}

    def prefills(
        self, prompts: list[list[int]], joins: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One pass, with the prompts padded at their ends."""
        if not joins:
            self._lengths, self._room, self._stores = self._lengths[:0], 0, {}
            self._carried = {}
        tokens, lengths = padded(prompts), np.array([len(prompt) for prompt in prompts])
        self._lengths, self.reused = np.append(self._lengths, lengths), [0] * len(prompts)
        self._room, self._positions = max(self._room, tokens.shape[1]), None
        self._lasts = lengths[:, None] - 1
        self._real: Tensor | None = None
        if lengths.min() < tokens.shape[1]:
            is_real = np.arange(tokens.shape[1]) < lengths[:, None]
            self._real = ops.to_device(is_real.astype(np.int64))
        yield tokens, np.arange(len(prompts)) * tokens.shape[1] + lengths - 1

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        positions, is_reordered = self._lengths[parents], parents != list(range(len(self._lengths)))
        self._lengths, is_full = positions + 1, positions.max() >= self._room
        self._room += _ROOM_STEP if is_full else 0
        if self._positions is None or is_full:
            self._places = paddle.arange(self._room).unsqueeze(0)
        slots = [
            np.arange(len(parents) * n) * self._room + positions.repeat(n) for n in self._heads
        ]
        arrays = [np.array(tokens), positions, np.array(parents), *slots]
        ids, newest, order, *own = ops.to_device(np.concatenate(arrays)).split([*map(len, arrays)])
        self._slots = dict(zip(self._heads, own, strict=True))
        self._positions, self._biases = newest.unsqueeze(1), {}
        self._lasts = self._positions
        for layer_name, stores in self._stores.items():
            if is_reordered:
                stores = [store.gather(order) for store in stores]
            self._stores[layer_name] = [self._widened(store) for store in stores]
        for layer_name, parts in self._carried.items() if is_reordered else ():
            self._carried[layer_name] = [part.gather(order) for part in parts]
        return ids.unsqueeze(1)

    def recur(self, mixer: RecurrentMixer, x: Any) -> Tensor:
        earlier = self._carried.get(mixer.layer_name)
        if self._positions is not None:
            y, self._carried[mixer.layer_name] = mixer.mix_from_state(x, earlier, None)
            return y
        y, parts = mixer.mix_from_state(x, None, self._real)
        if earlier is not None:
            with paddle.amp.auto_cast(enable=False):
                parts = [paddle.concat(pair) for pair in zip(earlier, parts, strict=True)]
        self._carried[mixer.layer_name] = parts
        return y

    def extended(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if self._positions is None:  # the prefill
            stores = [self._widened(x.clone()) for x in new]
            for number, earlier in enumerate(self._stores.get(layer_name, ())):
                stores[number] = paddle.concat([self._widened(earlier), stores[number]])
            self._stores[layer_name] = stores
            self._heads.update(x.shape[1] for x in new)
            return None
        for store, values in zip(self._stores[layer_name], new, strict=True):
            _, heads, _, size = store.shape
            store.reshape([-1, size]).scatter_(self._slots[heads], values.reshape([-1, size]))
        return self._stores[layer_name]

    def known(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor] | None:
        return None if self._positions is None else self._stores[layer_name]

    def most_bytes(self, searches: Sequence[Search]) -> int:
        room = max(self._room, *(len(x.prompt) + x.reserved for x in searches))
        parts = (part for stores in self._stores.values() for part in stores)
        each = sum(x.shape[1] * x.shape[3] * x.element_size() for x in parts)
        carried = (part for parts in self._carried.values() for part in parts)
        own = sum(math.prod(x.shape[1:]) * x.element_size() for x in carried)
        return (each * room + own) * sum(x.width for x in searches)

    def _widened(self, store: Tensor) -> Tensor:
        rows, heads, room, size = store.shape
        if room == self._room:
            return store
        more = paddle.zeros([rows, heads, self._room - room, size], store.dtype)
        return paddle.concat([store, more], 2)


class GraphCache(DenseContext):
    """Rows are padded at either end, and the states are inputs and outputs of the graph."""

    def __init__(
        self,
        tokens: Tensor,
        mask: Tensor,
        states: dict[str, Tensor],
        carried: dict[str, Sequence[Tensor]],
    ) -> None:
        """Each state is [parts, rows, heads, tokens, size]. Recurrent mixers' are `carried`.

        A classifier has neither.
        """
        total, counts = paddle.shape(mask)[1], mask.cumsum(1) * mask
        new = paddle.arange(total - paddle.shape(tokens)[1], total)
        self.counts = counts.index_select(new, 1)  # of the real tokens up to each; 0 for padding
        self._positions = (self.counts - 1).clip(0)
        self._places = counts - 1 + (1 - mask) * (total + 1)  # padding comes after all tokens
        self.states, self.carried, self._biases = states, carried, {}
        self._mask, self._real = mask, mask.index_select(new, 1)

    def last_positions(self) -> Tensor:
        return self._mask.sum(1, keepdim=True) - 1

    def extended(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.states:
            self.states[layer_name] = paddle.concat([self.states[layer_name], paddle.stack(new)], 3)
        return self.known(layer_name, new)

    def known(self, layer_name: str, new: Sequence[Tensor]) -> Sequence[Tensor]:
        return [self.states[layer_name][part] for part in range(len(new))] if self.states else new

    def recur(self, mixer: RecurrentMixer, x: Any) -> Tensor:
        y, parts = mixer.mix_from_state(x, self.carried.get(mixer.layer_name), self._real)
        if self.carried:
            self.carried[mixer.layer_name] = parts
        return y
