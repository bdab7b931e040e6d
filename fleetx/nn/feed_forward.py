"""The feed-forward half of a dense block."""

from paddle import Tensor

from fleetx import ops
from fleetx.common.errors import InputError, either
from fleetx.distributed import mappings
from fleetx.distributed.mesh import Layout
from fleetx.nn.layer import BiasPending, Layer
from fleetx.nn.linear import ColumnParallelLinear, RowParallelLinear
from fleetx.ops.activation import FUNCTIONS
from fleetx.spec.feed_forward import Clamp
from fleetx.spec.tensor import TensorSpec


class MLP(Layer):
    """Two linear layers around an activation. The result is meant for a `Residual`.

    It is gated if `up` is [width, 2, inner], with the gate first. With `silu` that is SwiGLU.
    A `clamp` makes it gpt-oss's GLU instead.
    """

    def __init__(
        self,
        up: TensorSpec,
        down: TensorSpec,
        layout: Layout,
        activation: str = "gelu_new",
        clamp: Clamp | None = None,
    ) -> None:
        if activation not in FUNCTIONS:
            raise InputError(f"MLP has no activation {activation!r}; use {either(FUNCTIONS)}")
        if up.split_axis != len(up.shape) - 1:
            raise InputError(f"MLP needs split_axis={len(up.shape) - 1} in the spec of {up.name}")
        super().__init__()
        self.layout, self.activation = layout, ops.Activation(activation, len(up.shape) == 3, clamp)
        self.up, self.down = ColumnParallelLinear(up, layout), RowParallelLinear(down, layout)

    def forward(self, x: Tensor | ops.Operand) -> BiasPending:
        y = self.down.matmul_after(self.activation, self.up(x, add_bias=False), self.up.bias)
        return BiasPending(mappings.reduce_from_tensor_parallel(y, self.layout), self.down.bias)

    def is_replayable(self) -> bool:
        return True
