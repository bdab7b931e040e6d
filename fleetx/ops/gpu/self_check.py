"""Compares each fused op on this GPU with its reference, forward and backward."""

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
from fleetx.ops.gpu.attention import fused_attention
from fleetx.spec.attention import LARGEST_FUSED_HEAD, AttentionSpec, LatentAttentionSpec
from fleetx.spec.block import Mixer
from fleetx.spec.model import ModelSpec
from fleetx.spec.recurrent import RecurrentSpec

_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}  # relative to a result's norm
_OPTIMIZER_TOLERANCE = 1e-4
_DROPOUT_TOLERANCE = 0.02  # of the share that is dropped
# Attention has one kernel for rows of whole tiles, and another for the rest.
_LENGTH, _ODD_LENGTH, _WINDOW = 1024, 161, 50

Case = Callable[[str], Sequence[Tensor]]  # takes the type of its inputs


@dataclass(frozen=True)
class Sizes:
    """Those of a model's sizes and options by which Paddle's ops choose among their kernels."""

    head: int = 64
    is_grouped: bool = True
    dropout: float = 0.0  # of attention
    width: int = 256
    inner: int = 128
    vocabulary: int = 100
    has_sinks: bool = False

    @classmethod
    def of(cls, spec: ModelSpec | None) -> "Sizes":
        if spec is None:
            return cls()
        table, blocks = spec.output_table(), [kind.block for kind in spec.block_kinds]
        mixers = [x.mixer for x in blocks if not isinstance(x.mixer, RecurrentSpec)]
        heads = [size for size in map(_head_size, mixers) if size <= LARGEST_FUSED_HEAD]
        return cls(
            max(heads, default=0) or cls.head,
            any(x.key_value_heads < x.heads for x in mixers),
            getattr(spec, "attention_probs_dropout_prob", 0.0),
            spec.hidden_size,
            spec.ffn_hidden_size,
            max(table.shape[0] if table else 0, cls.vocabulary),
            any(isinstance(x, AttentionSpec) and x.has_sinks for x in mixers),
        )

    def __str__(self) -> str:
        return (
            f"{'grouped ' if self.is_grouped else ''}heads of {self.head}, attention dropout "
            f"{self.dropout:g}, width {self.width:,} and {_LENGTH:,} positions"
        )


def _head_size(mixer: Mixer) -> int:
    return mixer.padded_size if isinstance(mixer, LatentAttentionSpec) else mixer.head_size


@dataclass(frozen=True)
class Verdict:
    op: str
    text: str
    has_failed: bool = False


@functools.cache
def check_model_ops(dtype: str, sizes: Sizes) -> list[Verdict]:
    return [_check(op, cases, dtype, _TOLERANCES[dtype]) for op, cases in _cases(sizes).items()]


@functools.cache
def check_optimizer_ops(dtype: str) -> list[Verdict]:
    return [_check(op, [_update], dtype, _OPTIMIZER_TOLERANCE) for op in optimizer.GPU_OPS]


def _check(op: str, cases: list[Case], dtype: str, tolerance: float) -> Verdict:
    everything, errors = {*MODEL_OPS, *optimizer.GPU_OPS}, []
    gpu.used.discard(op)
    for case in cases:
        try:
            with _replacing(everything - {op}):
                found = _downloaded(case(dtype))
            if op not in gpu.used:
                return Verdict(op, "is not used here")
            with _replacing(everything):
                expected = _downloaded(case(dtype if op in optimizer.GPU_OPS else "float32"))
        except Exception as error:  # Paddle raises many types
            return Verdict(op, f"fails: {first_line(error)}", True)
        errors += [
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
    values = np.random.default_rng(shape).integers(-64, 65, shape, np.int8)
    return paddle.to_tensor(values.astype(np.float32) / 64).astype(dtype)


def _differentiated(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The result, and the inputs' gradients after two passes, of which the second adds to them."""
    for tensor in inputs:
        tensor.stop_gradient = False
    for _ in range(2):
        result = function(*inputs)
        (result.astype("float32") * _random("float32", 1, *result.shape)).sum().backward()
    return [result.detach(), *(tensor.grad for tensor in inputs)]


def _qkv(sizes: Sizes, dtype: str, batch: int, length: int) -> Tensor:
    return _random(dtype, batch, length, 2, 4 if sizes.is_grouped else 3, sizes.head) * 2


def _attention(sizes: Sizes, batch: int, length: int, dtype: str) -> list[Tensor]:
    qkv = _qkv(sizes, dtype, batch, length)
    return _differentiated(partial(ops.causal_attention, mask=None), qkv)


def _attention_with_sinks(sizes: Sizes, dtype: str) -> list[Tensor]:
    qkv = _qkv(sizes, dtype, 2, _ODD_LENGTH)
    sinks = _random("float32", ops.query_heads(qkv)) * 3
    return _differentiated(lambda qkv, own: ops.causal_attention(qkv, None, sinks=own), qkv, sinks)


def _packed_attention(sizes: Sizes, length: int, window: int | None, dtype: str) -> list[Tensor]:
    starts = np.array([0, 1, 20, length])
    return _differentiated(
        lambda qkv: ops.packed_attention(qkv, starts, lambda _: None, True, window),
        _qkv(sizes, dtype, 1, length),
    )


def _tree_attention(sizes: Sizes, dtype: str) -> list[Tensor]:
    """The last branches see the trunk across whole tiles of keys that they do not see."""
    starts = np.array([0, 14, 15, 44, 45, 68, 88, 100]) * _LENGTH // 100
    tree = ops.Tree(starts, np.array([-1, 0, 1, 1, 0, 0, -1]))
    qkv = _qkv(sizes, dtype, 1, _LENGTH)
    return _differentiated(partial(ops.tree_attention, tree=tree, flash=True), qkv)


class _AttentionWithDropout(ops.DropoutMask):
    """A case, and its mask. The kernel draws its own, so the reference drops what that dropped."""

    def __init__(self, op: str, sizes: Sizes, window: int | None) -> None:
        super().__init__(sizes.dropout, "self-check", np.zeros(1, int))
        self._op, self._sizes, self._window = op, sizes, window
        self._kept: np.ndarray | None = None  # [batch, key heads, group, queries, keys]

    def __call__(self, dtype: str) -> list[Tensor]:
        qkv = _qkv(self._sizes, dtype, 1, _LENGTH)
        if self._kept is None:  # in the kernel's turn, which comes first
            self._kept = self._kept_by_kernel(qkv)
        return _differentiated(partial(ops.causal_attention, mask=self, window=self._window), qkv)

    def apply(self, x: Tensor) -> Tensor:
        assert self._kept is not None
        return x * paddle.to_tensor(self._kept.astype(np.float32) / (1 - self.probability))

    def _kept_by_kernel(self, qkv: Tensor) -> np.ndarray:
        """With equal scores and one-hot values, a result shows the mask of as many keys."""
        (_, length, key_heads, members, head), columns = qkv.shape, []
        for first in range(0, length, head):
            probe = np.zeros(qkv.shape, np.float32)
            probe[0, :, :, -1] = np.eye(length, head, -first)[:, None]
            on_gpu = paddle.to_tensor(probe).astype(qkv.dtype)
            (result,) = _downloaded([fused_attention(self._op, on_gpu, self, self._window)])
            columns.append(result.reshape(1, length, key_heads, members - 2, head) > 0)
        kept = np.concatenate(columns, 4)[..., :length].transpose(0, 2, 3, 1, 4)
        seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-(self._window or length), dtype=bool)
        if abs((share := 1 - kept[..., seen].mean()) - self.probability) > _DROPOUT_TOLERANCE:
            raise ValueError(f"a dropout of {self.probability:g} drops {share:.0%}")
        return kept


def _norm(sizes: Sizes, has_bias: bool, dtype: str) -> list[Tensor]:
    x, weight = _random(dtype, 1, _LENGTH, sizes.width), _random("float32", sizes.width)
    if has_bias:
        return _differentiated(partial(ops.norm, epsilon=1e-5), x, weight, weight / 2)
    return _differentiated(partial(ops.norm, bias=None, epsilon=1e-5), x, weight)


def _rope(sizes: Sizes, is_interleaved: bool, dtype: str) -> list[Tensor]:
    """Where neighbours pair, two more channels do not turn."""
    positions, pairs = np.arange(_LENGTH).reshape(2, -1), max(sizes.head // 2, 1)
    frequencies = np.geomspace(1, 1e-4, pairs, dtype=np.float32)
    rotation = ops.Rotation(frequencies, 1.1, interleaved=is_interleaved)
    qkv = _random(dtype, *positions.shape, 2, 4, 2 * (pairs + is_interleaved))
    return _differentiated(lambda qkv: ops.rope(qkv, positions, rotation), qkv)


def _swiglu(sizes: Sizes, dtype: str) -> list[Tensor]:
    kind, x = ops.Activation("silu", gated=True), _random(dtype, 2, 9, 2 * sizes.inner) * 4
    return _differentiated(lambda x: ops.activate(x, None, kind), x)


def _head_loss(vocabulary: int, dtype: str) -> list[Tensor]:
    """The table has padding. With up to 128 tokens, the logits are square."""
    labels = np.linspace(-1, vocabulary - 1, 128).astype(int).reshape(2, 64)
    inputs = _random(dtype, 2, 64, 16), _random(dtype, -(-vocabulary // 128) * 128, 16)
    part = ops.VocabularyPart(vocabulary)
    return _differentiated(partial(ops.head_loss, labels=labels, part=part), *inputs)


def _linear(sizes: Sizes, has_bias: bool, dtype: str) -> list[Tensor]:
    x, weight = _random(dtype, 1, _LENGTH, sizes.width), _random("float32", sizes.width, 96)
    bias = [_random("float32", 96) * 16] if has_bias else []  # large enough to show in the sums
    with nullcontext() if dtype == "float32" else paddle.amp.auto_cast(dtype=dtype):
        return _differentiated(ops.linear, x, weight, *bias)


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


def _cases(sizes: Sizes) -> dict[str, list[Case]]:
    def with_dropout(op: str, window: int | None = None) -> list[Case]:
        return [_AttentionWithDropout(op, sizes, window)] if sizes.dropout else []

    plain = partial(_attention, sizes, 1, _LENGTH), partial(_attention, sizes, 2, _ODD_LENGTH)
    return {
        "flash_attn": [*plain, *with_dropout("flash_attn")],
        "flashmask_attention": [
            partial(_packed_attention, sizes, _LENGTH, None),
            partial(_packed_attention, sizes, _ODD_LENGTH, _WINDOW),
            partial(_tree_attention, sizes),
            *with_dropout("flashmask_attention", _LENGTH // 2),
            *([partial(_attention_with_sinks, sizes)] if sizes.has_sinks else []),
        ],
        "memory_efficient_attention": [*plain, *with_dropout("memory_efficient_attention")],
        "fused_rms_norm_ext": [partial(_norm, sizes, False)],
        "layer_norm": [partial(_norm, sizes, True)],
        "fused_rotary_position_embedding": [partial(_rope, sizes, x) for x in (False, True)],
        "swiglu": [partial(_swiglu, sizes)],
        "cross_entropy_with_softmax": [
            partial(_head_loss, vocabulary) for vocabulary in {Sizes.vocabulary, sizes.vocabulary}
        ],
        "linear_v2": [partial(_linear, sizes, True)],
        "fused_linear_param_grad_add": [partial(_linear, sizes, False)],
    }


MODEL_OPS = list(_cases(Sizes()))
