"""The feed-forward half of a block."""

from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.linear import ColumnParallelLinear, RowParallelLinear
from fleetx.spec.tensor import TensorSpec


class MLP(Layer):
    """Two linear layers around a GELU. The result is meant for a `Residual`."""

    def __init__(self, up: TensorSpec, down: TensorSpec, layout: Layout) -> None:
        if not up.has_bias:
            raise InputError(f"MLP needs has_bias in the spec of {up.name}")
        super().__init__()
        self.layout = layout
        self.up, self.down = ColumnParallelLinear(up, layout), RowParallelLinear(down, layout)

    def forward(self, x: Tensor) -> BiasPending:
        y = self.down.matmul_after_gelu(self.up(x, add_bias=False), self.up.bias)
        return BiasPending(mappings.reduce_from_tensor_parallel(y, self.layout), self.down.bias)

    def is_replayable(self) -> bool:
        return True
