"""Gated DeltaNet. Its state is the convolution's last inputs, and a matrix for each value head."""

from collections.abc import Sequence
from dataclasses import replace

from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.linear import Linear
from fleetx.nn.mixers.recurrent import Projections, Recurrent, SmallWeights
from fleetx.ops import Operand
from fleetx.spec.block import Tensors
from fleetx.spec.recurrent import DeltaRuleSpec

_SMALL = "conv", "A_log", "dt_bias", "gated_norm"  # in the order of `ops.DeltaWeights`


class GatedDeltaNet(Recurrent):
    """Ranks divide the key heads, each of which comes with its value heads."""

    def __init__(
        self, spec: DeltaRuleSpec, tensors: Tensors, layout: Layout, recompute: str | None = None
    ) -> None:
        super().__init__(tensors["out_proj"], layout, recompute)
        ranks, self.epsilon = layout.mp.size, spec.norm.epsilon
        self.key_heads = spec.key_value_heads // ranks
        self.state_shapes = [
            (spec.taps - 1, spec.channels // ranks),
            (spec.heads // ranks, spec.key_size, spec.head_size),
        ]
        self.qkvz_proj = Linear(tensors["qkvz_proj"], layout)
        self.ba_proj = Linear(tensors["ba_proj"], layout)
        self.ba_proj.keeps_float32 = True
        self.small = SmallWeights({key: tensors[key] for key in _SMALL}, layout)

    def project(self, x: Tensor | Operand) -> Projections:
        x = Operand.of(mappings.column_parallel_input(x, self.layout))
        projections = []
        for layer, tensor in zip((self.qkvz_proj, self.ba_proj), ops.fork(x.tensor), strict=True):
            y = layer(replace(x, tensor=tensor))
            by_head = y.reshape([0, 0, self.key_heads, y.shape[2] // self.key_heads])
            projections.append(mappings.ulysses_scatter(by_head, 2, self.layout.sep))
        return projections

    def mix_segments(self, x: Projections, tree: ops.Tree | None) -> Tensor | Operand:
        qkvz, ba = x
        return ops.gated_delta_rule(qkvz, ba, self._weights(), self.epsilon, tree)

    def mix_from_slots(
        self, x: Projections, stores: Sequence[Tensor], carry: ops.Carry
    ) -> Tensor | Operand:
        qkvz, ba = x
        return ops.carried_delta_rule(qkvz, ba, self._weights(), self.epsilon, stores, carry)

    def mix_from_state(
        self, x: Projections, state: Sequence[Tensor] | None, real: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        qkvz, ba = x
        return ops.dense_delta_rule(qkvz, ba, self._weights(), self.epsilon, state, real)

    def is_replayable(self) -> bool:
        return True

    def _weights(self) -> ops.DeltaWeights:
        return ops.DeltaWeights(*self.small.own())
