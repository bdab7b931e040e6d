"""LayerNorm and RMSNorm."""

from paddle import Tensor, nn

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import create_parameter
from fleetx.nn.layer import Layer
from fleetx.spec.tensor import TensorSpec

_SKIP = "skip_connection"


class Norm(Layer, nn.LayerNorm):
    """LayerNorm if the spec has a bias, and else RMSNorm.

    It subclasses Paddle's LayerNorm, so that mixed precision leaves its weights in float32.
    """

    def __init__(self, spec: TensorSpec, layout: Layout, epsilon: float = 1e-5) -> None:
        if spec.role != "norm":
            raise InputError(
                f"{type(self).__name__} needs the role norm in the spec of {spec.name}"
            )
        super().__init__(spec.size)
        self.epsilon, self.weight = epsilon, create_parameter(spec, layout)
        self.bias = create_parameter(spec.bias, layout) if spec.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.epsilon)

    def is_replayable(self) -> bool:
        return True


class LayerNorm(Norm):
    def __init__(self, spec: TensorSpec, layout: Layout, epsilon: float = 1e-5) -> None:
        if not spec.has_bias:
            raise InputError(f"LayerNorm needs has_bias in the spec of {spec.name}")
        super().__init__(spec, layout, epsilon)

    is_replayable = Norm.is_replayable


class RMSNorm(Norm):
    def __init__(self, spec: TensorSpec, layout: Layout, epsilon: float = 1e-6) -> None:
        if spec.has_bias:
            raise InputError(f"RMSNorm has no bias, but the spec of {spec.name} has")
        super().__init__(spec, layout, epsilon)

    is_replayable = Norm.is_replayable


class PreNorm(Norm):
    """The norm at the start of a residual branch. A `Residual` on the same input must follow.

    That input gets two gradients: the branch's and the skip connection's. The norm's backward
    kernel adds them up, which saves a pass. So the norm leaves an alias of its input on it, and
    `Residual` adds the branch to that alias.
    """

    def forward(self, x: Tensor) -> Tensor:
        y, alias = ops.norm_and_residual(x, self.weight, self.bias, self.epsilon)
        if alias is not x:
            setattr(x, _SKIP, alias)
        return y

    is_replayable = Norm.is_replayable


def skip_connection(x: Tensor) -> Tensor:
    """`x`, or the alias that a `PreNorm` left on it."""
    return getattr(x, "__dict__", {}).pop(_SKIP, x)
