"""LoRA: a frozen linear layer's weight gets the trained update alpha / rank x A B."""

from dataclasses import replace

from paddle import Tensor

from fleetx import ops
from fleetx.distributed import zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.context import block_context
from fleetx.nn.layer import Layer
from fleetx.spec.tensor import LoraSpec, TensorSpec


class LoRA(Layer):
    def __init__(self, weight: TensorSpec, spec: LoraSpec, layout: Layout) -> None:
        super().__init__()
        self.layout, self.scale = layout, spec.alpha / spec.rank
        self._weight, self.dropout = weight, spec.dropout
        self.a, self.b = (create_parameter(x, layout) for x in weight.lora_factors(spec.rank))
        if weight.split_axis is not None:  # the unsharded factor meets only a shard of the other
            place(self.b if weight.is_row_parallel else self.a, "mp", Placement.PARTIAL)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The adapted layer's whole result."""
        with zero.gathered(self.a, self.layout) as a, zero.gathered(self.b, self.layout) as b:
            return ops.lora_linear(x, weight, bias, a, b, self.scale, self._dropped(x))

    def _dropped(self, x: Tensor) -> Tensor | None:
        if not (self.training and self.dropout):
            return None
        # A linear layer gets all of a rank's tokens, and if it is row-parallel some of the columns.
        places = block_context.get().dropout_places(
            x, replace(self.layout, sequence_parallel=False)
        )
        first = self.layout.mp.rank * x.shape[-1] * self._weight.is_row_parallel
        layer_name = f"{self._weight.layer_name}.lora_dropout"
        mask = ops.DropoutMask(self.dropout, layer_name, *places, first_column=first)
        return ops.dropout_add(x, None, None, mask)
