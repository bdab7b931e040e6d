"""Embedding tables, and the heads of language models and classifiers."""

from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed import mappings, zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import create_parameter, tensor_parallel_shard
from fleetx.nn.layer import Layer, rows_at
from fleetx.spec.tensor import TensorSpec


class Embedding(Layer):
    """Looks up a NumPy array of ids. With split_axis=1, a rank gets only its own columns."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        if spec.is_row_parallel:
            raise InputError(f"{spec.name} is split by rows, so it needs VocabParallelEmbedding")
        super().__init__()
        self.spec, self.layout, self.weight = spec, layout, create_parameter(spec, layout)

    def forward(self, ids: np.ndarray) -> Tensor:
        _require_rows(ids, self.spec, "an id")
        with zero.gathered(self.weight, self.layout) as table:
            return ops.embedding(table, ids)


class VocabParallelEmbedding(Layer):
    """A table of tokens whose rows the tensor-parallel ranks divide. It is also an output head."""

    def __init__(self, spec: TensorSpec, layout: Layout, cap: float | None = None) -> None:
        """With a `cap`, a head's logits are cap x tanh(logits / cap)."""
        if not spec.is_row_parallel:
            raise InputError(
                f"VocabParallelEmbedding needs split_axis=0 in the spec of {spec.name}"
            )
        super().__init__()
        self.spec, self.layout, self.weight = spec, layout, create_parameter(spec, layout)
        self.part = ops.VocabularyPart(
            size=tensor_parallel_shard(spec, layout).shape[0],
            first=layout.mp.rank * spec.shard_length(layout.mp.size),
            gather=partial(mappings.stack_ranks, group=layout.mp),
            cap=cap,
            add_up=lambda x: mappings.average(x, layout.mp) * layout.mp.size,
        )

    def forward(self, tokens: np.ndarray) -> Tensor:
        """Under sequence parallelism, the result has only this rank's tokens."""
        _require_rows(tokens, self.spec, "a token id")
        with zero.gathered(self.weight, self.layout) as table:
            rows = ops.embedding(table, tokens - self.part.first)
        return mappings.reduce_from_tensor_parallel(rows, self.layout)

    def cross_entropy(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """Summed over the labels that are not negative. No rank holds all the logits."""
        hidden, own = self._scored(hidden, labels)
        with zero.gathered(self.weight, self.layout) as table:
            return ops.head_loss(hidden, table, own, self.part)

    def log_probs(self, hidden: Tensor, labels: np.ndarray, temperature: float = 1) -> Tensor:
        """Each label's, in their shape and with a gradient. A negative label gets 0."""
        # To divide capped logits is to divide both the logits and their cap.
        part = replace(self.part, cap=self.part.cap and self.part.cap / temperature)
        hidden = ops.dropout_add(hidden, None, None, None, 1 / temperature)
        hidden, own = self._scored(hidden, labels)
        with zero.gathered(self.weight, self.layout) as table:
            found = ops.head_log_probs(ops.tensor_of(hidden), table, own, part)
        if own is not labels:
            places = np.cumsum(labels >= 0) * (labels.ravel() >= 0)
            found = paddle.concat([paddle.zeros([1], found.dtype), found]).gather(
                ops.to_device(places)
            )
        return found.reshape(labels.shape)

    def divergence(
        self,
        hidden: Tensor,
        labels: np.ndarray,
        label_weights: np.ndarray,
        teacher: "VocabParallelEmbedding",
        its_hidden: Tensor,
        how: ops.Divergence,
    ) -> ops.DivergenceSums:
        """From [rows, width] on all tensor-parallel ranks. No rank holds all of either's logits."""
        _require_rows(labels.clip(0), self.spec, "a label")
        with (
            zero.gathered(teacher.weight, teacher.layout) as its_table,
            zero.gathered(self.weight, self.layout) as table,
        ):
            ours = ops.Head(hidden, table, self.part)
            theirs = ops.Head(its_hidden, its_table, teacher.part)
            return ops.head_divergence(ours, theirs, labels, label_weights, how)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """For inference: [rows, width] to this rank's part of [rows, tokens], with padding."""
        with zero.gathered(self.weight, self.layout) as table:
            return ops.head_logits(hidden, table, self.part.cap)

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For inference: each row's log-probability of its label, and its likeliest token."""
        _require_rows(labels, self.spec, "a label")
        return ops.head_scores(hidden, self.weight, labels, self.part)

    def _scored(
        self, hidden: Tensor, labels: np.ndarray
    ) -> tuple[Tensor | ops.Operand, np.ndarray]:
        """The tokens that have a label, since the rest need no logits."""
        _require_rows(labels.clip(0), self.spec, "a label")
        hidden = mappings.column_parallel_input(hidden, self.layout, has_one_use=True)
        if 0 < len(scored := np.flatnonzero(labels >= 0)) < labels.size:
            return rows_at(ops.tensor_of(hidden), scored), labels.ravel()[scored]
        return hidden, labels


class ClassifierHead(Layer):
    """Computes logits from single tokens. Tensor-parallel ranks divide the width."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.layout, self.weight = layout, create_parameter(spec, layout)
        self.own_width = tensor_parallel_shard(spec, layout).slices[0]

    def forward(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        """From the tokens at these places of one packed row to [places, classes], on every rank."""
        hidden = mappings.copy_to_tensor_parallel(hidden, self.layout)
        owners, places = np.divmod(places, hidden.shape[1])  # among the context-parallel ranks
        is_own = ops.to_device(owners[:, None] == self.layout.sep.rank).astype("float32")
        logits = self.own_logits(rows_at(hidden, places)).astype("float32")
        return mappings.reduce_over_model(logits * is_own, self.layout)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """From [rows, width] to this rank's term of [rows, classes]."""
        with zero.gathered(self.weight, self.layout) as weight:
            return ops.linear(hidden[:, self.own_width], weight)


def _require_rows(ids: np.ndarray, table: TensorSpec, kind: str) -> None:
    # The look-up would read these as zeros, as it must for another rank's ids.
    if isinstance(ids, np.ndarray) and (ids.min() < 0 or ids.max() >= table.shape[0]):
        raise ValueError(f"{kind} lies outside the {table.shape[0]} rows of {table.name}")
