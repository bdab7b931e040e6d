"""Which weights `eval`, `generate` and `export` use. A training configuration means its own run."""

from pathlib import Path

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import DamagedError, read_manifest
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.fields import value_at
from fleetx.distributed.control.plane import ControlPlane


def find_weights(config: Config, control: ControlPlane) -> tuple[str, str]:
    """The key that names them, and their location."""
    key = control.on_first("the choice of the weights", lambda: _key_of_the_weights(config))
    return key, value_at(config.as_dict(), key)


def _key_of_the_weights(config: Config) -> str:
    pretrained, folder = config.model.pretrained, config.output_folder
    named, saved = (
        config.engine.save_load.ckpt_dir,
        CheckpointManager.of_output(folder).paths().values(),
    )
    if any(_continues(path, config) for path in reversed(saved)) or (
        saved and not named and not pretrained
    ):
        return "Engine.save_load.output_dir"
    if named:
        return "Engine.save_load.ckpt_dir"
    if pretrained:
        return "Model.pretrained"
    raise InputError(
        f"no weights are named, and {folder} holds no checkpoint; train first, or pass "
        "-o Model.pretrained=NAME_OR_PATH"
    )


def _continues(checkpoint: Path, config: Config) -> bool:
    """Whether this checkpoint's run started from the weights that the configuration names."""
    try:
        stored = read_manifest(checkpoint)
    except DamagedError:
        return False
    save_load = config.engine.save_load
    if save_load.ckpt_dir:
        return bool(stored.setting("Engine.save_load.ckpt_dir") == save_load.ckpt_dir)
    # The default folder may hold a run that has nothing to do with this configuration.
    is_meant = "output_dir" in save_load.model_fields_set
    keys = ["pretrained"] if is_meant else ["pretrained", "module"]
    return all(stored.setting(f"Model.{key}") == getattr(config.model, key) for key in keys)
