"""What a configuration's own run supplies: weights for the commands that infer, and a tokenizer."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fleetx.checkpoint.bases import NOTE
from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import FILE_NAME, DamagedError, Manifest, read_manifest, setting_of
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import fault_of
from fleetx.config import Config
from fleetx.config.fields import value_at
from fleetx.data.tokenizers.loading import TOKENIZER_FILES
from fleetx.distributed.control.plane import ControlPlane

OWN_RUN, CHECKPOINT, PRETRAINED = _KEYS = (
    "Engine.save_load.output_dir",
    "Engine.save_load.ckpt_dir",
    "Model.pretrained",
)


def find_weights(config: Config, control: ControlPlane) -> tuple[str, str]:
    """The key that names them, and their location."""
    key = control.on_first("the choice of the weights", lambda: _key_of_the_weights(config))
    return key, value_at(config.as_dict(), key)


def stored_tokenizer(config: Config, name: str, control: ControlPlane) -> str | None:
    """A checkpoint of the run to resume that has a whole copy of the tokenizer `name`."""
    return control.on_first("the choice of the tokenizer", lambda: _find_tokenizer(config, name))


def resumed_checkpoint(config: Config, control: ControlPlane) -> Path | None:
    """Of the run to resume, for what has to be known before it loads. Its tensors are unchecked."""

    def find() -> str | None:
        found = (x for x, stored in _resumable(config) if _has_whole(x, stored, [NOTE]))
        return next(map(str, found), None)

    folder = control.on_first("the search for the run to resume", find)
    return Path(folder) if folder else None


def _has_whole(folder: Path, stored: Manifest, names: Iterable[str]) -> bool:
    return not any(fault_of(folder / x, stored.files[x]) for x in names if x in stored.files)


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
        if (
            stored.files.keys().isdisjoint(TOKENIZER_FILES)
            or stored.setting("Model.tokenizer") != name
        ):
            return None
        if _has_whole(folder, stored, TOKENIZER_FILES):
            return str(folder)
    return None


def _key_of_the_weights(config: Config) -> str:
    folder, settings = config.output_folder, config.as_dict()
    saved = CheckpointManager.of_output(folder).paths().values()
    keys = [key for key in _KEYS if (saved if key == OWN_RUN else value_at(settings, key))]
    if not keys:
        raise InputError(
            f"no weights are named, and {folder} holds no checkpoint; train first, or pass "
            "-o Model.pretrained=NAME_OR_PATH"
        )
    is_its_run = any(_continues(path, config) for path in reversed(saved))
    keys = [key for key in keys if config.origins.is_override(key)] or keys
    key = keys[1] if keys[0] == OWN_RUN and keys[1:] and not is_its_run else keys[0]
    if key == PRETRAINED and OWN_RUN in keys and OWN_RUN in config.origins.since(PRETRAINED):
        _refuse_another_base(config, [*saved][-1])
    if is_its_run and key != OWN_RUN:
        log.warning(
            f"this takes {value_at(settings, key)}, which -o names, and not the run that was "
            f"trained from it; for that, add -o {OWN_RUN}={folder}"
        )
    return key


def _refuse_another_base(config: Config, checkpoint: Path) -> None:
    """The base may have moved, or have been named with -o. Then the user means the run."""
    named, folder = config.model.pretrained or "", config.output_folder
    base = setting_of(str(checkpoint), PRETRAINED)
    is_within = Path(named.removesuffix(":best")).expanduser().is_relative_to(folder)
    if base and not is_within and not config.origins.is_override(PRETRAINED):
        raise InputError(
            f"{PRETRAINED} is {named}, but the run in {folder} started from {base}. Choose the "
            f"weights with -o {OWN_RUN}={folder} or -o {PRETRAINED}={named}"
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
