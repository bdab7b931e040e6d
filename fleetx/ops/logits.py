"""The output head's logits."""

from collections.abc import Callable
from dataclasses import dataclass

import paddle
from paddle import Tensor

from fleetx.ops.frozen import Frozen
from fleetx.ops.linear import linear, matmul
from fleetx.ops.runtime import native


@dataclass(frozen=True)
class VocabularyPart:
    """The first `size` rows of the table are the tokens from `first` on; the rest is padding."""

    size: int
    first: int = 0
    # Stacks a tensor from each of the ranks that divide the vocabulary.
    gather: Callable[[Tensor], Tensor] = lambda values: values.unsqueeze(0)
    cap: float | None = None  # of the logits; see `reference_cap`
    # Sums a tensor over those ranks, and likewise its gradient.
    add_up: Callable[[Tensor], Tensor] = lambda values: values


@dataclass(frozen=True)
class Head:
    """Its logits are hidden[rows, width] table^T."""

    hidden: Tensor
    table: Tensor | Frozen
    part: VocabularyPart


@dataclass(frozen=True)
class Divergence:
    """KL(teacher || student), or in reverse KL(student || teacher)."""

    temperature: float = 1
    is_reverse: bool = False


def table_shape(table: Tensor | Frozen) -> tuple[int, ...]:
    return (table.outputs, table.inputs) if isinstance(table, Frozen) else tuple(table.shape)


def head_logits(hidden: Tensor, table: Tensor | Frozen, cap: float | None = None) -> Tensor:
    """hidden[rows, width] table^T, in float32."""
    logits = _products(hidden, table)
    if not (cap and native.serves(logits) and logits.stop_gradient):
        return reference_cap(logits, cap)
    native.call("soft_cap", logits, float(cap), logits.shape[0] * logits.shape[1])
    return logits


def reference_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * (logits / cap).tanh() if cap else logits


def _products(hidden: Tensor, table: Tensor | Frozen) -> Tensor:
    if isinstance(table, Frozen):
        return linear(hidden, table).astype("float32")
    if not native.serves(hidden):
        return paddle.matmul(hidden, table, transpose_y=True).astype("float32")
    (rows, width), size = hidden.shape, table.shape[0]
    native.require_shape(table, size, width)
    out = native.empty(rows, size)
    return matmul(hidden.contiguous(), table, out, (rows, size, width), transpose_b=True)
