"""Muon (Jordan et al., 2024): momentum whose update of each hidden matrix is made orthogonal."""

import math
from dataclasses import replace

import paddle
from paddle import Tensor

from fleetx.distributed import topology
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import ParameterInfo
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import Weight
from fleetx.distributed.whole_matrices import WholeMatrices
from fleetx.ops.linear import scale
from fleetx.ops.optimizer import Hyperparameters, Rule, Scalars, Slot, orthogonalize, step
from fleetx.ops.runtime import native

MOMENTUM = 0.95
_EPSILON = 1e-7


def is_hidden(info: ParameterInfo) -> bool:
    return info.role in ("attention", "mlp")


def matrices_of(name: str, shape: tuple[int, ...], parts: tuple[int, ...] = ()) -> list[Shard]:
    """Those that one tensor fuses.

    Without `parts`, Q, K and V, or the gate and the up matrix, lie along the last axis but one.
    """
    whole, axis = Shard.whole(name, shape), len(shape) - 2
    if parts:
        return [whole.narrow(2, sum(parts[:n]), length) for n, length in enumerate(parts)]
    if len(shape) not in (3, 4):
        return [whole]
    first = shape[axis] - 2 if len(shape) == 4 else 1  # only queries are several
    return [
        whole.narrow(axis, 0, first),
        *(whole.narrow(axis, n, 1) for n in range(first, shape[axis])),
    ]


class Muon:
    def __init__(
        self, weights: list[Weight], infos: list[ParameterInfo], layout: Layout, momentum: float
    ) -> None:
        """`weights` are this rank's pieces of the hidden tensors `infos`. All ranks call this."""
        self._momentum, self._exchanges = momentum, []
        for axes in [layout, layout.of_experts] if layout.ep.size > 1 else [layout]:
            own = (x for x in infos if x.sees(layout) is axes)
            tensors = dict.fromkeys((x.shard.name, x.shard.global_shape, x.parts) for x in own)
            matrices = [matrix for tensor in tensors for matrix in matrices_of(*tensor)]
            pieces = {n: x.shard for n, x in enumerate(weights) if x.info.sees(layout) is axes}
            group = topology.sharers(layout, of_experts=axes is not layout)
            self._exchanges.append(WholeMatrices(matrices, pieces, group, _cost))

    @paddle.no_grad()
    def step(
        self, slots: list[Slot], gradients: list[Tensor], h: Hyperparameters, scalars: Scalars
    ) -> None:
        """The host reads the norm, so that all ranks skip the collectives of a skipped step."""
        squares, divisor = paddle.concat([scalars.sum_squares, scalars.divisor]).tolist()
        if not math.isfinite(squares):
            return
        clipping = h.clip_norm / math.sqrt(squares) if h.clip_norm and squares else math.inf
        factor = min(1 / divisor, clipping)  # the true gradients are so many times these
        for gradient, slot in zip(gradients, slots, strict=True):  # they become the updates
            (velocity,) = slot.state
            _blend(velocity, self._momentum, gradient, factor)
            _blend(gradient, factor, velocity, self._momentum)  # Nesterov's look-ahead
        for exchange in self._exchanges:
            exchange.transform(gradients, self._orthogonal)
        plain = Hyperparameters(Rule.SGD, h.learning_rate, weight_decay=h.weight_decay)
        one = paddle.ones([1], "float64")
        unscaled = Scalars(one, one, paddle.zeros_like(scalars.updates))
        step([replace(slot, state=[]) for slot in slots], gradients, plain, unscaled)

    def _orthogonal(self, matrices: Tensor) -> Tensor:
        # The gain gives the update the size of AdamW's, so that one rate serves both.
        gain = 0.2 * math.sqrt(max(matrices.shape[1:]))
        return orthogonalize(matrices, _EPSILON / (1 - self._momentum), gain)


def _cost(rows: int, columns: int) -> int:
    return min(rows, columns) ** 2 * (2 * max(rows, columns) + min(rows, columns))


def _blend(x: Tensor, own: float, y: Tensor, other: float) -> None:
    """x = own x + other y"""
    if native.serves(x):
        scale(y, other, scale(x, own, x), accumulate=True)
    else:
        paddle.assign(own * x + other * y, x)
