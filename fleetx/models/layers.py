"""Layers that hold only this rank's share. At degree 1 they are ordinary layers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from fleetx import ops
from fleetx.distributed import flow
from fleetx.distributed.layout import Layout
from fleetx.distributed.parameter import Spec, create_parameter, unsharded
from fleetx.distributed.shard import Shard
from fleetx.ops import randomness


def own_part(shard: Shard, axis: int, layout: Layout) -> Shard:
    """This tensor-parallel rank's equal part of one axis."""
    length = shard.shape[axis] // layout.mp.size
    return shard.narrow(axis, layout.mp.rank * length, length)


class Linear(nn.Layer):
    """A box of a global [in, out...] weight, with its bias.

    `forward` leaves the bias out unless asked, since most are added by a fused op that follows.
    """

    def __init__(self, weight: Shard, bias: Shard, std: float, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.weight = create_parameter(
            [weight.shape[0], bias.size], Spec(weight, std, mp_split=True), layout
        )
        split_by_rows = weight.shape[0] < weight.global_shape[0]
        self.bias = create_parameter([bias.size], Spec(bias, mp_split=not split_by_rows), layout)

    def forward(self, x: Tensor, with_bias: bool = False) -> Tensor:
        with unsharded(self.weight, self.layout) as weight:
            return ops.linear(x, weight, self.bias if with_bias else None)


def column_linear(name: str, inputs: int, outputs: int, std: float, layout: Layout) -> Linear:
    """Each tensor-parallel rank computes some of the outputs."""
    weight = own_part(Shard.whole(f"{name}.weight", [inputs, outputs]), 1, layout)
    return Linear(weight, own_part(Shard.whole(f"{name}.bias", [outputs]), 0, layout), std, layout)


def row_linear(name: str, inputs: int, outputs: int, std: float, layout: Layout) -> Linear:
    """Each tensor-parallel rank takes some of the inputs, and computes a partial sum."""
    weight = own_part(Shard.whole(f"{name}.weight", [inputs, outputs]), 0, layout)
    return Linear(weight, Shard.whole(f"{name}.bias", [outputs]), std, layout)


class LayerNorm(nn.LayerNorm):
    """A subclass, so that Paddle's mixed precision treats it as a norm."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__(width)
        self.weight.spec = Spec(Shard.whole(f"{name}.weight", [width]))
        self.bias.spec = Spec(Shard.whole(f"{name}.bias", [width]))

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias)


class Residual(nn.Layer):
    """residual + dropout(x + bias), with the same mask in every layout."""

    def __init__(self, name: str, probability: float, layout: Layout) -> None:
        super().__init__()
        self.site, self.probability, self.layout = name, probability, layout

    def forward(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        mask = None
        if self.training and self.probability:
            mask = ops.DropoutMask(self.probability, self.site, *flow.token_places(x, self.layout))
        return ops.dropout_add(x, bias, residual, mask)


class PositionEmbedding(nn.Layer):
    def __init__(self, name: str, positions: int, width: int, std: float, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        spec = Spec(Shard.whole(f"{name}.weight", [positions, width]), std)
        self.weight = create_parameter([positions, width], spec, layout)

    def forward(self, hidden: Tensor, positions: np.ndarray | None = None) -> Tensor:
        if positions is None:
            _, positions = flow.token_places(hidden, self.layout)
        _require_below(positions, self.weight.spec.shard.global_shape[0], "position")
        with unsharded(self.weight, self.layout) as table:
            return hidden + ops.embedding(table, paddle.to_tensor(positions))


class TiedEmbedding(nn.Layer):
    """The token table, which is also the output head. Tensor-parallel ranks divide its rows."""

    def __init__(
        self, name: str, size: int, padded_size: int, width: int, std: float, layout: Layout
    ) -> None:
        super().__init__()
        self.size, self.layout = size, layout
        rows = padded_size // layout.mp.size
        first = layout.mp.rank * rows
        shard = Shard.whole(f"{name}.weight", [size, width]).narrow(0, first, rows)
        spec = Spec(shard, std, mp_split=True, tied=True)
        self.weight = create_parameter([rows, width], spec, layout)
        gather = partial(flow.stack_ranks, group=layout.mp)
        self.part = ops.VocabularyPart(shard.shape[0], first, gather)

    def forward(self, tokens: np.ndarray) -> Tensor:
        _require_below(tokens, self.size, "token id")
        with unsharded(self.weight, self.layout) as table:
            rows = ops.embedding(table, paddle.to_tensor(tokens - self.part.first))
        return flow.leave_tensor_parallel(rows, self.layout)

    def loss_sum(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        _require_below(labels.clip(0), self.size, "label")
        hidden = flow.enter_tensor_parallel(hidden, self.layout)
        with unsharded(self.weight, self.layout) as table:
            return ops.head_loss(hidden, table, paddle.to_tensor(labels), self.part)

    def logits(self, hidden: Tensor) -> np.ndarray:
        """[rows, width] to [rows, tokens], on every rank."""
        parts = self.layout.mp.gather(ops.head_logits(hidden, self.weight)).numpy()
        return np.concatenate(parts, axis=1)[:, : self.size]

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _require_below(labels, self.size, "label")
        return ops.head_scores(hidden, self.weight, labels, self.part)


def _require_below(ids: np.ndarray, limit: int, kind: str) -> None:
    # The look-up would read these as zeros, as it must for another rank's ids.
    if ids.min() < 0 or ids.max() >= limit:
        raise ValueError(f"a {kind} lies outside 0 to {limit - 1}")


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Keeps only `x`, and runs `function` again in backward at the same place in the run."""
    if not paddle.is_grad_enabled() or x.stop_gradient:
        return function(x)
    place = randomness.current_place()

    def replay(x: Tensor) -> Tensor:
        with randomness.at(place):
            return function(x)

    return recompute(replay, x, preserve_rng_state=False)
