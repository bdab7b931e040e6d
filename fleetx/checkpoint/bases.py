"""A run's base: the pretrained weights that it started from. LoRA and DPO need them later, too.

Each checkpoint has a note of the base. A base that is a checkpoint is also linked into the run's
`bases` folder, since the run that wrote it may prune it. A LoRA checkpoint holds only what was
trained, and is read together with its base.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from fleetx.checkpoint.manifest import FILE_NAME, read_manifest
from fleetx.checkpoint.reader import OPTIMIZER_FILES, Checkpoint
from fleetx.checkpoint.source import (
    Adapter,
    Computed,
    Factors,
    Pretrained,
    TensorSource,
    Towers,
    after_changes,
    as_held,
)
from fleetx.common.errors import InputError
from fleetx.common.files import FileName, describe_file, partial_of, refuse_newer, sync, validated
from fleetx.common.hub import commit_of, use_revision
from fleetx.common.text import read_json_object
from fleetx.config.model_section import LoraConfig
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.tensor import LORA_A, LORA_B
from fleetx.spec.transformer import HEAD, SCORE, WORDS

NOTE = "base.json"
VERSION = 2
# A cosine. <|im_end|> has 0.9999 with another row in SmolLM2-135M, and 0.991 after its chat tuning.
_ALIKE = 0.995
_ROWS_AT_ONCE = 1024


class BaseNote(BaseModel):
    version: int = 1
    location: str
    relative: str | None  # to a checkpoint, for when the run and its base have moved together
    fingerprint: FileName
    revision: str | None = None  # of a hub model

    @classmethod
    def of(cls, base: Pretrained, fingerprint: str, output_folder: Path) -> "BaseNote":
        location, relative = base.weights.location, None
        if (path := Path(location).expanduser()).exists():
            location = str(path.resolve())
            relative = os.path.relpath(location, output_folder.resolve() / "checkpoints/step")
        return cls(
            version=VERSION,
            location=location,
            relative=relative,
            fingerprint=fingerprint,
            revision=commit_of(location),
        )

    @classmethod
    def read(cls, checkpoint: Path) -> "BaseNote":
        note = validated(cls, read_json_object(checkpoint / NOTE), checkpoint / NOTE)
        refuse_newer(checkpoint / NOTE, note.version, VERSION)
        return note

    def describes(self, model: Pretrained, control: ControlPlane) -> bool:
        found = fingerprint_of(model, control) if self.version > 1 else _first_rows(model)
        return found == self.fingerprint

    def open(
        self,
        checkpoint: Path,
        control: ControlPlane,
        open_model: Callable[[str], Pretrained],
        named: str | None = None,
    ) -> Pretrained:
        """From the first place that still has the base. `named` is one more to try."""
        places = [str(path) for path in self._paths(checkpoint, named)]
        faults = []
        for place in places if self.relative and places else [self.location, *places]:
            try:
                use_revision(place, None if Path(place).exists() else self.revision)
                base = open_model(place)
            except InputError as error:
                faults.append(f"cannot be read: {error}")
                continue
            if self.describes(base, control):
                return base
            faults.append(f"{place} has changed")
        if self.relative and not places:
            faults[0] = (
                f"cannot be read: {self.location} does not exist; if it has moved, run `train` "
                "again with --model and its new path"
            )
        raise InputError(f"{checkpoint} holds finetuned weights, but their base {faults[0]}")

    def hold(self, checkpoint: Path, output_folder: Path) -> None:
        """Keeps the base in `output_folder` if it is a checkpoint, and likewise a base below it."""
        source = next(self._paths(checkpoint), None)
        if source is None:
            return
        if not (source / FILE_NAME).is_file():
            if (checkpoint / NOTE).is_file():
                BaseNote.read(checkpoint)._follow(checkpoint, source, output_folder)
            return
        manifest, held = read_manifest(source), output_folder / "bases" / self.fingerprint
        if not held.exists():
            names = [name for name in manifest.files if OPTIMIZER_FILES not in name]
            _link(source, [FILE_NAME, *names], held)
        if manifest.setting("Model.lora"):
            BaseNote.read(source).hold(source, output_folder)

    def _follow(self, checkpoint: Path, moved: Path, output_folder: Path) -> None:
        """A checkpoint never changes, so a link tells it where its base has gone."""
        if self.relative and not any(self._paths(checkpoint)):
            link = output_folder / "bases" / self.fingerprint
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # to where it was before
            link.symlink_to(moved)

    def _paths(self, checkpoint: Path, named: str | None = None) -> Iterator[Path]:
        places = [f"../../bases/{self.fingerprint}"]
        places += [self.location, self.relative] if self.relative else []
        paths = [checkpoint / x for x in places] + ([Path(named).expanduser()] if named else [])
        return (path for path in dict.fromkeys(x.resolve() for x in paths) if path.exists())


def fingerprint_of(model: Pretrained, control: ControlPlane) -> str:
    """Of the files, since merged weights differ in their last bits from one CPU to the next."""
    files = [x for x in model.files if x.name != "config.json"]  # the run has its own sizes
    own = [str(describe_file(path)) for path in files[control.rank :: control.size]]
    ranks = control.all_gather("the fingerprint of the base", own)
    checksums = [ranks[n % control.size][n // control.size] for n in range(len(files))]
    return hashlib.sha256(str(checksums).encode()).hexdigest()[:16]


def _first_rows(model: Pretrained) -> str:
    """The fingerprint in a note of version 1."""
    digest = hashlib.sha256()
    for name, shape in model.spec.shapes().items():
        if name in model.weights.shapes:  # a classifier has no language-model head
            digest.update(model.weights.read(Shard.whole(name, shape).narrow(0, 0, 1)).tobytes())
    return digest.hexdigest()[:12]


def _link(source: Path, names: list[str], target: Path) -> None:
    """A checkpoint's files never change, so hard links serve as copies that take no room."""
    shutil.rmtree(scratch := partial_of(target), ignore_errors=True)
    scratch.mkdir(parents=True)
    for name in names:
        try:
            (scratch / name).hardlink_to(source / name)
        except OSError:  # another file system, or one without links
            sync(shutil.copyfile(source / name, scratch / name))
    sync(scratch)
    sync(scratch.rename(target).parent)


def untrained_rows(base: Pretrained, tokens: np.ndarray) -> list[int]:
    """Those of `tokens` that the head cannot tell from another, or has zeros for.

    Tokens that never occur all get the same gradient, so their rows end up alike.
    """
    if not len(tokens):
        return []
    name = HEAD if HEAD in base.weights.shapes else WORDS
    table = Shard.whole(name, base.weights.shapes[name])

    def rows_and_lengths(start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = base.weights.read(table.narrow(0, start, count))
        return rows, np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-8)[:, None]

    directions = np.concatenate([np.divide(*rows_and_lengths(x, 1)) for x in tokens.tolist()])
    alike = np.zeros(len(tokens), int)
    for start in range(0, table.shape[0], _ROWS_AT_ONCE):
        rows, lengths = rows_and_lengths(start, _ROWS_AT_ONCE)
        alike += (rows @ directions.T > _ALIKE * lengths).sum(0)
    return tokens[alike != 1].tolist()  # a row of zeros is not even like itself


class Merged(NamedTuple):
    weights: TensorSource
    adapter: Adapter
    unmerged: TensorSource  # the checkpoint's tensors, and the base's others
    towers: Towers | None  # the base's


def merged(
    trained: Checkpoint, config: LoraConfig, open_base: Callable[[str], Pretrained]
) -> Merged:
    """The update is added to the weights that training saw, so to rounded ones after QLoRA."""
    note = BaseNote.read(trained.folder)
    base, stored = note.open(trained.folder, trained.control, open_base), trained.shapes
    adapted = {x.name: x for x in base.spec.tensors().values() if x.layer_name + LORA_A in stored}
    whole = {name: shape for name, shape in stored.items() if not name.endswith((LORA_A, LORA_B))}
    frozen = as_held(base, config.base_type) if config.base_type else base.weights

    def factors(name: str) -> Factors:
        a, b = (Shard.whole(x.name, x.shape) for x in adapted[name].lora_factors(config.rank))
        return trained.read(a), trained.read(b)

    def read(shard: Shard) -> np.ndarray:
        if shard.name in stored:
            return trained.read(shard)
        values = frozen.read(shard)
        if shard.name not in adapted:
            return values
        a, b = adapted[shard.name].lora_factors(config.rank)
        # A has the slice's rows, and B its columns.
        rows = Shard.whole(a.name, a.shape).narrow(0, shard.offset[0], shard.shape[0])
        columns = Shard(b.name, b.shape, (0, *shard.offset[1:]), (config.rank, *shard.shape[1:]))
        scaled = trained.read(rows) * np.float32(config.alpha / config.rank)
        # The update lies in memory as the values do, since NumPy is slow to transpose.
        if values.strides[0] < values.strides[-1]:
            update = np.moveaxis(np.tensordot(trained.read(columns), scaled, (0, 1)), -1, 0)
        else:
            update = np.tensordot(scaled, trained.read(columns), 1)
        return np.add(update, values, out=update)

    def read_unmerged(shard: Shard) -> np.ndarray:
        return (trained if shard.name in stored else base.weights).read(shard)

    shapes = replace(base.spec, num_classes=stored.get(SCORE, (0, None))[1]).shapes() | whole
    own = Adapter(
        base.weights.location,
        note.revision,
        note.fingerprint if note.version > 1 else fingerprint_of(base, trained.control),
        config.rank,
        config.alpha,
        config.dropout,
        factors={name: partial(factors, name) for name in adapted},
        replaced=frozenset(whole),
        frozen=frozen,
        base_type=config.base_type,
    )
    quantized = after_changes(frozen, updated=adapted, replaced=whole)
    kept = after_changes(base.weights, replaced=whole)
    # Rounding mixes a lower adapter into its base for good.
    lower = None if config.base_type else base.adapter
    return Merged(
        Computed(trained.location, shapes, read, quantized),
        _stacked(lower, own) if lower else own,
        Computed(trained.location, shapes | stored, read_unmerged, kept),
        base.towers,
    )


def without_update(model: Pretrained) -> Pretrained:
    """A LoRA run's base as training saw it, with any tensors that the run trained whole."""
    adapter, source = model.own_adapter(), model.weights

    def read(shard: Shard) -> np.ndarray:
        return (adapter.frozen if shard.name in adapter.factors else source).read(shard)

    quantized = after_changes(source, replaced=adapter.factors)
    quantized |= {x: own for x, own in adapter.frozen.quantized.items() if x in adapter.factors}
    weights = Computed(source.location, source.shapes, read, quantized)
    return replace(model, weights=weights, adapter=None, unmerged=None)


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
