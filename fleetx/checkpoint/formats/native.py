"""A fleetx checkpoint as a source of weights, or written with weights alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from fleetx.checkpoint import bases
from fleetx.checkpoint.formats import towers
from fleetx.checkpoint.formats.config_json import checked_spec, read_sizes
from fleetx.checkpoint.formats.foreign import cut
from fleetx.checkpoint.manifest import FILE_NAME, Manifest
from fleetx.checkpoint.publishing import lineage
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.source import TABLES, Pretrained, Regularization, TensorSource
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.common.errors import InputError
from fleetx.common.files import validated
from fleetx.config.schema import Config
from fleetx.data.finetuning.glue import task_of
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import OPTION_KEYS
from fleetx.spec.pruning import without_share
from fleetx.spec.tensor import QUANTIZATION_SUFFIXES
from fleetx.spec.transformer import SIZE_KEYS, TransformerSpec

_PIECE_VALUES = 1 << 26  # of a table of tokens, which may be far larger than any other tensor


class _State(BaseModel):
    step: NonNegativeInt


class _Stored(BaseModel):
    state: _State
    config: Config


def read_settings(folder: Path, manifest: Manifest) -> tuple[_Stored, TransformerSpec]:
    path = folder / FILE_NAME
    stored = validated(_Stored, {"state": manifest.state, "config": manifest.config}, path)
    model = stored.config.model
    if not all(manifest.setting(f"Model.{key}") for key in SIZE_KEYS):
        raise InputError(f"{folder} was written by {model.module}, and is not a GPT")
    keys = model.model_dump(exclude_none=True)
    options = {key: keys[key] for key in (*OPTION_KEYS, "moe_configs") if key in keys}
    return stored, checked_spec(path, read_sizes(path, keys) | options, model.family)


def read(
    checkpoint: Checkpoint, open_base: Callable[[TransformerSpec, str], Pretrained]
) -> Pretrained:
    stored, spec = read_settings(folder := checkpoint.folder, checkpoint.manifest)
    model, rule = stored.config.model, stored.config.pruning
    spec = without_share(spec, rule.ratio) if rule else spec
    weights: TensorSource = checkpoint
    adapter = unmerged = base_towers = None
    if model.lora:
        merged = bases.merged(checkpoint, model.lora, partial(open_base, spec))
        weights, adapter, apart, base_towers = merged
        unmerged = (model.lora, apart) if model.lora.base_type else None
    shapes = replace(spec, num_classes=model.num_classes).shapes()
    found = {item for item in weights.shapes.items() if not item[0].endswith(QUANTIZATION_SUFFIXES)}
    if odd := found ^ set(shapes.items()):
        raise InputError(
            f"{folder}: the tensor {min(odd)[0]} is missing, surplus or misshapen for "
            + spec.family.title
        )
    return Pretrained(
        weights,
        spec,
        tokenizer_beside(str(folder)) or model.tokenizer,
        stored.state.step,
        labels=tuple(model.labels or ()),
        max_length=stored.config.data.train.dataset.max_seq_len,
        lead_in=model.lead_in,
        quantization=stored.config.quantization,
        files=(folder / FILE_NAME,),  # it has the checksums of the others
        towers=towers.read_note(folder) or base_towers,  # earlier releases wrote no note
        adapter=adapter,
        unmerged=unmerged,
        reads_pairs=len(task_of(stored.config.data.train.dataset).texts) > 1,
        regularization=Regularization.of_run(stored.config),
    )


def write(
    folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str = "float32"
) -> None:
    keys = model.spec.model_keys() | {"tokenizer": tokenizer.name if tokenizer else None}
    config = Config.model_validate({"Model": keys}).updated(model.regularization.stored_keys())
    if model.classes:
        config = config.updated(
            {
                "Model.num_classes": model.classes,
                "Model.labels": list(model.labels) or None,
                "Model.lead_in": model.lead_in,
                "Data.Train.dataset.max_seq_len": model.max_length,
            }
        )
    if model.quantization:
        config = config.updated({"Compress.Quantization": model.quantization})
    shards: list[Shard] = []
    for name, shape in model.weights.shapes.items():
        whole = Shard.whole(name, shape)
        shards += cut(whole, 0, _PIECE_VALUES) if name in TABLES else [whole]
    control = ControlPlane()
    assets = tokenizer.files() if tokenizer else {}
    assets |= towers.note_files(towers.note_of(model.towers, None, control))
    assets |= {lineage.FILE_NAME: model.lineage.as_json().encode()} if model.lineage else {}
    contents = Contents(
        weights=[(shard, partial(model.weights.read, shard)) for shard in shards],
        optimizer=[],
        state={"step": model.steps, "identity": {}},
        config=config.as_dict(),
        assets=assets,
    )
    write_checkpoint(folder, contents, control)
