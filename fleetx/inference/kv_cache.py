"""The KV cache on a CPU: the keys and values of the tokens so far."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.nn.context import AttentionLayer, Context

_TABLE_STEP = 128  # columns; a pass can be replayed for as long as the table keeps its shape


class KVCache(Context):
    """Each token takes the next free slot, and a table lists each sequence's slots.

    So sequences that branch share their past, and reordering beams moves no key or value.
    """

    def __init__(self, prompt_lengths: list[int], further_tokens: int) -> None:
        """The first pass holds the prompts, padded at their ends to the longest."""
        self.lengths = np.array(prompt_lengths, np.int64)
        self._used = len(prompt_lengths) * max(prompt_lengths)
        self._capacity = self._used + further_tokens
        self.table = np.arange(self._used, dtype=np.int64).reshape(len(prompt_lengths), -1)
        self.stores: dict[str, Tensor] = {}
        self._newest: NDArray[np.int64] | None = None  # each sequence's position, after the prefill

    def extend(self, parents: list[int], tokens: list[int]) -> NDArray[np.int64]:
        """In the next pass, sequence i adds `tokens[i]` to the sequence `parents[i]`."""
        positions, rows = self.lengths[parents], np.arange(len(parents))
        if self._used + len(parents) > self._capacity:
            raise ValueError("the cache is full")
        longest = positions.max()
        table = np.zeros((len(parents), (longest // _TABLE_STEP + 1) * _TABLE_STEP), np.int64)
        table[:, :longest] = self.table[parents, :longest]
        table[rows, positions] = self._used + rows
        self.table, self.lengths, self._used = table, positions + 1, self._used + len(parents)
        self._newest = positions[:, None]
        return np.array(tokens, np.int64)[:, None]

    def positions(self, hidden: Tensor, layout: Layout) -> NDArray[np.int64]:
        return super().positions(hidden, layout) if self._newest is None else self._newest

    def rotary_positions(self) -> NDArray[np.int64] | None:
        return self._newest

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        if (store := self.stores.get(layer.site)) is not None:
            return ops.cached_attention(qkv, store, self.table, self.lengths, layer.window)
        _, _, heads, _, dim = qkv.shape  # the prefill
        store = self.stores[layer.site] = paddle.zeros([self._capacity, heads, 2, dim], qkv.dtype)
        paddle.assign(qkv[:, :, :, -2:].contiguous().flatten(0, 1), store[: self._used])
        return super().attend(layer, qkv)

    def replay_inputs(self) -> tuple[np.ndarray, ...]:
        assert self._newest is not None, "a prefill is not replayed"
        return self.table, self.lengths, self._newest
