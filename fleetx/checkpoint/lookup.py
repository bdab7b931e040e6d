"""What a configuration's own run supplies: weights for the commands that infer, and a tokenizer."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import FILE_NAME, DamagedError, Manifest, read_manifest
from fleetx.common.errors import InputError
from fleetx.common.files import fault_of
from fleetx.config import Config
from fleetx.config.fields import value_at
from fleetx.data.tokenizers.loading import TOKENIZER_FILES
from fleetx.distributed.control.plane import ControlPlane


def find_weights(config: Config, control: ControlPlane) -> tuple[str, str]:
    """The key that names them, and their location."""
    key = control.on_first("the choice of the weights", lambda: _key_of_the_weights(config))
    return key, value_at(config.as_dict(), key)


def stored_tokenizer(config: Config, name: str, control: ControlPlane) -> str | None:
    """A checkpoint of the run to resume that has a whole copy of the tokenizer `name`."""
    return control.on_first("the choice of the tokenizer", lambda: _find_tokenizer(config, name))


def resumed_run(config: Config, control: ControlPlane) -> dict[str, Any]:
    """The `config` and `state` of the run to resume, for what has to be known before it loads."""

    def find() -> dict[str, Any]:
        found = (x.model_dump(include={"config", "state"}) for _, x in _resumable(config))
        return next(found, {})

    return control.on_first("the settings of the run to resume", find)


def _resumable(config: Config) -> Iterator[tuple[Path, Manifest]]:
    """The newest first."""
    folders = list(CheckpointManager.of_output(config.output_folder).paths().values())
    if not folders and config.engine.save_load.ckpt_dir:
        named = Path(config.engine.save_load.ckpt_dir).expanduser()
        named = run_of_best(named) or named  # its checkpoints have the same settings
        runs = CheckpointManager.of_output(named), CheckpointManager(named)
        folders = (
            [named]
            if (named / FILE_NAME).exists()
            else [x for run in runs for x in run.paths().values()]
        )
    for folder in reversed(folders):
        with suppress(DamagedError):
            yield folder, read_manifest(folder)


def _find_tokenizer(config: Config, name: str) -> str | None:
    for folder, stored in _resumable(config):
        files = {x: stored.files[x] for x in TOKENIZER_FILES if x in stored.files}
        if not files or stored.setting("Model.tokenizer") != name:
            return None
        if not any(fault_of(folder / file, entry) for file, entry in files.items()):
            return str(folder)
    return None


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
