"""The keys and values of the tokens so far, for generation."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx import ops


class KeyValueCache:
    """Each token takes the next free slot, and a table lists each sequence's slots.

    So sequences that branch share their past, and reordering beams moves no key or value.
    """

    def __init__(self, prompt_lengths: list[int], further_tokens: int) -> None:
        """The first pass holds the prompts, padded at their ends to the longest."""
        self._lengths = np.array(prompt_lengths, np.int64)
        self._used = len(prompt_lengths) * max(prompt_lengths)
        self._capacity = self._used + further_tokens
        self._table = np.arange(self._used, dtype=np.int64).reshape(len(prompt_lengths), -1)
        self._stores: dict[str, Tensor] = {}

    def extend(self, parents: list[int]) -> NDArray[np.int64]:
        """In the next pass, sequence i adds a token to `parents[i]`. Returns their positions."""
        positions, rows = self._lengths[parents], np.arange(len(parents))
        table = np.zeros((len(parents), positions.max() + 1), np.int64)
        table[:, :-1] = self._table[parents, : positions.max()]
        table[rows, positions] = self._used + rows
        self._table, self._lengths, self._used = table, positions + 1, self._used + len(parents)
        return positions[:, None]

    def attend(self, layer: str, qkv: Tensor, flash: bool) -> Tensor:
        if layer in self._stores:
            return ops.cached_attention(qkv, self._stores[layer], self._table, self._lengths)
        _, _, heads, _, dim = qkv.shape
        self._stores[layer] = paddle.zeros([self._capacity, heads, 2, dim], qkv.dtype)
        known = qkv[:, :, :, 1:].contiguous().flatten(0, 1)
        paddle.assign(known, self._stores[layer][: self._used])
        return ops.causal_attention(qkv, None, flash)
