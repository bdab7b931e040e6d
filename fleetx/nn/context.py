"""A context tells the layers how a micro-batch's tokens form sequences.

Besides these two, the KV cache is one, and so is the padded batch of an exported model.
"""

from typing import Any, Protocol

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout


class AttentionLayer(Protocol):
    site: str  # its name in the model
    flash: bool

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

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """[batch, length, heads, 3, head size] to [batch, length, heads x head size]."""
        batch, length, heads, _, _ = qkv.shape
        mask = layer.dropout_mask(heads, np.arange(batch)[:, None], np.arange(length)[None])
        return ops.causal_attention(qkv, mask, layer.flash)

    def replay_inputs(self) -> tuple[np.ndarray, ...] | None:
        """The arrays that it gives to kernels and that change between passes of one shape.

        None forbids a replay. A subclass has to opt in.
        """
        return () if type(self) is Context else None


WHOLE_ROWS = Context()


class PackedContext(Context):
    """One row holds examples end to end. Each has its own positions, and attends only to itself."""

    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch

    def positions(self, hidden: Tensor, layout: Layout) -> np.ndarray:
        return self._batch.positions[super().positions(hidden, layout)]

    def dropout_places(self, hidden: Tensor, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        _, places = super().dropout_places(hidden, layout)
        return self._batch.samples[places], self._batch.offsets[places]

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        batch, heads = self._batch, qkv.shape[2]

        def mask_of(tokens: np.ndarray) -> ops.DropoutMask | None:
            return layer.dropout_mask(heads, batch.samples[tokens], batch.offsets[tokens])

        return ops.packed_attention(qkv, batch.starts, mask_of, layer.flash)
