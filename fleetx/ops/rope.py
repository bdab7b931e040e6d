"""Rotary positions (RoPE) for qkv[batch, length, key heads, group + 2, dim], with QK norm."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.gpu import to_device
from fleetx.ops.norm import norm, reference_norm
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy

NormWeights = tuple[Tensor | None, Tensor | None]  # of the queries, and of the keys


class Rotation(NamedTuple):
    frequencies: NDArray[np.float32]  # [dim / 2]
    amplitude: float = 1.0
    epsilon: float = 0.0  # of the QK norm


def rope(
    qkv: Tensor,
    positions: Any,
    rotation: Rotation,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
) -> Tensor | Operand:
    """Turns queries and keys by `positions[batch, length]`, or by their places if that is None.

    With the weights, an RMSNorm of each query and key comes first.
    """
    if native.serves(qkv):
        y_copy = bfloat16.empty_copy(*qkv.shape)
        return with_copy(_Rope.run(qkv, q_weight, k_weight, y_copy, positions, rotation), y_copy)
    if gpu.fuses("fused_rotary_position_embedding", qkv):
        return _fused_rope(qkv, positions, rotation, (q_weight, k_weight))
    return reference_rope(qkv, positions, rotation, (q_weight, k_weight))


def reference_rope(qkv: Tensor, positions: Any, rotation: Rotation, weights: NormWeights) -> Tensor:
    with paddle.amp.auto_cast(enable=False):
        cos, sin = (x.unsqueeze([2, 3]) for x in _cos_and_sin(qkv, positions, rotation))

        def turn(x: Tensor, weight: Tensor | None) -> Tensor:
            x = x if weight is None else reference_norm(x, weight, None, rotation.epsilon)
            first, second = x.split(2, axis=4)
            return paddle.concat([first * cos - second * sin, second * cos + first * sin], 4)

        queries, key, value = qkv.split([qkv.shape[3] - 2, 1, 1], axis=3)
        return paddle.concat([turn(queries, weights[0]), turn(key, weights[1]), value], 3)


def _cos_and_sin(qkv: Tensor, positions: Any, rotation: Rotation) -> list[Tensor]:
    """[batch or 1, length, dim / 2], from float32: 16 bits would merge neighbouring positions."""
    positions = np.arange(qkv.shape[1])[None] if positions is None else positions
    positions = to_device(positions) if isinstance(positions, np.ndarray) else positions
    frequencies = rotation.frequencies
    on_device = _uploaded(frequencies.tobytes()) if gpu.holds(qkv) else to_device(frequencies)
    angles = positions.astype("float32").unsqueeze(2) * on_device
    return [(x * rotation.amplitude).astype(qkv.dtype) for x in (angles.cos(), angles.sin())]


@cache
def _uploaded(frequencies: bytes) -> Tensor:
    return to_device(np.frombuffer(frequencies, np.float32).copy())


def _fused_rope(qkv: Tensor, positions: Any, rotation: Rotation, weights: NormWeights) -> Tensor:
    """The kernel's table is the same for all rows of a batch, so here they make one long row."""
    batch, length, key_heads, members, dim = qkv.shape

    def tables() -> list[Tensor]:
        halves = (x.expand([batch, length, -1]) for x in _cos_and_sin(qkv, positions, rotation))
        return [paddle.concat([x, x], 2).reshape([1, batch * length, 1, dim]) for x in halves]

    key = batch, length, qkv.dtype, rotation.frequencies.tobytes(), rotation.amplitude
    with paddle.amp.auto_cast(enable=False):
        cos, sin = gpu.shared(positions, key, tables)
        turning, value = qkv.split([members - 1, 1], axis=3)
        if weights[0] is not None:
            pairs = zip(turning.split([members - 2, 1], axis=3), weights, strict=True)
            turning = paddle.concat([norm(x, w, None, rotation.epsilon) for x, w in pairs], 3)
        row = turning.reshape([1, batch * length, key_heads * (members - 1), dim])
        # Paddle's "neox style" pairs neighbouring values, not the halves.
        turned, _, _ = paddle._C_ops.fused_rotary_position_embedding(
            row, None, None, sin, cos, None, False, False, 0.0
        )
        return paddle.concat([turned.reshape(turning.shape), value], 3)


class _Rope(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        y_copy: Tensor | None,
        positions: NDArray[np.int64] | None,
        rotation: Rotation,
    ) -> Tensor:
        (batch, length, heads, members, dim), frequencies = qkv.shape, rotation.frequencies
        native.require_shape(qkv, batch, length, heads, members, 2 * len(frequencies))
        native.require_shape(positions, batch, length)
        native.require_shape(q_weight, dim)
        native.require_shape(k_weight, dim)
        native.constant_on_replay(frequencies)
        ctx.settings = (
            *(positions, frequencies, float(rotation.amplitude), float(rotation.epsilon)),
            *(batch * length, length, heads, members - 2, dim),
        )
        y, copy, kept = native.empty(*qkv.shape), None, None
        if q_weight is not None:  # only the norm's backward pass needs the input
            kept = qkv if (copy := bfloat16.empty_copy(*qkv.shape)) is None else copy
        keep(ctx, [qkv, q_weight, k_weight, y_copy], kept, q_weight, k_weight)
        native.call("rope_forward", qkv, q_weight, k_weight, y, copy, y_copy, *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, *weights), dy = take_saved(ctx), dy.contiguous()
        gradients = [native.empty_like(tensor) for tensor in (dy, *weights)]
        native.call(
            "rope_backward", qkv, bfloat16.holds(qkv), *weights, dy, *gradients, *ctx.settings
        )
        return hand_back(ctx, *gradients, None)
