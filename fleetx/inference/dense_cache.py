"""The KV cache on a GPU. Each decoding step uploads one small array, and copies no cache."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.data.batching import padded
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import AttentionLayer, Context
from fleetx.ops import gpu

_ROOM_STEP = 128  # positions by which the cache grows


class DenseKVCache(Context):
    """Keys and values are [sequences, key heads, room, head size], which matmuls read in place.

    They are copied only when the room grows, or when sequences join, end or branch.
    """

    def __init__(self) -> None:
        self._lengths, self._room = np.empty(0, np.int64), 0
        self._stores: dict[str, list[Tensor]] = {}
        self._newest: Tensor | None = None  # each sequence's position, except in a prefill
        self._places: Tensor | None = None  # all positions for which there is room

    def prefills(
        self, prompts: list[list[int]], joins: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One pass: the prompts padded at their ends, and the places at which they end."""
        if not joins:
            self._lengths, self._room, self._stores = self._lengths[:0], 0, {}
        tokens, lengths = padded(prompts), np.array([len(prompt) for prompt in prompts])
        self._lengths, self._room = (
            np.append(self._lengths, lengths),
            max(self._room, *lengths.tolist()),
        )
        self._newest = self._places = None
        yield tokens, np.arange(len(prompts)) * tokens.shape[1] + lengths - 1

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        """In the next pass, sequence i adds `tokens[i]` to the sequence `parents[i]`."""
        positions, is_reordered = self._lengths[parents], parents != list(range(len(self._lengths)))
        self._lengths, growth = positions + 1, _ROOM_STEP * int(positions.max() >= self._room)
        self._room += growth
        if self._places is None or growth:
            self._places = paddle.arange(self._room).unsqueeze(0)
        rows, heads = len(parents), next(iter(self._stores.values()))[0].shape[1]
        slots = np.arange(rows * heads) * self._room + positions.repeat(heads)
        uploaded = ops.to_device(np.concatenate([tokens, positions, parents, slots]))
        ids, newest, order, self._slots = uploaded.split([rows, rows, rows, rows * heads])
        self._newest = newest.unsqueeze(1)
        for layer_name, stores in self._stores.items():
            if is_reordered:
                stores = [store.gather(order) for store in stores]
            self._stores[layer_name] = [self._widened(store) for store in stores]
        return ids.unsqueeze(1)

    def positions(self, hidden: Tensor, layout: Layout) -> np.ndarray | Tensor:
        return super().positions(hidden, layout) if self._newest is None else self._newest

    def rotary_positions(self) -> Tensor | None:
        return self._newest

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        queries, *new = ops.by_head(qkv)
        if self._newest is None:  # the prefill
            stores = [self._widened(x.clone()) for x in new]
            for number, earlier in enumerate(self._stores.get(layer.layer_name, ())):
                stores[number] = paddle.concat([self._widened(earlier), stores[number]])
            self._stores[layer.layer_name] = stores
            return super().attend(layer, qkv)
        stores, dim = self._stores[layer.layer_name], qkv.shape[4]
        for store, values in zip(stores, new, strict=True):
            store.reshape([-1, dim]).scatter_(self._slots, values.reshape([-1, dim]))
        bias = gpu.shared(self._newest, ("bias", layer.window), partial(self._bias, layer.window))
        return ops.biased_attention(queries, stores[0], stores[1], bias)

    def _widened(self, store: Tensor) -> Tensor:
        rows, heads, room, dim = store.shape
        if room == self._room:
            return store
        return paddle.concat(
            [store, paddle.zeros([rows, heads, self._room - room, dim], store.dtype)], 2
        )

    def _bias(self, window: int | None) -> Tensor:
        ages = paddle.subtract(self._newest, self._places).unsqueeze([1, 2, 3])
        is_unseen = (ages < 0) | (ages >= (window or self._room))
        return is_unseen.astype("float32") * -1e30  # which 16 bits round to minus infinity
