"""The base of the recurrent mixers, whose state has one size however long the sequence is."""

from collections.abc import Sequence
from functools import partial

import paddle
from paddle import Tensor

from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.layer import BiasPending, Layer, recomputed
from fleetx.nn.linear import RowParallelLinear
from fleetx.ops import Operand
from fleetx.spec.block import Tensors
from fleetx.spec.tensor import TensorSpec

Projections = Sequence[Tensor]  # each [batch, length, ...], with this rank's heads


class Recurrent(Layer):
    """A subclass projects the input, and follows the protocol `RecurrentMixer`.

    Heads never meet, so a parallel rank runs its own over all positions, and passes on no state.
    The result is meant for a `Residual`.
    """

    def __init__(self, out: TensorSpec, layout: Layout, recompute: str | None) -> None:
        super().__init__()
        self.layer_name, self.layout = out.layer_name.rpartition(".")[0], layout
        self.recompute, self.out_proj = recompute, RowParallelLinear(out, layout)

    def project(self, x: Tensor | Operand) -> Projections:
        """Of all positions, also under context parallelism."""
        raise NotImplementedError

    def forward(self, x: Tensor | Operand, context: Context = WHOLE_ROWS) -> BiasPending:
        mix = partial(self._mix, context=context)
        y = recomputed(mix, x) if self.recompute == "full_attn" else mix(x)
        return BiasPending(y, self.out_proj.bias)

    def _mix(self, x: Tensor | Operand, context: Context) -> Tensor:
        def core(*projections: Tensor) -> Tensor | Operand:
            return context.recur(self, projections)

        inputs = self.project(x)
        y = recomputed(core, *inputs) if self.recompute == "core_attn" else core(*inputs)
        return self.out_proj(mappings.ulysses_gather_heads(y, self.layout.sep), add_bias=False)


class SmallWeights(Layer):
    """The float32 vectors of a mixer's op. Their split axes run over the heads."""

    keeps_float32 = True

    def __init__(self, specs: Tensors, layout: Layout) -> None:
        super().__init__()
        self.sep, self._specs = layout.sep, specs
        for key, spec in specs.items():
            setattr(self, key, weight := create_parameter(spec, layout))
            if spec.split_axis is None:  # each rank applies it to its own heads
                place(weight, "mp", Placement.PARTIAL)

    def own(self) -> list[Tensor]:
        """For the heads that this rank runs. Its gradient for the others' is zero."""
        weights = [getattr(self, key) for key in self._specs]
        if self.sep.size == 1:
            return weights
        with paddle.amp.auto_cast(enable=False):
            return [*map(self._own, self._specs.values(), weights)]

    def _own(self, spec: TensorSpec, weight: Tensor) -> Tensor:
        if (axis := spec.split_axis) is None:
            return weight
        parts = weight.reshape([*spec.shape[:axis], -1]).split(self.sep.size, axis)
        return parts[self.sep.rank].flatten()

    def is_replayable(self) -> bool:
        return self.sep.size == 1
