"""A fleetx checkpoint as a source of weights, or written with weights alone."""

from functools import partial
from pathlib import Path

from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.source import Pretrained
from fleetx.checkpoint.writer import Contents, write_checkpoint
from fleetx.common.errors import InputError
from fleetx.config.schema import Config
from fleetx.data.tokenizer import Tokenizer, tokenizer_beside
from fleetx.distributed.group import Group
from fleetx.distributed.shard import Shard
from fleetx.models.gpt.sizes import ARCHITECTURE, tensor_shapes


def read(checkpoint: Checkpoint) -> Pretrained:
    model, folder = checkpoint.manifest.config["Model"], checkpoint.folder
    if not all(key in model for key in ARCHITECTURE):
        raise InputError(f"{folder} was written by {model['module']}, and is no GPT")
    architecture = {key: model[key] for key in ARCHITECTURE}
    if checkpoint.shapes != (shapes := tensor_shapes(architecture)):
        name, _ = min(set(shapes.items()) ^ set(checkpoint.shapes.items()))
        raise InputError(f"{folder}: the tensor {name} is missing, surplus or misshapen for a GPT")
    tokenizer = tokenizer_beside(str(folder)) or model.get("tokenizer")
    return Pretrained(checkpoint, architecture, tokenizer, checkpoint.manifest.state["step"])


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    keys = model.architecture | {"tokenizer": tokenizer.name if tokenizer else None}
    config = Config.model_validate({"Model": keys})
    shards = [Shard.whole(name, shape) for name, shape in model.weights.shapes.items()]
    contents = Contents(
        weights=[(shard, partial(model.weights.read, shard)) for shard in shards],
        optimizer=[],
        state={"step": model.steps, "identity": {}},
        config=config.as_dict(),
        assets=tokenizer.files() if tokenizer else {},
    )
    write_checkpoint(folder, contents, Group())
