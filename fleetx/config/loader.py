"""From a file and overrides to a checked configuration, or to one clear error."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fleetx.common.errors import InputError, suggestion
from fleetx.common.machine import world_size
from fleetx.config.document import Node, apply_override, locate, read_mapping, read_with_bases
from fleetx.config.fields import ConfigError, Origins, Section, section_type
from fleetx.config.parallel import Degrees
from fleetx.config.resolve import SCHEDULE_KEYS, resolve
from fleetx.config.schema import Config

# PaddleFleetX keys that ask for something that fleetx does not do.
UNSUPPORTED = {
    "Compress.Prune": "pruning",
    "Compress.Distillation": "distillation",
}
_OTHER_NAMES = (("root", "input_dir"), ("max_length", "max_seq_len"))

Source = str | os.PathLike[str] | Mapping[str, Any]


def load_config(path: Source, overrides: Iterable[str] = (), *, ranks: int | None = None) -> Config:
    """Reads a YAML file, a shipped configuration's name or a dict, with `Key.sub=value` overrides.

    The batch arithmetic is done for `ranks` processes, by default those of this launch.
    Raises InputError, naming the file and line.
    """
    root = _read_tree(path, overrides)
    config = _validated(root)
    try:
        config = resolve(config, world_size() if ranks is None else ranks)
        _refuse_ignored_schedule_keys(root, config)
    except ConfigError as error:
        node = root.find(error.key.split("."))
        raise InputError(f"{node.where}: {error}" if node else str(error)) from None
    return config


def read_config(path: Source, overrides: Iterable[str]) -> Config:
    """As it is written: what is unset stays so."""
    return _validated(_read_tree(path, overrides))


def load_config_for_any_launch(path: Source, overrides: Sequence[str], ranks: int = 0) -> Config:
    """For `ranks` if its layout suits so many, and else for the fewest that it does suit."""
    if ranks:
        with suppress(InputError):
            return load_config(path, overrides, ranks=ranks)
    return load_config(path, overrides, ranks=Degrees.of(read_config(path, overrides)).ranks)


def load_config_for_one_process(path: Source, overrides: Iterable[str]) -> Config:
    """For commands that never launch ranks, and take a training run's file as it is."""
    undone = ["Distributed={_inherited_: false}", "Global.global_batch_size="]
    return load_config(path, [*overrides, *undone], ranks=1)


def _read_tree(path: Source, overrides: Iterable[str]) -> Node:
    if isinstance(path, Mapping):
        root = read_mapping(path)
    else:
        root = read_with_bases(locate(os.fspath(path), Path()))
    for override in overrides:
        apply_override(root, override)
    for split in ("Train", "Eval", "Test"):
        _keep_nearer_names(root.find(["Data", split, "dataset"]))
    return root


def _keep_nearer_names(dataset: Node | None) -> None:
    """Of two names for one key, an override wins over the file, and the file over its base."""
    keys = dataset.value if dataset and isinstance(dataset.value, dict) else {}
    for names in _OTHER_NAMES:
        given = {keys[name].distance: name for name in names if name in keys and keys[name].value}
        if len(given) == 2:
            del keys[given[max(given)]]


def _validated(root: Node) -> Config:
    distances = root.distances()
    if "Compress.pretrained" in distances:
        distances["Model.pretrained"] = distances["Compress.pretrained"]
    try:
        return Config.model_validate(root.plain()).with_origins(Origins(distances))
    except ValidationError as error:
        raise InputError(_explain(root, error.errors()[0])) from None


def _refuse_ignored_schedule_keys(root: Node, config: Config) -> None:
    """Naming another schedule drops the old one's keys, but setting one after that is a mistake."""
    section, name = root.find(["Optimizer", "lr"]), config.optimizer.lr.name
    if section is None or name is None:
        return
    own = SCHEDULE_KEYS[name]
    named = section.child("name")
    for key in sorted({key for keys in SCHEDULE_KEYS.values() for key in keys} - set(own)):
        node = section.child(key)
        if node and node.value and not (named and named.value and named.distance <= node.distance):
            raise ConfigError(
                f"Optimizer.lr.{key}", f"is not a key of {name}, which has {', '.join(own)}"
            )


def _explain(root: Node, error: Any) -> str:
    node, path = root, []
    for part in map(str, error["loc"]):
        if child := node.child(part):  # pydantic adds steps of its own
            node = child
            path.append(part)
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        if key in UNSUPPORTED:
            return f"{node.where}: {key} asks for {UNSUPPORTED[key]}, which is not supported"
        return f"{node.where}: unknown key {key}{_hint(path)}"
    if error["type"] == "missing":
        return f"{node.where}: {key} needs the key {error['loc'][-1]}"
    if error["type"] == "model_type":
        return f"{node.where}: {key} is {_shown(node)}, but should be a mapping of keys"
    wish = error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("List ")
    wish = wish.partition(", unable to")[0].partition(" after validation")[0]
    return f"{node.where}: {key} is {_shown(node)}, but {wish}"


def _shown(node: Node) -> str:
    text = repr(node.plain())
    return text if len(text) < 200 else f"{text[:200]}..."


def _hint(path: list[str]) -> str:
    *parents, word = path
    parent = ".".join(part for part in parents if not part.isdecimal())
    keys = [key.rpartition(".") for key in _all_keys(Config)]
    siblings = [name for section, _, name in keys if section == parent]
    elsewhere = [f"{section}.{name}" for section, _, name in keys if name == word and section]
    if elsewhere:
        return f"; did you mean {elsewhere[0]}?"
    return suggestion(word, siblings) or f"; the keys here are {', '.join(siblings)}"


def _all_keys(section: type[Section]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(field.alias or name)
        if inner := section_type(field.annotation):
            keys += [f"{field.alias or name}.{key}" for key in _all_keys(inner)]
    return keys
