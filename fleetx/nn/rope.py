"""Rotary positions, with Qwen3's norm of queries and keys."""

from collections.abc import Sequence

from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import Context
from fleetx.nn.layer import Layer
from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import TensorSpec


class Rotary(Layer):
    """For `SelfAttention`. It has no table of positions, so their number costs nothing."""

    keeps_float32 = True

    def __init__(
        self,
        spec: RopeSpec,
        layout: Layout,
        qk_norms: Sequence[TensorSpec] = (),  # the queries' and the keys'
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__()
        self.rotation = ops.Rotation(spec.frequencies(), spec.amplitude, epsilon)
        weights: list[Tensor | None] = [create_parameter(x, layout) for x in qk_norms]
        self.q_norm, self.k_norm = weights or [None, None]
        for weight in self.parameters():  # each rank applies them to its own heads
            place(weight, "mp", Placement.PARTIAL)

    def forward(self, qkv: Tensor, context: Context) -> Tensor:
        return ops.rope(qkv, context.rotary_positions(), self.rotation, self.q_norm, self.k_norm)

    def is_replayable(self) -> bool:
        return True
