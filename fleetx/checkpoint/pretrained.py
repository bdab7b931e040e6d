"""Opens whatever `Model.pretrained` names."""

from pathlib import Path

from fleetx.checkpoint.formats import huggingface
from fleetx.checkpoint.series import find_checkpoint
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.distributed.group import Group
from fleetx.models.gpt.sizes import ARCHITECTURE


def open_pretrained(location: str, world: Group) -> Pretrained:
    try:
        return _open_fleetx(location, world) or huggingface.open_gpt2(location)
    except InputError as error:
        raise InputError(f"Model.pretrained: {error}") from None


def _open_fleetx(location: str, world: Group) -> Pretrained | None:
    path = Path(location).expanduser()
    if path.is_file():
        raise InputError(f"{location} is a file; name the folder that holds the model")
    checkpoint = find_checkpoint(path, world, with_optimizer=False)
    if checkpoint is None:
        return None
    model = checkpoint.manifest.config["Model"]
    if not all(key in model for key in ARCHITECTURE):
        raise InputError(f"{checkpoint.folder} was written by {model['module']}, and is no GPT")
    has_own = "tokenizer.json" in checkpoint.manifest.files
    tokenizer = str(checkpoint.folder) if has_own else model.get("tokenizer")
    return Pretrained(checkpoint, {key: model[key] for key in ARCHITECTURE}, tokenizer)
