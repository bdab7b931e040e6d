"""The weighted mean of models of one shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint import conversion
from fleetx.checkpoint.pretrained import finite, open_pretrained, with_labels
from fleetx.checkpoint.source import Computed, Making, Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard


def merge(
    sources: Sequence[str],
    target: Path,
    weights: Sequence[float] | None,
    heads: int | None,
    tokenizer_name: str | None,
    dtype: str,
    allow_differences: bool,
    towers_of: str | None,
) -> None:
    shares = _shares(weights, len(sources))
    conversion.require_free(target)
    models = [finite(open_pretrained(name, ControlPlane(), heads)) for name in sources]
    models = [with_labels(model, models[0].labels) for model in models]
    _require_same_settings(sources, models)
    tokenizer = _common_tokenizer(sources, models, is_chosen=bool(tokenizer_name))
    for model, share in zip(models, shares, strict=True):
        log.info(f"{share:.4g} x {model.weights.location}")
    mean = replace(_mean(models, shares), tokenizer=tokenizer)
    conversion.save(
        mean,
        target,
        dtype=dtype,
        given_tokenizer=tokenizer_name,
        allow_differences=allow_differences,
        towers_of=towers_of,
    )


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    """They sum to 1. A negative one subtracts its model, as task arithmetic does."""
    if count < 2:
        raise InputError(f"merge takes at least two models, not {count}")
    weights = [1.0] * count if weights is None else weights
    if len(weights) != count:
        raise InputError(f"{count} models need {count} weights, not {len(weights)}")
    if odd := [weight for weight in weights if not math.isfinite(weight)]:
        raise InputError(f"a model's weight must be a finite number, unlike {odd[0]}")
    largest = max(map(abs, weights)) or 1
    scaled = [weight / largest for weight in weights]
    if abs(total := sum(scaled)) < 1e-9:  # 0.1 + 0.2 - 0.3 is not exactly zero
        raise InputError("the weights sum to zero, so the models have no mean")
    return [weight / total for weight in scaled]


def _settings(model: Pretrained) -> dict[str, Any]:
    """All that decides what the model computes from its weights."""
    keys = model.spec.model_keys()
    if model.spec.rope:  # it then limits the length, and changes no result
        del keys["max_position_embeddings"]
    keys |= {"num_classes": model.classes or None, "labels": list(model.labels) or None}
    keys |= {"lead_in": bool(model.classes and model.lead_in)}
    keys = {f"Model.{key}": value for key, value in keys.items()}
    return keys | {"Compress.Quantization.enable": model.quantization is not None}


def _require_same_settings(names: Sequence[str], models: Sequence[Pretrained]) -> None:
    first = _settings(models[0])
    for name, other in zip(names, map(_settings, models), strict=True):
        if key := next((key for key in first if first[key] != other[key]), None):
            raise InputError(
                f"{name} has {key} {other[key]}, but {names[0]} has {first[key]}; only models "
                "with the same shape and settings can be merged"
            )


def _common_tokenizer(
    names: Sequence[str], models: Sequence[Pretrained], is_chosen: bool
) -> str | None:
    """That of the first model with a chat template, or else of the first that has a tokenizer."""
    pairs = zip(names, models, strict=True)
    found = {name: load_tokenizer(model.tokenizer) for name, model in pairs if model.tokenizer}
    if not found:
        return None
    chats = [name for name in found if found[name].chat_template]
    kept = found[owner := [*chats, *found][0]]
    for name, other in found.items():
        if difference := _difference(kept, other):
            raise InputError(f"{name} has another tokenizer than {owner}: {difference}")
    if not is_chosen and any(x.chat_template != kept.chat_template for x in found.values()):
        log.warning(
            f"the models differ in their chat template, and the result has that of {owner}; "
            "--tokenizer MODEL takes another's"
        )
    return kept.name


def _difference(first: Tokenizer, other: Tokenizer) -> str | None:
    """Only the vocabulary and the splitting matter to the weights."""
    ours, theirs = first.vocabulary(), other.vocabulary()
    if odd := ours.items() ^ theirs.items():
        token, id_ = min(odd, key=lambda item: item[::-1])
        return f"only one has {token!r} as token {id_}"
    if first.encode([PROBE])[0].tolist() != other.encode([PROBE])[0].tolist():
        return "it splits text otherwise"
    return None


def _mean(models: Sequence[Pretrained], shares: Sequence[float]) -> Pretrained:
    first = models[0]

    def read(shard: Shard) -> np.ndarray:
        # In float64, so that what the models have in common keeps its bits.
        pairs = zip(models, shares, strict=True)
        terms = (np.multiply(x.weights.read(shard), share, dtype=np.float64) for x, share in pairs)
        total = next(terms)
        for term in terms:
            total += term
        with np.errstate(over="ignore"):  # the writer refuses infinity by the tensor's name
            return total.astype(np.float32)

    positions = min(model.spec.max_position_embeddings for model in models)
    return Pretrained(
        Computed("the mean", first.weights.shapes, read),
        replace(first.spec, max_position_embeddings=positions),
        left_out=tuple(dict.fromkeys(part for model in models for part in model.left_out)),
        towers=next((model.towers for model in models if model.towers), None),
        labels=first.labels,
        max_length=first.max_length,
        lead_in=first.lead_in,
        reads_pairs=first.reads_pairs,
        quantization=first.quantization,
        regularization=first.regularization,
        made=Making("merge", tuple(models), {"weights": list(shares)}),
    )
