"""LoRA: a frozen linear layer's weight gets the trained update alpha / rank x A B."""

from paddle import Tensor

from fleetx import ops
from fleetx.distributed import zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import Placement, create_parameter, place
from fleetx.nn.layer import Layer
from fleetx.spec.tensor import LoraSpec, TensorSpec


class LoRA(Layer):
    def __init__(self, weight: TensorSpec, spec: LoraSpec, layout: Layout) -> None:
        super().__init__()
        self.layout, self.scale = layout, spec.alpha / spec.rank
        self.a, self.b = (create_parameter(x, layout) for x in weight.lora_factors(spec.rank))
        if weight.split_axis is not None:  # the unsharded factor meets only a shard of the other
            place(self.b if weight.is_row_parallel else self.a, "mp", Placement.PARTIAL)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The adapted layer's whole result."""
        with zero.gathered(self.a, self.layout) as a, zero.gathered(self.b, self.layout) as b:
            return ops.lora_linear(x, weight, bias, a, b, self.scale)
