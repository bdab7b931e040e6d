"""LayerNorm, RMSNorm, and a stored scalar."""

from paddle import Tensor, nn

from fleetx import ops
from fleetx.common.errors import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import create_parameter
from fleetx.nn.layer import Layer
from fleetx.spec.tensor import TensorSpec


class Norm(Layer, nn.LayerNorm):
    """LayerNorm if the spec has a bias, and else RMSNorm.

    It subclasses Paddle's LayerNorm, so that mixed precision leaves its weights in float32.
    """

    def __init__(self, spec: TensorSpec, layout: Layout, epsilon: float = 1e-5) -> None:
        if spec.role != "norm":
            raise InputError(
                f"{type(self).__name__} needs the role norm in the spec of {spec.name}"
            )
        super().__init__(spec.size, weight_attr=False, bias_attr=False)
        self.epsilon, self.weight = epsilon, create_parameter(spec, layout)
        self.bias = create_parameter(spec.bias, layout) if spec.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.epsilon)

    def open_branch(self, x: Tensor) -> tuple[Tensor | ops.Operand, Tensor]:
        """Starts a residual branch: the result for its linear layers, and the `x` to add it to.

        `x` gets two gradients: the branch's and the skip connection's. With the returned `x`, the
        norm's backward kernel adds them up, which saves a pass.
        """
        return ops.norm_and_residual(x, self.weight, self.bias, self.epsilon)

    def close_branch(self, x: Tensor, branch: Tensor) -> Tensor:
        """x + norm(branch) in one op."""
        return ops.add_norm(x, branch, self.weight, self.bias, self.epsilon)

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


class Scalar(Layer):
    """Multiplies by one value, which is not trained."""

    keeps_float32 = True

    def __init__(self, spec: TensorSpec, layout: Layout) -> None:
        super().__init__()
        self.weight = create_parameter(spec, layout)

    def forward(self, x: Tensor) -> Tensor:
        return ops.scale_by(x, self.weight)

    def is_replayable(self) -> bool:
        return True
