"""From a file and overrides to a checked configuration, or to one clear error."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from fleetx.common.errors import InputError, either, suggestion
from fleetx.common.machine import world_size
from fleetx.config.document import Node, read_tree
from fleetx.config.fields import ConfigError, Origins, Section, complaint_of, section_type
from fleetx.config.paddlefleetx import FOREIGN_KEYS, translate
from fleetx.config.parallel import Degrees
from fleetx.config.resolve import resolve
from fleetx.config.schema import Config
from fleetx.spec.families import FAMILIES

Source = str | os.PathLike[str] | Mapping[str, Any]

_TRL_KEYS = {
    "max_completion_length": "Generation.max_dec_len",
    "reward_funcs": "Model.grpo.rewards",
}


def load_config(path: Source, overrides: Iterable[str] = (), *, ranks: int | None = None) -> Config:
    """Reads a YAML file, a shipped configuration's name or a dict, with `Key.sub=value` overrides.

    The batch arithmetic is done for `ranks` processes, by default those of this launch.
    Raises InputError, naming the file and line.
    """
    root = read_tree(path, overrides)
    config = _validated(root)
    with _locating_errors(root, config.origins):
        return resolve(config, world_size() if ranks is None else ranks)


def read_config(path: Source, overrides: Iterable[str]) -> Config:
    """As it is written: what is unset stays so."""
    return _validated(read_tree(path, overrides))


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


def _validated(root: Node) -> Config:
    keys = root.plain()
    with _locating_errors(root, Origins()):
        origins = translate(keys, root.distances())
    try:
        return Config.model_validate(keys).with_origins(origins)
    except ValidationError as error:
        raise InputError(_explain(root, origins, error.errors()[0])) from None


@contextmanager
def _locating_errors(root: Node, origins: Origins) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        key = origins.spelling(error.key)
        where = f"{node.where}: " if (node := root.find(key.split("."))) else ""
        raise InputError(f"{where}{key} {error.complaint}") from None


def _explain(root: Node, origins: Origins, fault: Any) -> str:
    parts: list[str] = []
    for part in map(str, fault["loc"]):
        written = origins.spellings.get(".".join([*parts, part]))
        parts = written.split(".") if written else [*parts, part]
    node, path = root, []
    for part in parts:
        if child := node.child(part):  # pydantic adds steps of its own
            node = child
            path.append(part)
    key = ".".join(path)
    if fault["type"] == "extra_forbidden":
        return f"{node.where}: unknown key {key}{_hint(path)}"
    if fault["type"] == "missing":
        return f"{node.where}: {key} needs the key {parts[-1]}"
    choices = (
        re.findall("'(.+?)'", fault["ctx"]["expected"]) if fault["type"] == "literal_error" else []
    )
    begun = [choice for choice in choices if choice.startswith(f"{node.plain()}_")]
    hint = f"; did you mean {either(begun)}?" if begun else ""
    return f"{node.where}: {key} {complaint_of(node.plain(), fault)}{hint}"


def _hint(path: list[str]) -> str:
    *parents, word = path
    parent = ".".join(part for part in parents if not part.isdecimal())
    ours = _all_keys(Config)
    if parent == "Model.grpo" and word in _TRL_KEYS:
        return f"; did you mean {_TRL_KEYS[word]}?"
    if elsewhere := [key for key in (*ours, *FOREIGN_KEYS) if key.endswith(f".{word}")]:
        return f"; did you mean {elsewhere[0]}?"
    if parent.startswith("Model") and (spelt := _our_keys_for(word)):
        return f"; did you mean {either(spelt)}?"
    near = suggestion(word, _names_in(parent, [*ours, *FOREIGN_KEYS]))
    return near or f"; the keys here are {', '.join(_names_in(parent, ours))}"


def _our_keys_for(word: str) -> list[str]:
    """For a key of config.json, as the first family that has it. `layer_types` has several."""
    found = []
    for family in FAMILIES.values():
        keys = {x.theirs: ours for ours, x in {**family.options, **family.sizes}.items()}
        keys |= {theirs: f"moe_configs.{ours}" for ours, theirs in family.moe_keys.items()}
        found += [f"Model.{keys[word]}"] if word in keys else []
    return [*dict.fromkeys(found)] if word == "layer_types" else found[:1]


def _names_in(section: str, keys: list[str]) -> list[str]:
    return [name for parent, _, name in (key.rpartition(".") for key in keys) if parent == section]


def _all_keys(section: type[Section]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(field.alias or name)
        if inner := section_type(field.annotation):
            keys += [f"{field.alias or name}.{key}" for key in _all_keys(inner)]
    return keys
