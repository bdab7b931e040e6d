"""Finds the weights that a command is to run, and makes the configuration describe them."""

from dataclasses import replace
from pathlib import Path

from fleetx.checkpoint.manager import CheckpointManager
from fleetx.checkpoint.manifest import DamagedError, read_manifest
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.fields import value_at
from fleetx.distributed.control.plane import ControlPlane
from fleetx.engine.output import output_folder
from fleetx.models.gpt.sizes import SCORE
from fleetx.modules.gpt_setup import GPTSetup


def trained_setup(config: Config, control: ControlPlane, classifier: bool | None) -> GPTSetup:
    """`classifier` says which head is wanted. With None it is the one that the weights have."""
    model, asks_for_scales = config.model, config.compress.quantization.enable
    key, model.pretrained = find_weights(config, control)
    model.lora = config.compress.quantization.enable = None  # the weights come merged
    setup = GPTSetup(config, control, key)
    assert setup.pretrained
    stored, location = setup.pretrained, setup.pretrained.weights.location
    classes = stored.weights.shapes.get(SCORE, (0, 0))[1]
    if classifier and not classes:
        raise InputError(f"{key}: {location} has no classifier's head; finetune it first")
    if classifier is False or not classes:
        model.num_classes = model.labels = None
    elif model.labels and len(model.labels) != classes:
        raise InputError(f"Model.labels has {len(model.labels)} names, but {location} {classes}")
    else:
        model.num_classes, model.labels = classes, model.labels or list(stored.labels) or None
        setup.pretrained = replace(stored, labels=tuple(model.labels or ()))  # keys may rename them
    if stored.lead_in is not None:
        model.lead_in = stored.lead_in
    if asks_for_scales and not stored.quantization:
        raise InputError(
            f"Compress.Quantization is enabled, but {location} has no scales; train it with that "
            "section first, or pass -o Compress.Quantization.enable=false"
        )
    if stored.quantization and asks_for_scales is not False:
        config.compress.quantization, model.fuse_attn_qkv = stored.quantization, True
    return setup


def find_weights(config: Config, control: ControlPlane) -> tuple[str, str]:
    """The key that names them, and their location. A training configuration means its own run."""
    key = control.on_first("the choice of the weights", lambda: _key_of_the_weights(config))
    return key, value_at(config.as_dict(), key)


def _key_of_the_weights(config: Config) -> str:
    pretrained, folder = config.model.pretrained, output_folder(config)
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
