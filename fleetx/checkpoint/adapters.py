"""A LoRA checkpoint holds only what was trained, and a note of the weights that it adapts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fleetx.checkpoint.bases import BaseNote
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.source import Adapter, Computed, Factors, Pretrained, TensorSource
from fleetx.config.model_section import LoraConfig
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.tensor import LORA_A, LORA_B
from fleetx.spec.transformer import HEAD, SCORE, WORDS

# A cosine. <|im_end|> has 0.9999 with another row in SmolLM2-135M, and 0.991 after its chat tuning.
_ALIKE = 0.995
_ROWS_AT_ONCE = 8192


def untrained_rows(base: Pretrained, tokens: np.ndarray) -> list[int]:
    """Those of `tokens` that the head cannot tell from another, or has zeros for.

    Tokens that never occur all get the same gradient, so their rows end up alike.
    """
    if not len(tokens):
        return []
    name = HEAD if HEAD in base.weights.shapes else WORDS
    table = Shard.whole(name, base.weights.shapes[name])

    def directions(start: int, count: int) -> np.ndarray:
        rows = base.weights.read(table.narrow(0, start, count))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-8)

    own = np.concatenate([directions(token, 1) for token in tokens.tolist()])
    starts = range(0, table.shape[0], _ROWS_AT_ONCE)
    alike = sum((directions(start, _ROWS_AT_ONCE) @ own.T > _ALIKE).sum(0) for start in starts)
    return tokens[alike != 1].tolist()  # a row of zeros is not even like itself


def merged(
    trained: Checkpoint, config: LoraConfig, open_base: Callable[[str], Pretrained]
) -> tuple[TensorSource, Adapter]:
    note = BaseNote.read(trained.folder)
    base, stored = note.open(trained.folder, trained.control, open_base), trained.shapes
    adapted = {x.name: x for x in base.spec.tensors().values() if x.layer_name + LORA_A in stored}
    whole = {name: shape for name, shape in stored.items() if not name.endswith((LORA_A, LORA_B))}

    def factors(name: str) -> Factors:
        a, b = (Shard.whole(x.name, x.shape) for x in adapted[name].lora_factors(config.rank))
        return trained.read(a), trained.read(b)

    def read(shard: Shard) -> np.ndarray:
        if shard.name in stored:
            return trained.read(shard)
        values = base.weights.read(shard)
        if shard.name not in adapted:
            return values
        a, b = adapted[shard.name].lora_factors(config.rank)
        # A has the slice's rows, and B its columns.
        rows = Shard.whole(a.name, a.shape).narrow(0, shard.offset[0], shard.shape[0])
        columns = Shard(b.name, b.shape, (0, *shard.offset[1:]), (config.rank, *shard.shape[1:]))
        scaled = trained.read(rows) * np.float32(config.alpha / config.rank)
        return values + np.tensordot(scaled, trained.read(columns), 1)

    shapes = replace(base.spec, num_classes=stored.get(SCORE, (0, None))[1]).shapes() | whole
    own = Adapter(
        base.weights.location,
        note.revision,
        config.rank,
        config.alpha,
        config.dropout,
        factors={name: partial(factors, name) for name in adapted},
        replaced=frozenset(whole),
    )
    adapter = _stacked(base.adapter, own) if base.adapter else own
    return Computed(trained.location, shapes, read), adapter


def _stacked(lower: Adapter, upper: Adapter) -> Adapter:
    """A LoRA run on top of another is one adapter of the first base, with the sum of the ranks."""

    def factors(name: str) -> Factors:
        a, b = (upper.factors.get(name) or lower.factors[name])()
        pairs = [
            x.factors[name]()
            if name in x.factors
            else (np.zeros((len(a), x.rank), a.dtype), np.zeros((x.rank, *b.shape[1:]), b.dtype))
            for x in (lower, upper)
        ]
        scaled = [b * (x.alpha / x.rank) for (_, b), x in zip(pairs, (lower, upper), strict=True)]
        return np.concatenate([a for a, _ in pairs], 1), np.concatenate(scaled)

    return replace(
        lower,
        rank=(rank := lower.rank + upper.rank),
        alpha=rank,
        factors={name: partial(factors, name) for name in {**lower.factors, **upper.factors}},
        replaced=lower.replaced | upper.replaced,
    )
