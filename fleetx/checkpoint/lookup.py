"""What a run supplies: weights and settings for the commands that use it, and a tokenizer."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetx.checkpoint.bases import NOTE
from fleetx.checkpoint.manager import CheckpointManager, run_of_best
from fleetx.checkpoint.manifest import FILE_NAME, DamagedError, Manifest, read_manifest, setting_of
from fleetx.checkpoint.publishing import lineage
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import cache_folder, fault_of
from fleetx.common.hashing import key_of
from fleetx.config import Config
from fleetx.config.data_section import SourceConfig
from fleetx.config.fields import value_at
from fleetx.config.loader import Source, read_config
from fleetx.data.given import ROWS
from fleetx.data.tokenizers.loading import TOKENIZER_FILES
from fleetx.distributed.control.plane import ControlPlane

OWN_RUN, CHECKPOINT, PRETRAINED = _KEYS = (
    "Engine.save_load.output_dir",
    "Engine.save_load.ckpt_dir",
    "Model.pretrained",
)
_MODEL = "MODEL"  # among a configuration's origins, if the weights were named in its place
_OF_ITS_FILES = {"include", "encoding", "delimiter", "hold_out", "max_examples"}  # not of new ones

Loader = Callable[[Source, Sequence[str]], Config]


def config_of_model(name: str, overrides: Sequence[str], load: Loader, with_splits: bool) -> Config:
    """For exactly these weights. `with_splits` is for the scoring of a run's own splits."""
    written = read_config({}, overrides)
    if not name or written.model.pretrained or written.engine.save_load.ckpt_dir:
        raise InputError(
            f"name the weights once, as MODEL, and not in {PRETRAINED} or {CHECKPOINT}"
        )
    keys: dict[str, Any] = {"Model": {}, "Engine": {}}
    if stored := next(_manifests_in(name), None):
        keys |= _keys_of_run(name, _as_it_ran(*stored), written, with_splits)
    keys["Model"]["pretrained"] = name
    keys["Engine"]["save_load"] = {"output_dir": _results_folder(name, written.model.revision)}
    config = load(keys, overrides)
    distances = {**config.origins.distances, _MODEL: 0}
    return config.with_origins(replace(config.origins, distances=distances))


def is_named_alone(config: Config) -> bool:
    return config.origins.is_override(_MODEL)


def stored_config(name: str) -> Config | None:
    """The keys of the model and of its answers, if the name is a run's or a checkpoint's."""
    if not (stored := next(_manifests_in(name), None)):
        return None
    return read_config({x: stored[1].config.get(x) for x in ("Model", "Generation")}, [])


def _as_it_ran(checkpoint: Path, manifest: Manifest) -> Config:
    """The rows that a run keeps in its folder are found wherever that is now."""
    sections = ("Global", "Engine", "Model", "Data")
    run = read_config({section: manifest.config.get(section) for section in sections}, [])
    rows = Path(run.engine.save_load.output_dir, ROWS).expanduser()
    for name, section in run.as_dict()["Data"].items():
        paths = [Path(source["path"]) for source in section["dataset"].get("input_dir", ())]
        if len(paths) == 1 and paths[0].parent == rows:
            copy = SourceConfig(path=os.path.normpath(checkpoint / "../.." / ROWS / paths[0].name))
            if Path(copy.path).is_file():
                run = run.updated({f"Data.{name}.dataset.input_dir": [copy]})
    return run


def _keys_of_run(name: str, run: Config, written: Config, with_splits: bool) -> dict[str, Any]:
    """What it stored about its data. A class that it names counts only if `written` names it too.

    So this lists the keys to take, and none of them may lead to an import.
    """
    taken = {"chat_date"}
    if not run.model.is_built_in:
        if written.model.module == run.model.module:
            taken = run.model.model_fields_set - {"objective", "revision", "virtual_pp_degree"}
        elif with_splits:
            raise InputError(
                f"{name} was trained by your own module, which fleetx imports only if you name "
                f"it; pass -o Model.module={run.model.module}"
            )
    elif written.model.objective == run.objective:
        taken |= {"loss", "metric", "dpo", "options", "teacher", "distill"}
    elif with_splits and (own := run.model.own_objective):
        log.info(f"{name} was trained by {own}; to score with it, pass -o Model.objective={own}")
    elif not (written.model.objective or run.model.own_objective):
        taken |= {"loss", "metric", "dpo"}
    if run.model.answer_metric:  # `eval` decides on that one
        taken.discard("metric")
    model = run.model.model_dump(include=taken, exclude_none=True)
    if not with_splits:
        left_out = _OF_ITS_FILES  # its input stays, so that eval can tell what was trained on
        if written.model.objective not in (None, run.objective):
            left_out = left_out | {"input_dir", "split"}
        dataset = run.data.train.dataset.model_dump(exclude=left_out, exclude_none=True)
        return {"Model": model, "Data": {"Train": {"dataset": dataset}}}
    return {
        "Model": model,
        "Data": {x: {"dataset": keys["dataset"]} for x, keys in run.as_dict()["Data"].items()},
        "Global": {"seed": run.global_.seed},
        "Engine": {"mix_precision": run.engine.mix_precision.model_dump(exclude_defaults=True)},
    }


def _results_folder(name: str, revision: str | None) -> Path:
    """Each model has its own, which lies within the model's only if that is a run."""
    path = Path(name).expanduser()
    run = run_of_best(path) or path
    if CheckpointManager.of_output(run).paths() and os.access(run, os.W_OK):
        return run if run == path else run / "best"
    place = path.resolve() if run.exists() else path
    is_within = Path("output").resolve().is_relative_to(place)
    folder = cache_folder("results") if is_within else Path("output")
    return folder / f"{place.name[:100]}-{key_of(0, ascii(place), ascii(revision)) % 16**8:08x}"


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
        found = (
            x
            for x, stored in _resumable(config)
            if _has_whole(x, stored, [NOTE, lineage.FILE_NAME])
        )
        return next(map(str, found), None)

    folder = control.on_first("the search for the run to resume", find)
    return Path(folder) if folder else None


def _has_whole(folder: Path, stored: Manifest, names: Iterable[str]) -> bool:
    return not any(fault_of(folder / x, stored.files[x]) for x in names if x in stored.files)


def _resumable(config: Config) -> Iterator[tuple[Path, Manifest]]:
    """The newest first."""
    own, named = CheckpointManager.of_output(config.output_folder), config.engine.save_load.ckpt_dir
    return _manifests_in(named) if named and not own.paths() else own.manifests()


def _manifests_in(location: str) -> Iterator[tuple[Path, Manifest]]:
    """Of a checkpoint, or of a run's, the newest first."""
    path = Path(location).expanduser()
    path = run_of_best(path) or path  # its checkpoints have the same settings
    if (path / FILE_NAME).exists():
        with suppress(DamagedError):
            yield path, read_manifest(path)
    yield from CheckpointManager(path).manifests()
    yield from CheckpointManager.of_output(path).manifests()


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
    if is_named_alone(config):
        return PRETRAINED
    folder, settings = config.output_folder, config.as_dict()
    saved = CheckpointManager.of_output(folder).paths().values()
    keys = [key for key in _KEYS if (saved if key == OWN_RUN else value_at(settings, key))]
    if not keys:
        raise InputError(
            f"no weights are named, and {folder} holds no checkpoint; train first, name a "
            "MODEL in place of -c, or pass -o Model.pretrained=NAME_OR_PATH"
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
    path = Path(named).expanduser()
    is_within = (run_of_best(path) or path).is_relative_to(folder)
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
