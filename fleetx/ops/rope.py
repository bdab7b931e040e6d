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
from fleetx.ops.runtime.differentiable import Function, KernelOp, hand_back, keep, take_saved
from fleetx.ops.runtime.operand import Operand, with_copy

NormWeights = tuple[Tensor | None, Tensor | None]  # of the queries, and of the keys


class Rotation(NamedTuple):
    """It turns a head's first channels, and pairs their halves unless it is `interleaved`."""

    frequencies: NDArray[np.float32]  # one for each pair
    amplitude: float = 1.0  # multiplies the channels that turn
    epsilon: float = 0.0  # of the QK norm
    gain: float = 1.0  # multiplies the other channels
    interleaved: bool = False
    long_frequencies: NDArray[np.float32] | None = None  # for all tokens of a sequence
    border: int = 0  # that has more than so many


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
    if native.serves(qkv):
        y_copy = bfloat16.empty_copy(*qkv.shape)
        y = _Rope.run(qkv, q_weight, k_weight, y_copy, positions, lasts, rotation)
        return with_copy(y, y_copy)
    if len(rotation.frequencies) and gpu.fuses("fused_rotary_position_embedding", qkv):
        return _fused_rope(qkv, positions, rotation, (q_weight, k_weight), lasts)
    return reference_rope(qkv, positions, rotation, (q_weight, k_weight), lasts)


def reference_rope(
    qkv: Tensor, positions: Any, rotation: Rotation, weights: NormWeights, lasts: Any = None
) -> Tensor:
    pairs = len(rotation.frequencies)
    with paddle.amp.auto_cast(enable=False):
        tables = _cos_and_sin(qkv, positions, rotation, lasts) if pairs else []
        tables = [x.unsqueeze([2, 3]) for x in tables]

        def turn(x: Tensor) -> Tensor:
            (cos, sin), is_interleaved = tables, rotation.interleaved
            a, b = x.reshape([0, 0, 0, 0, pairs, 2]).unbind(5) if is_interleaved else x.split(2, 4)
            turned = [a * cos - b * sin, b * cos + a * sin]
            return (
                paddle.stack(turned, 5).flatten(4) if is_interleaved else paddle.concat(turned, 4)
            )

        def head(x: Tensor, weight: Tensor | None) -> Tensor:
            x = x if weight is None else reference_norm(x, weight, None, rotation.epsilon)
            return _partly(turn, x, rotation)

        queries, key, value = qkv.split([qkv.shape[3] - 2, 1, 1], axis=3)
        return paddle.concat([head(queries, weights[0]), head(key, weights[1]), value], 3)


def _partly(turn: Function, x: Tensor, rotation: Rotation) -> Tensor:
    """Gives `turn` the channels that turn."""
    size, dim = 2 * len(rotation.frequencies), x.shape[4]
    if size in (0, dim):
        return turn(x) if size else x * rotation.gain
    first, rest = x.split([size, dim - size], axis=4)
    return paddle.concat([turn(first), rest if rotation.gain == 1 else rest * rotation.gain], 4)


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


def _fused_rope(
    qkv: Tensor, positions: Any, rotation: Rotation, weights: NormWeights, lasts: Any
) -> Tensor:
    """The kernel's table is the same for all rows of a batch, so here they make one long row."""
    batch, length, key_heads, members, _ = qkv.shape
    size, tokens = 2 * len(rotation.frequencies), batch * length

    def table(pairs: Tensor) -> Tensor:
        twice = [pairs.expand([batch, length, -1])] * 2
        return paddle.stack(twice, 3 if rotation.interleaved else 2).reshape([1, tokens, 1, size])

    def turn(x: Tensor) -> Tensor:
        row = x.reshape([1, tokens, key_heads * (members - 1), size])
        # Paddle's "neox style" pairs neighbouring values, not the halves.
        turned, _, _ = paddle._C_ops.fused_rotary_position_embedding(
            row, None, None, sin, cos, None, rotation.interleaved, False, 0.0
        )
        return turned.reshape(x.shape)

    settings = (x.tobytes() if isinstance(x, np.ndarray) else x for x in rotation)
    with paddle.amp.auto_cast(enable=False):
        cos, sin = gpu.shared(
            positions if lasts is None else lasts,
            (batch, length, qkv.dtype, *settings),
            lambda: [table(x) for x in _cos_and_sin(qkv, positions, rotation, lasts)],
        )
        turning, value = qkv.split([members - 1, 1], axis=3)
        if weights[0] is not None:
            parts = zip(turning.split([members - 2, 1], axis=3), weights, strict=True)
            turning = paddle.concat([norm(x, w, None, rotation.epsilon) for x, w in parts], 3)
        return paddle.concat([_partly(turn, turning, rotation), value], 3)


class _Rope(KernelOp):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        y_copy: Tensor | None,
        positions: NDArray[np.int64] | None,
        lasts: NDArray[np.int64] | None,
        rotation: Rotation,
    ) -> Tensor:
        (batch, length, heads, members, dim), pairs = qkv.shape, len(rotation.frequencies)
        if 2 * pairs > dim:
            raise ValueError(f"{pairs} pairs cannot turn in a head of {dim} channels")
        native.require_shape(rotation.long_frequencies, pairs)
        native.require_shape(positions, batch, length)
        native.require_shape(q_weight, dim)
        native.require_shape(k_weight, dim)
        native.constant_on_replay(rotation.frequencies)
        if rotation.long_frequencies is not None:
            native.constant_on_replay(rotation.long_frequencies)
        if lasts is not None and lasts.shape != (batch, length):
            lasts = np.broadcast_to(lasts, (batch, length)).copy()
        ctx.settings = (
            *(positions, lasts, rotation.frequencies, rotation.long_frequencies, rotation.border),
            *(pairs, rotation.interleaved),
            *(float(rotation.amplitude), float(rotation.gain), float(rotation.epsilon)),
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
