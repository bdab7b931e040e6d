"""Refuses weights that are NaN or infinite, or that would be in the type they are written in."""

from dataclasses import replace

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.common.errors import InputError
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import WORDS, TransformerSpec

_LARGEST = {
    "float32": float(np.finfo(np.float32).max),
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float16": float(np.finfo(np.float16).max),
    "q8_0": 127 * float(np.finfo(np.float16).max),  # a block's scale is a float16
}


def require_range(name: str, values: np.ndarray, dtype: str) -> None:
    largest = float(np.maximum(values.max(), -values.min()))
    if not np.isfinite(largest):
        raise InputError(f"{name} holds {largest}, and weights must be finite")
    if largest > _LARGEST[dtype]:
        wider = "bfloat16" if largest <= _LARGEST["bfloat16"] else "float32"
        raise InputError(f"{name} holds {largest:g}, which {dtype} cannot store; use {wider}")


def finite(model: Pretrained, spares_tokens: bool = False) -> Pretrained:
    """Its weights are checked as they are read.

    A bad row of an untied embedding harms only the texts that have its token, and inference
    refuses those one by one. `spares_tokens` lets such rows pass.
    """
    spared = (WORDS,) if spares_tokens and not model.spec.tie_word_embeddings else ()
    source = model.weights

    def read(shard: Shard) -> np.ndarray:
        values = source.read(shard)
        if shard.name in spared or (is_finite := np.isfinite(values)).all():
            return values
        first = np.unravel_index(is_finite.argmin(), is_finite.shape)
        place = tuple(int(start + n) for start, n in zip(shard.offset, first, strict=True))
        value = Shard(shard.name, shard.global_shape, place, (1,) * len(place))
        raise InputError(
            f"{source.location}: {_name_of(value, model.spec)} holds {values[first]}, and weights "
            "must be finite; take an earlier checkpoint, or another copy of the model"
        )

    return replace(model, weights=Computed(source.location, source.shapes, read))


def _name_of(value: Shard, spec: TransformerSpec) -> str:
    for name, parts in foreign.parts_by_array(spec, spec.family.naming).items():
        own = (part.shard for part in parts if part.shard.name == value.name)
        if name != value.name and any(shard.overlap(value).size for shard in own):
            return f"{value.name} (for transformers, {name})"
    return value.name
