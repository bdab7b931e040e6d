"""Rotary positions (RoPE) for qkv[batch, length, key heads, group + 2, dim], with QK norm."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fleetx.ops import gpu
from fleetx.ops.gpu import to_device
from fleetx.ops.norm import norm
from fleetx.ops.runtime import bfloat16, native
from fleetx.ops.runtime.differentiable import Function, KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy

Numbers = NDArray[np.int64]


class Rotation(NamedTuple):
    """It turns a head's first channels, and pairs their halves unless it is `interleaved`."""

    frequencies: NDArray[np.float32]  # one for each pair
    amplitude: float = 1.0  # multiplies the channels that turn
    epsilon: float = 0.0  # of the norms
    gain: float = 1.0  # multiplies the other channels
    interleaved: bool = False
    long_frequencies: NDArray[np.float32] | None = None  # for all tokens of a sequence
    border: int = 0  # that has more than so many
    norms_values: bool = False  # by an RMSNorm without weights
    only_queries: bool = False  # the keys and values are another block's, and stay as they are


def rope(
    qkv: Tensor,
    positions: Any,
    rotation: Rotation,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    lasts: Any = None,
) -> Tensor | Operand:
    """Turns queries and keys by `positions[batch, length]`, or by their places if that is None.

    With the weights, an RMSNorm of each query and key comes first. `lasts[batch, length or 1]` has
    the last position of each token's sequence, unless all sequences are as long as the rows.
    """
    if (k_weight is None) != (q_weight is None or rotation.only_queries):
        raise ValueError("the keys need a norm if, and only if, they turn and the queries have one")
    if native.serves(qkv):
        y_copy = bfloat16.empty_copy(*qkv.shape)
        y = _Rope.run(qkv, q_weight, k_weight, y_copy, positions, lasts, rotation)
        return with_copy(y, y_copy)
    with paddle.amp.auto_cast(enable=False):
        still = 2 if rotation.only_queries else 1
        turning, rest = qkv.split([qkv.shape[3] - still, still], axis=3)
        if rotation.norms_values and not rotation.only_queries:
            rest = norm(rest, paddle.ones(qkv.shape[4:], "float32"), None, rotation.epsilon)
        if q_weight is not None and k_weight is None:
            turning = norm(turning, q_weight, None, rotation.epsilon)
        elif q_weight is not None:
            parts = zip(turning.split([qkv.shape[3] - 2, 1], 3), (q_weight, k_weight), strict=True)
            turning = paddle.concat([norm(x, w, None, rotation.epsilon) for x, w in parts], 3)
        turn = partial(_turned, positions=positions, rotation=rotation, lasts=lasts)
        return paddle.concat([_partly(turn, turning, rotation), rest], 3)


def rope_last(x: Tensor, positions: Any, rotation: Rotation, lasts: Any = None) -> Tensor:
    """Turns the last channels of x[batch, length, ..., dim] instead, and leaves the others."""
    if native.serves(x):
        return _RopeLast.run(x, positions, lasts, rotation)
    size, (*heads, dim) = 2 * len(rotation.frequencies), x.shape[2:]
    with paddle.amp.auto_cast(enable=False):
        x = x.reshape([0, 0, math.prod(heads), 1, dim])
        *rest, last = x.split([dim - size, size], axis=4) if size < dim else [x]
        turned = paddle.concat([*rest, _turned(last, positions, rotation, lasts)], 4)
        return turned.reshape([0, 0, *heads, dim])


def _partly(turn: Function, x: Tensor, rotation: Rotation) -> Tensor:
    """Gives `turn` the channels that turn."""
    size, dim = 2 * len(rotation.frequencies), x.shape[4]
    if size in (0, dim):
        return turn(x) if size else x * rotation.gain
    first, rest = x.split([size, dim - size], axis=4)
    return paddle.concat([turn(first), rest if rotation.gain == 1 else rest * rotation.gain], 4)


def _turned(x: Tensor, positions: Any, rotation: Rotation, lasts: Any) -> Tensor:
    """All channels of x[batch, length, key heads, members, size]."""
    if gpu.fuses("fused_rotary_position_embedding", x):
        return _fused_turned(x, positions, rotation, lasts)
    cos, sin = (table.unsqueeze([2, 3]) for table in _cos_and_sin(x, positions, rotation, lasts))
    is_interleaved, pairs = rotation.interleaved, len(rotation.frequencies)
    a, b = x.reshape([0, 0, 0, 0, pairs, 2]).unbind(5) if is_interleaved else x.split(2, axis=4)
    turned = [a * cos - b * sin, b * cos + a * sin]
    return paddle.stack(turned, 5).flatten(4) if is_interleaved else paddle.concat(turned, 4)


def _cos_and_sin(qkv: Tensor, positions: Any, rotation: Rotation, lasts: Any) -> list[Tensor]:
    """[batch or 1, length, pairs], from float32: 16 bits would merge neighbouring positions."""

    def steps(frequencies: NDArray[np.float32]) -> Tensor:
        return _uploaded(frequencies.tobytes()) if gpu.holds(qkv) else to_device(frequencies)

    def column(numbers: Any) -> Tensor:
        return (to_device(numbers) if isinstance(numbers, np.ndarray) else numbers).unsqueeze(2)

    frequencies = steps(rotation.frequencies)
    if rotation.long_frequencies is not None:
        lasts = np.array([[qkv.shape[1] - 1]]) if lasts is None else lasts
        is_long = (column(lasts) >= rotation.border).astype("float32")
        frequencies = is_long * steps(rotation.long_frequencies) + (1 - is_long) * frequencies
    positions = np.arange(qkv.shape[1])[None] if positions is None else positions
    angles = column(positions).astype("float32") * frequencies
    return [(x * rotation.amplitude).astype(qkv.dtype) for x in (angles.cos(), angles.sin())]


@cache
def _uploaded(frequencies: bytes) -> Tensor:
    return to_device(np.frombuffer(frequencies, np.float32).copy())


def _fused_turned(x: Tensor, positions: Any, rotation: Rotation, lasts: Any) -> Tensor:
    """The kernel's table is the same for all rows of a batch, so here they make one long row."""
    batch, length, key_heads, members, size = x.shape

    def table(pairs: Tensor) -> Tensor:
        twice = paddle.stack([pairs.expand([batch, length, -1])] * 2, 2 + rotation.interleaved)
        return twice.reshape([1, batch * length, 1, size])

    settings = (field.tobytes() if isinstance(field, np.ndarray) else field for field in rotation)
    cos, sin = gpu.shared(
        positions if lasts is None else lasts,
        (batch, length, x.dtype, *settings),
        lambda: [table(pairs) for pairs in _cos_and_sin(x, positions, rotation, lasts)],
    )
    row = x.reshape([1, batch * length, key_heads * members, size])
    # Paddle's "neox style" pairs neighbouring values, not the halves.
    turned, _, _ = paddle._C_ops.fused_rotary_position_embedding(
        row, None, None, sin, cos, None, rotation.interleaved, False, 0.0
    )
    return turned.reshape(x.shape)


def _angles(
    shape: list[int], positions: Numbers | None, lasts: Numbers | None, rotation: Rotation
) -> tuple[Any, ...]:
    """The arguments from which the kernels compute them."""
    tokens, pairs = (shape[0], shape[1]), len(rotation.frequencies)
    if 2 * pairs > shape[-1]:
        raise ValueError(f"{pairs} pairs cannot turn in a head of {shape[-1]} channels")
    native.require_shape(positions, *tokens)
    native.constant_on_replay(rotation.frequencies)
    if (long := rotation.long_frequencies) is not None:
        native.require_shape(long, pairs)
        native.constant_on_replay(long)
    if lasts is not None and lasts.shape != tokens:
        lasts = np.broadcast_to(lasts, tokens).copy()
    options = rotation.interleaved + 2 * rotation.norms_values + 4 * rotation.only_queries
    turning = rotation.border, pairs, options, float(rotation.amplitude)
    return positions, lasts, rotation.frequencies, long, *turning


class _RopeLast(KernelOp):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, positions: Numbers | None, lasts: Numbers | None, rotation: Rotation
    ) -> Tensor:
        batch, length, *heads, dim = shape = x.shape
        sizes = batch * length, length, math.prod(heads), dim
        ctx.settings = *_angles(shape, positions, lasts, rotation), *sizes
        native.call("rope_last", x, y := native.empty(*shape), 1.0, *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        dx = native.empty(*dy.shape)
        native.call("rope_last", dy.contiguous(), dx, -1.0, *ctx.settings)
        return dx


class _Rope(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        y_copy: Tensor | None,
        positions: Numbers | None,
        lasts: Numbers | None,
        rotation: Rotation,
    ) -> Tensor:
        batch, length, heads, members, dim = shape = qkv.shape
        native.require_shape(q_weight, dim)
        native.require_shape(k_weight, dim)
        ctx.settings = (
            *_angles(shape, positions, lasts, rotation),
            *(float(rotation.gain), float(rotation.epsilon)),
            *(batch * length, length, heads, members - 2, dim),
        )
        y, copy, kept = native.empty(*qkv.shape), None, None
        if q_weight is not None or rotation.norms_values:  # only a norm's backward pass needs it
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
