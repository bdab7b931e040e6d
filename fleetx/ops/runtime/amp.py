"""Carries out a precision policy, with Paddle's autocast on a GPU and bfloat16.py on a CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import paddle
from paddle import nn

from fleetx.config.precision import PrecisionPolicy
from fleetx.ops import gpu
from fleetx.ops.runtime import bfloat16

# Paddle would otherwise cast the whole embedding table to float32 for every look-up.
_LOOKUPS = frozenset({"lookup_table", "lookup_table_v2"})


def cast_weights(model: nn.Layer, policy: PrecisionPolicy) -> None:
    """For stock layers and what is small. Our large matrices are created in their type."""
    if policy.has_masters:
        kept = [layer for layer in model.sublayers() if getattr(layer, "keeps_float32", False)]
        kept.append(nn.LayerNorm)  # and so all our norms, which Paddle spares only in float16
        paddle.amp.decorate(model, level="O2", dtype=policy.weights, excluded_layers=kept)


@contextmanager
def in_float32() -> Iterator[None]:
    without_casts = nullcontext() if gpu.index() is None else paddle.amp.auto_cast(False)
    with bfloat16.switched(False), without_casts:
        yield


def autocast(policy: PrecisionPolicy) -> AbstractContextManager[object]:
    if not policy.is_mixed:
        return nullcontext()
    if not policy.on_gpu:
        return bfloat16.switched(True)
    lookups = _LOOKUPS - policy.float32_ops if policy.has_masters else frozenset()
    return paddle.amp.auto_cast(
        custom_white_list=set(policy.low_precision_ops | lookups),
        custom_black_list=set(policy.float32_ops),
        level=policy.amp_level,
        dtype=policy.matmuls,
    )
