"""A LoRA checkpoint holds only what was trained, and a note of the weights that it adapts."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.source import Adapter, Factors, Pretrained, TensorSource
from fleetx.common.errors import InputError
from fleetx.common.hub import use_revision
from fleetx.common.text import read_json_object
from fleetx.common.versioned import validated
from fleetx.config.model_section import LoraConfig
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.tensor import LORA_A, LORA_B
from fleetx.spec.transformer import SCORE

_NOTE = "base.json"


class _Note(BaseModel):
    location: str
    relative: str | None
    fingerprint: str
    revision: str | None = None  # of a hub model


def fingerprint(model: Pretrained) -> str:
    """From each tensor's first row, which any further training changes."""
    digest = hashlib.sha256()
    for name, shape in model.spec.shapes().items():
        if name in model.weights.shapes:  # a classifier has no language-model head
            digest.update(model.weights.read(Shard.whole(name, shape).narrow(0, 0, 1)).tobytes())
    return digest.hexdigest()[:12]


def base_note(
    base: Pretrained, its_fingerprint: str, revision: str | None, output_folder: Path
) -> dict[str, bytes]:
    """The relative path serves when the run and its base have moved together."""
    location, relative = base.weights.location, None
    if (path := Path(location).expanduser()).exists():
        location = str(path.resolve())
        relative = os.path.relpath(location, output_folder.resolve() / "checkpoints/step")
    note = {"location": location, "relative": relative, "fingerprint": its_fingerprint}
    note |= {"revision": revision} if revision else {}
    return {_NOTE: json.dumps(note).encode()}


def merged(
    checkpoint: Checkpoint, config: LoraConfig, open_base: Callable[[str], Pretrained]
) -> tuple[TensorSource, Adapter]:
    path = checkpoint.folder / _NOTE
    note = validated(_Note, read_json_object(path), path)
    location = note.location
    if note.relative and not Path(location).exists():
        beside = (checkpoint.folder / note.relative).resolve()
        location = str(beside) if beside.exists() else location
    try:
        use_revision(location, note.revision)
        base = open_base(location)
    except InputError as error:
        raise InputError(
            f"{checkpoint.folder} holds LoRA updates, but their base model cannot be read: {error}"
        ) from None
    if fingerprint(base) != note.fingerprint:
        raise InputError(
            f"{checkpoint.folder} holds LoRA updates, but their base {location} has changed"
        )
    weights = _Merged(checkpoint, base, config)
    own = Adapter(
        location, note.revision, config.rank, config.alpha, config.dropout, *weights.differences()
    )
    return weights, _stacked(base.adapter, own) if base.adapter else own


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


class _Merged:
    def __init__(self, trained: Checkpoint, base: Pretrained, config: LoraConfig) -> None:
        self._trained, self._base, self._config = trained, base.weights, config
        self.location = trained.location
        others = {
            name: s for name, s in trained.shapes.items() if not name.endswith((LORA_A, LORA_B))
        }
        classes = trained.shapes.get(SCORE, (0, None))[1]
        self.shapes = replace(base.spec, num_classes=classes).shapes() | others
        self._weights = base.spec.tensors()

    def differences(self) -> tuple[dict[str, Callable[[], Factors]], frozenset[str]]:
        """The factors of each adapted weight, and the tensors that were trained whole."""

        def factors(name: str) -> Factors:
            a, b = self._weights[name].lora_factors(self._config.rank)
            read = self._trained.read
            return read(Shard.whole(a.name, a.shape)), read(Shard.whole(b.name, b.shape))

        stored = self._trained.shapes
        adapted = (name for name, x in self._weights.items() if x.layer_name + LORA_A in stored)
        readers: dict[str, Callable[[], Factors]] = {x: partial(factors, x) for x in adapted}
        return readers, frozenset(stored.keys() & self.shapes.keys())

    def read(self, shard: Shard) -> np.ndarray:
        if shard.name in self._trained.shapes:
            return self._trained.read(shard)
        values, config = self._base.read(shard), self._config
        a, b = self._weights[shard.name].lora_factors(config.rank)
        if a.name not in self._trained.shapes:
            return values
        # A has the slice's rows, and B its columns.
        rows = Shard.whole(a.name, a.shape).narrow(0, shard.offset[0], shard.shape[0])
        columns = Shard(b.name, b.shape, (0, *shard.offset[1:]), (config.rank, *shard.shape[1:]))
        scaled = self._trained.read(rows) * np.float32(config.alpha / config.rank)
        return values + np.tensordot(scaled, self._trained.read(columns), 1)
