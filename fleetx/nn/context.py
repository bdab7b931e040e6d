"""A context tells the layers how a micro-batch's tokens form sequences.

Besides these two, the KV cache is one, and so is the padded batch of an exported model.
"""

from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.data.batching import Unit
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.data.pretraining.windows import TokenBatch
from fleetx.distributed import mappings
from fleetx.distributed.balance import TokenSamples
from fleetx.distributed.mesh import Layout

Batch = TokenBatch | PackedBatch


class AttentionLayer(Protocol):
    layer_name: str  # its name in the model
    flash: bool
    window: int | None

    def dropout_mask(
        self, heads: int, samples: np.ndarray, queries: np.ndarray
    ) -> ops.DropoutMask | None: ...


class Context:
    """Each row of the batch is one sequence, from its start."""

    def positions(self, hidden: Tensor, layout: Layout) -> Any:
        """Each token's position in its sequence."""
        return mappings.token_places(hidden, layout)[1]

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Each token's sample within the micro-batch, and its place in that sample."""
        return mappings.token_places(hidden, layout)

    def token_samples(self, batch: int, length: int, layout: Layout) -> TokenSamples:
        """For the tokens of a tensor-parallel region."""
        return TokenSamples(np.arange(batch).repeat(length), batch)

    def rotary_positions(self) -> Any:
        """The positions of all tokens that `attend` gets, or None if each row starts at 0."""
        return None

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """From [batch, length, key heads, group + 2, head size] to [batch, length, width]."""
        (batch, length), heads = qkv.shape[:2], ops.query_heads(qkv)
        mask = layer.dropout_mask(heads, np.arange(batch)[:, None], np.arange(length)[None])
        return ops.causal_attention(qkv, mask, layer.flash, layer.window)

    def replay_inputs(self) -> tuple[np.ndarray, ...] | None:
        """The arrays that it gives to kernels and that change between passes of one shape.

        None forbids a replay. A subclass has to opt in.
        """
        return () if type(self) is Context else None


WHOLE_ROWS = Context()
# That of the running block, for layers that are not given it.
block_context = ContextVar("context", default=WHOLE_ROWS)


class PackedContext(Context):
    """Rows hold sequences end to end. Each has its own positions, and attends only to itself."""

    def __init__(
        self,
        positions: np.ndarray,
        samples: np.ndarray,
        offsets: np.ndarray,
        targets: np.ndarray | None = None,
    ) -> None:
        """Three are [batch, length]: a token's position, its sample, and its place in that."""
        self._targets = targets
        self._positions, self._samples, self._offsets = positions, samples, offsets
        self._starts = np.append(np.flatnonzero(positions == 0), positions.size)

    def positions(self, hidden: Tensor, layout: Layout) -> np.ndarray:
        return self._positions[mappings.token_places(hidden, layout)]

    def token_samples(self, batch: int, length: int, layout: Layout) -> TokenSamples:
        is_padding = (self._samples == 0) & (self._offsets == 0)  # it repeats the first token
        is_padding[0, 0] = False
        own = mappings.context_parallel_slice(np.where(is_padding, -1, self._samples), layout)
        return TokenSamples(own.ravel(), self._samples.max() + 1, self._targets)

    def rotary_positions(self) -> np.ndarray:
        return self._positions

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        places = mappings.token_places(hidden, layout)
        return self._samples[places], self._offsets[places]

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        (batch, length, *head), heads = qkv.shape, ops.query_heads(qkv)

        def mask_of(tokens: np.ndarray) -> ops.DropoutMask | None:
            return layer.dropout_mask(heads, self._samples.flat[tokens], self._offsets.flat[tokens])

        # A reshaped tensor would lose the bfloat16 copy that a CPU's kernel left on it.
        row = qkv if batch == 1 else qkv.reshape([1, batch * length, *head])
        mixed = ops.packed_attention(row, self._starts, mask_of, layer.flash, layer.window)
        return mixed if batch == 1 else mixed.reshape([batch, length, -1])


def context_of(batch: Batch, mean_over: Unit = "targets") -> Context:
    """An MoE's balance loss weighs each sample by what it adds to the loss's count."""
    if isinstance(batch, PackedBatch):
        places = batch.positions[None], batch.samples[None], batch.offsets[None]
        return PackedContext(*places, batch.counts(mean_over))
    counts = None if mean_over == "targets" else batch.counts(mean_over)
    if batch.starts is None and counts is None:
        return WHOLE_ROWS
    samples, offsets = np.meshgrid(*map(np.arange, batch.tokens.shape), indexing="ij")
    firsts = offsets * (False if batch.starts is None else batch.starts)  # of the documents
    return PackedContext(offsets - np.maximum.accumulate(firsts, 1), samples, offsets, counts)
