"""Layer normalization."""

from paddle import Tensor, nn

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import create_parameter
from fleetx.nn.layer import Layer
from fleetx.spec.tensor import TensorSpec

_SKIP = "skip_connection"


class LayerNorm(Layer, nn.LayerNorm):
    """It subclasses Paddle's, so that mixed precision treats it as a norm."""

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        if spec.role != "norm" or spec.bias is None:
            raise InputError(
                f"LayerNorm needs the role norm and has_bias in the spec of {spec.name}"
            )
        super().__init__(spec.size)
        self.weight, self.bias = create_parameter(spec, layout), create_parameter(spec.bias, layout)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias)

    def is_replayable(self) -> bool:
        return True


class PreNorm(LayerNorm):
    """The norm at the start of a residual branch. A `Residual` on the same input must follow.

    That input gets two gradients: the branch's and the skip connection's. The norm's backward
    kernel adds them up, which saves a pass. So the norm leaves an alias of its input on it, and
    `Residual` adds the branch to that alias.
    """

    def forward(self, x: Tensor) -> Tensor:
        y, alias = ops.norm_and_residual(x, self.weight, self.bias)
        if alias is not x:
            setattr(x, _SKIP, alias)
        return y

    is_replayable = LayerNorm.is_replayable


def skip_connection(x: Tensor) -> Tensor:
    """`x`, or the alias that a `PreNorm` left on it."""
    return getattr(x, "__dict__", {}).pop(_SKIP, x)
