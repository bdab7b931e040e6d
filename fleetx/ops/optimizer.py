"""One optimizer step over many tensors, as a Paddle custom op for CPUs and GPUs.

The op reads no value back from the device. csrc/optimizer/arithmetic.h defines the update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import paddle
from paddle import Tensor

from fleetx.common.compiler import BuildError
from fleetx.ops import gpu
from fleetx.ops.runtime import native

_OWN, _STOCK = GPU_OPS = "fleetx_optimizer_step", "adamw_"  # the second serves without nvcc
_NEWTON_SCHULZ_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


class Rule(IntEnum):
    ADAMW = 0
    ADAM = 1  # adds the decay to the gradient
    SGD = 2
    MOMENTUM = 3

    @property
    def state_names(self) -> tuple[str, ...]:
        return {Rule.SGD: (), Rule.MOMENTUM: ("velocity",)}.get(self, ("moment1", "moment2"))


@dataclass(frozen=True)
class Hyperparameters:
    rule: Rule
    learning_rate: float
    beta1: float = 0.9  # SGD's momentum
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # 0 for no clipping


@dataclass(frozen=True)
class Slot:
    """The tensors that one update changes in place."""

    weight: Tensor  # float32
    state: Sequence[Tensor]  # float32, one for each of the rule's state names
    decays: bool = True
    copy: Tensor | None = None  # receives the new weight in float16 or bfloat16


@dataclass(frozen=True)
class Scalars:
    """Tensors of one value each."""

    sum_squares: Tensor  # float64, of all gradients as stored; skips the step unless finite
    divisor: Tensor  # float64; true gradient = stored gradient / divisor
    updates: Tensor  # int64, applied so far; a step that is not skipped adds 1


def sum_squares(gradients: Sequence[Tensor], replicas: int = 1) -> Tensor:
    """A float64 tensor of one value. A gradient is the sum of its `replicas` leading slices."""
    if _has_kernel(gradients[0]):
        return _run("fleetx_sum_squares", list(gradients), replicas)[0]
    if gpu.fuses(_STOCK, gradients[0]):
        sums = [paddle._C_ops.squared_l2_norm(_summed(x, replicas)) for x in gradients]
        return paddle.stack(sums).astype("float64").sum().reshape([1])
    return reference_sum_squares(gradients, replicas)


def reference_sum_squares(gradients: Sequence[Tensor], replicas: int = 1) -> Tensor:
    sums = [_summed(gradient, replicas).astype("float64").square().sum() for gradient in gradients]
    return paddle.stack(sums).sum().reshape([1])


@paddle.no_grad()
def step(
    slots: Sequence[Slot],
    gradients: Sequence[Tensor],
    h: Hyperparameters,
    scalars: Scalars,
    replicas: int = 1,
) -> None:
    """Unscales, clips and applies the gradients, in one pass."""
    # Paddle drops a list that starts with an empty tensor.
    held = [number for number, slot in enumerate(slots) if 0 not in slot.weight.shape]
    slots, gradients = [slots[n] for n in held], [gradients[n] for n in held]
    if not (slots and _has_kernel(gradients[0])):
        is_stock = slots and h.rule == Rule.ADAMW and gpu.fuses(_STOCK, gradients[0])
        (_stock_adamw if is_stock else reference_step)(slots, gradients, h, scalars, replicas)
        return
    _run(
        _OWN,
        [slot.weight for slot in slots],
        [state for slot in slots for state in slot.state] or None,
        [slot.copy for slot in slots if slot.copy is not None] or None,
        scalars.updates,
        list(gradients),
        scalars.sum_squares,
        scalars.divisor,
        [int(slot.decays) for slot in slots],
        [int(slot.copy is not None) for slot in slots],
        replicas,
        int(h.rule),
        *map(float, (h.learning_rate, h.beta1, h.beta2, h.epsilon, h.weight_decay, h.clip_norm)),
    )


@paddle.no_grad()
def reference_step(
    slots: Sequence[Slot],
    gradients: Sequence[Tensor],
    h: Hyperparameters,
    scalars: Scalars,
    replicas: int = 1,
) -> None:
    applied, factor = scalars.sum_squares.isfinite(), _factor(h, scalars)
    count = (scalars.updates + 1).astype("float64")
    correction1, correction2 = (
        (1 - paddle.full_like(count, beta) ** count).astype("float32")
        for beta in (h.beta1, h.beta2)
    )
    for slot, stored in zip(slots, gradients, strict=True):
        weight, decay = slot.weight, h.weight_decay if slot.decays else 0.0
        direction = _summed(stored, replicas).reshape(weight.shape) * factor
        if h.rule == Rule.ADAM:
            direction, decay = direction + decay * weight, 0.0
        state = []
        if h.rule == Rule.MOMENTUM:
            direction = h.beta1 * slot.state[0] + direction
            state = [direction]
        elif h.rule != Rule.SGD:
            mean = h.beta1 * slot.state[0] + (1 - h.beta1) * direction
            variance = h.beta2 * slot.state[1] + (1 - h.beta2) * direction.square()
            direction = mean / correction1 / ((variance / correction2).sqrt() + h.epsilon)
            state = [mean, variance]
        updated = weight - h.learning_rate * (decay * weight + direction)
        for old, new in zip([weight, *slot.state], [updated, *state], strict=True):
            paddle.assign(paddle.where(applied, new, old).reshape(old.shape), old)
        if slot.copy is not None:
            paddle.assign(weight.astype(slot.copy.dtype).reshape(slot.copy.shape), slot.copy)
    scalars.updates.add_(applied.astype("int64"))


def orthogonalize(matrices: Tensor, epsilon: float, gain: float) -> Tensor:
    """Muon's Newton-Schulz iteration, which takes singular values near to `gain`.

    For each of the float32 matrices[count, rows, columns]. It may work in place.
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
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = paddle.matmul(x, x, is_tall, not is_tall)
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if is_tall else factor @ x)
    return gain * x


def _stock_adamw(
    slots: Sequence[Slot],
    gradients: Sequence[Tensor],
    h: Hyperparameters,
    scalars: Scalars,
    replicas: int,
) -> None:
    """Paddle's kernel takes a tenth of the reference's launches, but the host waits once."""
    if not scalars.sum_squares.isfinite().item():
        return
    factor, count = _factor(h, scalars), scalars.updates.item() + 1
    rate, *powers = (
        paddle.full([1], x, "float32") for x in (h.learning_rate, h.beta1**count, h.beta2**count)
    )
    for slot, stored in zip(slots, gradients, strict=True):
        gradient = _summed(stored, replicas).reshape(slot.weight.shape) * factor
        paddle._C_ops.adamw_(
            *(slot.weight, gradient, rate, *slot.state, None, *powers, None, None),
            *(h.beta1, h.beta2, h.epsilon, 1.0, h.weight_decay, slot.decays),
            *(False, 1000, False, True, False),  # the fourth leaves the powers as they are
        )
        if slot.copy is not None:
            paddle.assign(slot.weight.astype(slot.copy.dtype), slot.copy)
    scalars.updates.add_(paddle.ones_like(scalars.updates))


def _has_kernel(gradient: Tensor) -> bool:
    if not gpu.holds(gradient):
        return native.available()
    is_wanted = gpu.fuses(_OWN, gradient)
    if is_wanted and not native.available():
        raise BuildError("it could not be built")  # so the self-check replaces it on all ranks
    return is_wanted


def _factor(h: Hyperparameters, scalars: Scalars) -> Tensor:
    """It unscales and clips the gradients."""
    factor = 1 / scalars.divisor
    if h.clip_norm:
        factor = factor.minimum(h.clip_norm / scalars.sum_squares.sqrt())
    return factor.astype("float32")


def _summed(gradient: Tensor, replicas: int) -> Tensor:
    gradient = gradient.astype("float32")
    return gradient if replicas == 1 else gradient.reshape([replicas, -1]).sum(0)


def _run(op: str, *arguments: Any) -> list[Tensor]:
    # The call that Paddle's generated wrappers make, without its importing them from a file.
    return paddle._C_ops._run_custom_op(op, *arguments)
