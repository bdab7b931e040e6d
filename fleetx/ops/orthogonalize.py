"""Muon's Newton-Schulz iteration, which takes a matrix's singular values near to 1."""

import paddle
from paddle import Tensor

from fleetx.ops.runtime import native

_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor, epsilon: float, gain: float) -> Tensor:
    """Each of the float32 matrices[count, rows, columns], times `gain`. It may work in place.

    Not in bfloat16, whose rounding would let runs in different layouts drift apart.
    """
    if not native.serves(matrices):
        return reference_orthogonalize(matrices, epsilon, gain)
    native.call("orthogonalize", matrices, float(epsilon), float(gain), *matrices.shape)
    return matrices


def reference_orthogonalize(matrices: Tensor, epsilon: float, gain: float) -> Tensor:
    (a, b, c), is_tall = _COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    squares = matrices.square().sum(2, keepdim=True).sum(1, keepdim=True)  # one long sum is coarse
    x = matrices / squares.sqrt().clip(min=epsilon)
    for _ in range(_STEPS):
        gram = paddle.matmul(x, x, is_tall, not is_tall)
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if is_tall else factor @ x)
    return gain * x
