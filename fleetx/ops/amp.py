"""Carries out a precision policy with Paddle's automatic mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import nn

from fleetx.config.precision import PrecisionPolicy

# Paddle would otherwise cast the whole embedding table to float32 for every look-up.
_LOOKUPS = frozenset({"lookup_table", "lookup_table_v2"})


def cast_weights(model: nn.Layer, policy: PrecisionPolicy) -> None:
    if policy.has_masters:
        kept = [layer for layer in model.sublayers() if getattr(layer, "keeps_float32", False)]
        paddle.amp.decorate(model, level="O2", dtype=policy.weights, excluded_layers=kept)


def autocast(policy: PrecisionPolicy) -> AbstractContextManager[None]:
    if not policy.is_mixed:
        return nullcontext()
    lookups = _LOOKUPS - policy.float32_ops if policy.has_masters else frozenset()
    return paddle.amp.auto_cast(
        custom_white_list=set(policy.low_precision_ops | lookups),
        custom_black_list=set(policy.float32_ops),
        level=policy.amp_level,
        dtype=policy.matmuls,
    )
