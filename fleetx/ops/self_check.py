"""Compares each fused op on this GPU with its reference, forward and backward, on a small input."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from fleetx import ops
from fleetx.common.errors import first_line
from fleetx.ops import gpu, optimizer

# Relative to a result's norm. Float32 matmuls may round their inputs to TF32.
_TOLERANCES = {"float32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}
_OPTIMIZER_TOLERANCE = 1e-4
_LENGTH, _HEAD = 160, 64  # more than one tile of flash attention

Case = Callable[[str], Sequence[Tensor]]  # takes the type of its inputs


@dataclass(frozen=True)
class Verdict:
    op: str
    text: str
    has_failed: bool = False


@functools.cache
def check_model_ops(dtype: str) -> list[Verdict]:
    return [_check(op, case, dtype, _TOLERANCES[dtype]) for op, case in _MODEL_CASES.items()]


@functools.cache
def check_optimizer_ops(dtype: str) -> list[Verdict]:
    return [_check(op, _update, dtype, _OPTIMIZER_TOLERANCE) for op in optimizer.GPU_OPS]


def _check(op: str, case: Case, dtype: str, tolerance: float) -> Verdict:
    everything = {*_MODEL_CASES, *optimizer.GPU_OPS}
    gpu.used.discard(op)
    try:
        with _replacing(everything - {op}):
            found = _downloaded(case(dtype))
    except Exception as error:  # Paddle raises many types
        return Verdict(op, f"fails: {first_line(error)}", True)
    if op not in gpu.used:
        return Verdict(op, "is not used here")
    with _replacing(everything):
        expected = _downloaded(case(dtype if op in optimizer.GPU_OPS else "float32"))
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) if a.shape == b.shape else np.inf
        for a, b in zip(found, expected, strict=True)
    ]
    if (worst := np.array(errors).max()) <= tolerance:
        return Verdict(op, f"agrees within {worst:.1e}")
    return Verdict(op, f"differs from its reference by {worst:.1e}", True)


@contextmanager
def _replacing(names: set[str]) -> Iterator[None]:
    before, gpu.replaced = gpu.replaced, names
    try:
        with paddle.enable_grad():
            yield
    finally:
        gpu.replaced = before


def _downloaded(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [tensor.astype("float32").numpy() for tensor in tensors]


def _random(dtype: str, *shape: int) -> Tensor:
    """Values that every type holds exactly, and that depend only on the shape."""
    values = np.random.default_rng(shape).integers(-64, 65, shape) / 64
    return paddle.to_tensor(values.astype(np.float32)).astype(dtype)


def _differentiated(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The result, and the inputs' gradients after two passes, of which the second adds to them."""
    for tensor in inputs:
        tensor.stop_gradient = False
    for _ in range(2):
        result = function(*inputs)
        (result.astype("float32") * _random("float32", 1, *result.shape)).sum().backward()
    return [result.detach(), *(tensor.grad for tensor in inputs)]


def _qkv(dtype: str, batch: int) -> Tensor:
    return _random(dtype, batch, _LENGTH, 2, 4, _HEAD) * 2


def _plain_attention(dtype: str) -> list[Tensor]:
    return _differentiated(partial(ops.causal_attention, mask=None), _qkv(dtype, 2))


def _packed_attention(dtype: str) -> list[Tensor]:
    starts = np.array([0, 1, 20, _LENGTH])
    return _differentiated(
        lambda qkv: ops.packed_attention(qkv, starts, lambda _: None, True, 50), _qkv(dtype, 1)
    )


def _rms_norm(dtype: str) -> list[Tensor]:
    inputs = _random(dtype, 2, 9, 256), _random("float32", 256)
    return _differentiated(partial(ops.norm, bias=None, epsilon=1e-5), *inputs)


def _rope(dtype: str) -> list[Tensor]:
    positions = np.arange(2 * _LENGTH).reshape(2, -1) % 100
    rotation = ops.Rotation(np.geomspace(1, 1e-4, _HEAD // 2, dtype=np.float32), 1.1)
    return _differentiated(lambda qkv: ops.rope(qkv, positions, rotation), _qkv(dtype, 2))


def _swiglu(dtype: str) -> list[Tensor]:
    kind = ops.Activation("silu", gated=True)
    return _differentiated(lambda x: ops.activate(x, None, kind), _random(dtype, 2, 9, 256) * 4)


def _head_loss(dtype: str) -> list[Tensor]:
    labels, part = np.arange(128).reshape(2, 64) % 101 - 1, ops.VocabularyPart(100)
    inputs = _random(dtype, 2, 64, 16), _random(dtype, 128, 16)  # square logits, with padding
    return _differentiated(partial(ops.head_loss, labels=labels, part=part), *inputs)


def _linear(dtype: str) -> list[Tensor]:
    x, weight = _random(dtype, 2, 24, 64), _random("float32", 64, 96)
    with nullcontext() if dtype == "float32" else paddle.amp.auto_cast(dtype=dtype):
        return _differentiated(ops.linear, x, weight)


def _update(dtype: str) -> list[Tensor]:
    """The change of the weights in two clipped steps of AdamW, with the last state and copies."""
    shapes, rule = [(300, 33), (7,)], optimizer.Rule.ADAMW
    slots = [
        optimizer.Slot(
            _random("float32", *shape),
            [paddle.zeros(shape) for _ in rule.state_names],
            decays=len(shape) > 1,
            copy=None if dtype == "float32" else paddle.zeros(shape, dtype),
        )
        for shape in shapes
    ]
    settings = optimizer.Hyperparameters(rule, 0.1, weight_decay=0.1, clip_norm=1.0)
    updates, divisor = paddle.zeros([1], "int64"), paddle.full([1], 4, "float64")
    for step in (1, 2):
        gradients = [_random("float32", step, *shape)[0].contiguous() for shape in shapes]
        squares = optimizer.sum_squares(gradients)
        optimizer.step(slots, gradients, settings, optimizer.Scalars(squares, divisor, updates))
    results = [updates, squares, *(state for slot in slots for state in slot.state)]
    for slot in slots:
        results.append(slot.weight - _random("float32", *slot.weight.shape))
        if slot.copy is not None:  # all ones, if it follows its master
            results.append(
                slot.copy.astype("float32") == slot.weight.astype(dtype).astype("float32")
            )
    return results


_MODEL_CASES: dict[str, Case] = {
    "flash_attn": _plain_attention,
    "flashmask_attention": _packed_attention,
    "memory_efficient_attention": _plain_attention,
    "fused_rms_norm_ext": _rms_norm,
    "fused_rotary_position_embedding": _rope,
    "swiglu": _swiglu,
    "cross_entropy_with_softmax": _head_loss,
    "fused_linear_param_grad_add": _linear,
}
