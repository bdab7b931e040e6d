"""A fleetx checkpoint as a source of weights, or written with weights alone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from fleetx.checkpoint import adapters
from fleetx.checkpoint.formats.gpt_weights import read_architecture
from fleetx.checkpoint.manifest import FILE_NAME
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.source import Pretrained, TensorSource
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.common.errors import InputError
from fleetx.common.versioned import validated
from fleetx.config.schema import Config
from fleetx.data.tokenizer import Tokenizer, tokenizer_beside
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.shard import Shard
from fleetx.models import quantization
from fleetx.models.gpt.sizes import ARCHITECTURE, SCORE, Architecture, tensor_shapes


class _State(BaseModel):
    step: NonNegativeInt


class _Stored(BaseModel):
    state: _State
    config: Config


def read(
    checkpoint: Checkpoint, open_base: Callable[[Architecture, str], Pretrained]
) -> Pretrained:
    manifest, folder = checkpoint.manifest, checkpoint.folder
    path = folder / FILE_NAME
    stored = validated(_Stored, {"state": manifest.state, "config": manifest.config}, path)
    model = stored.config.model
    if not all(manifest.setting(f"Model.{key}") for key in ARCHITECTURE):
        raise InputError(f"{folder} was written by {model.module}, and is no GPT")
    keys = {key: (key, None) for key in ARCHITECTURE}
    architecture = read_architecture(path, model.model_dump(), keys, {})
    weights: TensorSource = checkpoint
    if model.lora:
        weights = adapters.merged(checkpoint, model.lora, partial(open_base, architecture))
    shapes = tensor_shapes(architecture)
    if model.num_classes:
        shapes[SCORE] = (model.hidden_size, model.num_classes)
    found = {item for item in weights.shapes.items() if not item[0].endswith(quantization.ENDINGS)}
    if odd := found ^ set(shapes.items()):
        raise InputError(
            f"{folder}: the tensor {min(odd)[0]} is missing, surplus or misshapen for a GPT"
        )
    return Pretrained(
        weights,
        architecture,
        tokenizer_beside(str(folder)) or model.tokenizer,
        stored.state.step,
        labels=tuple(model.labels or ()),
        max_length=stored.config.data.train.dataset.max_seq_len,
        lead_in=model.lead_in,
        quantization=stored.config.quantization,
    )


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    keys = model.architecture | {"tokenizer": tokenizer.name if tokenizer else None}
    config = Config.model_validate({"Model": keys})
    if SCORE in model.weights.shapes:
        config.model.num_classes = model.weights.shapes[SCORE][1]
        config.model.labels, config.model.lead_in = list(model.labels) or None, model.lead_in
        config.data.train.dataset.max_seq_len = model.max_length
    config.compress.quantization = model.quantization or config.compress.quantization
    shards = [Shard.whole(name, shape) for name, shape in model.weights.shapes.items()]
    contents = Contents(
        weights=[(shard, partial(model.weights.read, shard)) for shard in shards],
        optimizer=[],
        state={"step": model.steps, "identity": {}},
        config=config.as_dict(),
        assets=tokenizer.files() if tokenizer else {},
    )
    write_checkpoint(folder, contents, ControlPlane())
