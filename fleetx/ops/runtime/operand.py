"""What an op hands to the matmuls that follow it, where that is more than a tensor."""

from collections.abc import Callable
from dataclasses import dataclass

from paddle import Tensor
from paddle.pir import Value

from fleetx.ops.runtime import bfloat16, native


@dataclass(slots=True)  # Paddle would take a tuple for a list of differentiable inputs
class Operand:
    """A contiguous input of matmuls, with what saves them time or memory.

    An op that takes one also takes a plain tensor, and gives the same values.
    """

    tensor: Tensor
    rounded: Tensor | None = None  # in bfloat16, as the kernel that wrote the tensor left it
    # Under sequence parallelism, backward keeps only this rank's tokens, and gathers them again.
    own_tokens: Tensor | None = None
    gather: Callable[[Tensor], Tensor] = lambda kept: kept
    # Backward calls it with the tensor's gradient, whose collective then overlaps the weight's.
    start_reduction: Callable[[Tensor], None] = lambda gradient: None

    @classmethod
    def of(cls, x: "Tensor | Operand") -> "Operand":
        if isinstance(x, Operand):
            return x
        return cls(x if type(x) is Value else x.contiguous())  # in a graph, it would only warn

    @property
    def shape(self) -> list[int]:
        return self.tensor.shape

    def reshape(self, shape: list[int]) -> "Operand":
        rounded = None if self.rounded is None else self.rounded.reshape(shape)
        return Operand(self.tensor.reshape(shape), rounded)

    def factor(self) -> Tensor:
        """The values in the type that a CPU's matmuls take. Only kernels may read the result."""
        if not bfloat16.is_on():
            return self.tensor
        if self.rounded is None:
            self.rounded = bfloat16.rounded(self.tensor)
        return self.rounded

    def kept(self, whole: Tensor) -> Tensor:
        """What to save for backward in place of `whole`. There `gather` restores the values."""
        return whole if self.own_tokens is None else self.own_tokens


def tensor_of(x: Tensor | Operand) -> Tensor:
    return x.tensor if isinstance(x, Operand) else x


def with_copy(y: Tensor, rounded: Tensor | None) -> Tensor | Operand:
    """A kernel's result, with the bfloat16 copy that it wrote, if any."""
    if rounded is None:
        return y
    native.pair_on_replay(y, rounded)
    return Operand(y, rounded)
