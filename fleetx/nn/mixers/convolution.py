"""A short causal convolution between two gates. Its state is the convolution's last inputs."""

from collections.abc import Sequence

from paddle import Tensor

from fleetx import ops
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.linear import ColumnParallelLinear
from fleetx.nn.mixers.recurrent import Projections, Recurrent, SmallWeights
from fleetx.ops import Operand
from fleetx.spec.block import Tensors
from fleetx.spec.recurrent import ConvolutionSpec


class GatedConvolution(Recurrent):
    """Ranks divide the channels."""

    def __init__(
        self, spec: ConvolutionSpec, tensors: Tensors, layout: Layout, recompute: str | None = None
    ) -> None:
        super().__init__(tensors["out_proj"], layout, recompute)
        self.channels = spec.inner_size // layout.mp.size
        self.state_shapes = [(spec.taps - 1, self.channels)]
        self.in_proj = ColumnParallelLinear(tensors["in_proj"], layout)
        conv = tensors["conv"]
        bias = {"bias": conv.bias} if conv.bias else {}
        self.small = SmallWeights({"conv": conv} | bias, layout)

    def project(self, x: Tensor | Operand) -> Projections:
        gated = self.in_proj(x).reshape([0, 0, 3, self.channels])
        return [mappings.ulysses_scatter(gated, 3, self.layout.sep)]

    def mix_segments(self, x: Projections, tree: ops.Tree | None) -> Tensor | Operand:
        return ops.gated_convolution(x[0], *self._filter(), tree)

    def mix_from_slots(
        self, x: Projections, stores: Sequence[Tensor], carry: ops.Carry
    ) -> Tensor | Operand:
        return ops.carried_convolution(x[0], *self._filter(), stores[0], carry)

    def mix_from_state(
        self, x: Projections, state: Sequence[Tensor] | None, real: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        return ops.dense_convolution(x[0], *self._filter(), state, real)

    def is_replayable(self) -> bool:
        return True

    def _filter(self) -> tuple[Tensor, Tensor | None]:
        weight, *bias = self.small.own()
        return weight, bias[0] if bias else None
