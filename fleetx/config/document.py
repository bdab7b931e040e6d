"""YAML files and `-o` overrides, merged into one tree that remembers where each key came from."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

import yaml

from fleetx.common.errors import InputError, suggestion
from fleetx.common.text import read_text
from fleetx.common.urls import without_secrets
from fleetx.config.json_schema import schema_text

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32  # of nesting, and of bases
MAX_VALUES = 100_000  # after expanding aliases, and then MAX_CHARACTERS holds again

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value"}
_SCHEMA = "json_schema"  # a key whose mapping is one value, in which "1" is not 1


@dataclass
class Node:
    value: dict[str, Node] | list[Node] | str | None
    where: str  # "file:line" or "-o Key=value"
    distance: int = 0  # 0 for an override, 1 for the file, 2 for its base, ...
    is_quoted: bool = False

    def as_json(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.as_json() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.as_json() for node in self.value]
        if self.value is None or self.is_quoted:
            return self.value
        with suppress(ValueError):
            return json.loads(self.value.lower() if self.value.isalpha() else self.value)
        return self.value

    def under(self, key: str) -> Node:
        """As the value of this key."""
        if key != _SCHEMA or not isinstance(self.value, dict):
            return self
        return Node(json.dumps(self.as_json()), self.where, self.distance)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items() if key != "_inherited_"}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def distances(self, prefix: str = "") -> dict[str, int]:
        """Of each key, by its dotted name. A mapping is as near as its nearest key."""
        found: dict[str, int] = {}
        for key, node in self.value.items() if isinstance(self.value, dict) else ():
            inner = node.distances(f"{prefix}{key}.")
            found |= inner | {prefix + key: min(inner.values(), default=node.distance)}
        return found

    def find(self, path: list[str]) -> Node | None:
        child = self.child(path[0])
        return child.find(path[1:]) if child and path[1:] else child

    def child(self, part: str) -> Node | None:
        if isinstance(self.value, dict):
            return self.value.get(part)
        if isinstance(self.value, list) and part.isdecimal() and int(part) < len(self.value):
            return self.value[int(part)]
        return None


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name: str, folder: Path) -> Path:
    """The file `name` relative to `folder`, or else the shipped configuration of that name."""
    path = folder / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    if found := shipped.get(name.removesuffix(".yaml")):
        return found
    hint = suggestion(path.stem, shipped) or f"; the shipped ones are {', '.join(shipped)}"
    raise InputError(f"{path} is neither a file nor a shipped configuration{hint}")


def read_tree(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str]) -> Node:
    """A mapping gives what a YAML file in the working folder would."""
    if isinstance(source, Mapping):
        root = _with_base(_from_python(source, 0), Path(), ())
    else:
        root = _read_file(locate(os.fspath(source), Path()))
    for override in overrides:
        _apply_override(root, override)
    return root


def literal_override(key: str, text: str) -> str:
    """One that takes its value as text, whatever that holds."""
    quoted = yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize)
    return f"{key}={quoted.strip()}"


def _read_file(path: Path, children: tuple[Path, ...] = (), distance: int = 1) -> Node:
    text = read_text(path, MAX_CHARACTERS, "a configuration")
    root = _Parser(str(path), distance).parse(text)
    if root.value is None:
        root.value = {}
    if not isinstance(root.value, dict):
        raise InputError(f"{root.where}: a configuration is a mapping of sections, such as Model:")
    return _with_base(root, path.parent, (*children, path))


def _from_python(value: Any, depth: int, name: str = "") -> Node:
    where = "the configuration"
    if name == _SCHEMA and isinstance(value, Mapping | type):
        return Node(schema_text(value), where, 1)
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: nested over {MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        inner = {str(key): _from_python(x, depth + 1, key) for key, x in value.items()}
        return Node(inner, where, 1)
    if isinstance(value, list | tuple):
        return Node([_from_python(item, depth + 1) for item in value], where, 1)
    if not isinstance(value, str | PurePath | Number | None):
        raise InputError(f"{where}: {value!r:.80} is no text, number, path, list or dict")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return Node(None if value is None else text, where, 1)


def _with_base(root: Node, folder: Path, chain: tuple[Path, ...]) -> Node:
    assert isinstance(root.value, dict)
    base = root.value.pop("_base_", None)
    if base is None or base.value is None:
        return root
    if not isinstance(base.value, str):
        raise InputError(f"{base.where}: _base_ names one file")
    try:
        base_path = locate(base.value, folder)
    except InputError as error:
        raise InputError(f"{base.where}: _base_: {error}") from None
    if any(base_path.samefile(other) for other in chain):
        cycle = " -> ".join(file.name for file in (*chain, base_path))
        raise InputError(f"{base.where}: _base_ forms a cycle: {cycle}")
    if len(chain) > MAX_DEPTH:
        raise InputError(f"{base.where}: _base_ leads through over {MAX_DEPTH} files")
    return _merge(_read_file(base_path, chain, root.distance + 1), root)


def _apply_override(root: Node, override: str) -> None:
    where = f"-o {without_secrets(override)}"
    dotted, equals, text = override.partition("=")
    *parents, last = parts = re.sub(r"\[(\d+)\]", r".\1", dotted.strip()).split(".")
    if not equals or not all(parts):
        raise InputError(f"{where}: an override has the form Section.key=value")
    if len(parts) > MAX_DEPTH:
        raise InputError(f"{where[:80]}: nested over {MAX_DEPTH} levels deep")
    text = text.strip()
    # Only lists, mappings, quotes and blanks need YAML, which would misread `a: b` and `a #b`.
    if text.startswith(tuple("[{'\"")) or text in ("", "~", "null", "None"):
        try:
            value = _Parser(where, 0).parse(text).under(last)
        except InputError as error:
            raise InputError(f"{error}. If it is plain text, write {dotted}='...'") from None
    else:
        value = Node(text, where)

    node = root
    for part in parents:
        node = node.child(part) or _put(node, part, Node(None, where))
    _put(node, last, _merge(node.child(last), value))


def _put(parent: Node, part: str, child: Node) -> Node:
    if parent.value is None:
        parent.value = {}
    if isinstance(parent.value, dict):
        parent.value[part] = child
    elif isinstance(parent.value, str):
        raise InputError(f"{child.where}: {part} is asked of the single value {parent.value!r}")
    elif parent.child(part):
        parent.value[int(part)] = child
    else:
        raise InputError(f"{child.where}: a list of {len(parent.value)} items has no item {part}")
    return child


def _merge(base: Node | None, node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node
    if not _inherits(node.value) or base is None or not isinstance(base.value, dict):
        return node
    merged = {key: _merge(base.value.get(key), child) for key, child in node.value.items()}
    return Node(base.value | merged, node.where, node.distance)


def _inherits(mapping: dict[str, Node]) -> bool:
    flag = mapping.get("_inherited_")
    if flag is None or flag.value is None:
        return True
    answer = yaml.SafeLoader.bool_values.get(str(flag.value).lower())
    if answer is None:
        raise InputError(f"{flag.where}: _inherited_ is true or false")
    return answer


class _Parser:
    """Turns YAML into nodes. It constructs no Python object but text, lists and mappings."""

    def __init__(self, source: str, distance: int) -> None:
        self.source, self.distance = source, distance
        self.values = self.characters = 0

    def parse(self, text: str) -> Node:
        try:
            tree = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            where = self._where(error.problem_mark)
            cause = ", ".join(filter(None, [error.context, error.problem]))
            raise InputError(f"{where}: invalid YAML: {cause}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise InputError(f"{self.source}:{line}: invalid YAML: {error.reason}") from None
        except RecursionError:
            raise InputError(f"{self.source}: nested over {MAX_DEPTH} levels deep") from None
        if tree is None:
            return Node(None, self.source, self.distance)
        return self._convert(tree, self._where(tree.start_mark), 0)

    def _where(self, mark: Any) -> str:
        return f"{self.source}:{mark.line + 1}" if self.distance and mark else self.source

    def _convert(self, tree: yaml.Node, where: str, depth: int) -> Node:
        self.values += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nested over {MAX_DEPTH} levels deep")
        if self.values > MAX_VALUES:
            raise InputError(f"{where}: the configuration expands to over {MAX_VALUES:,} values")
        if self.characters > MAX_CHARACTERS:
            raise InputError(
                f"{where}: the configuration expands to over {MAX_CHARACTERS:,} characters"
            )
        if tree.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            raise InputError(f"{where}: the YAML tag {tree.tag} is not allowed")
        if isinstance(tree, yaml.MappingNode):
            return Node(self._convert_mapping(tree, depth), where, self.distance)
        if isinstance(tree, yaml.SequenceNode):
            items = [self._convert(i, self._where(i.start_mark), depth + 1) for i in tree.value]
            return Node(items, where, self.distance)
        assert isinstance(tree, yaml.ScalarNode)
        self.characters += len(tree.value)
        is_unset = tree.tag == f"{_TAG}null" or (tree.value == "None" and not tree.style)
        return Node(None if is_unset else tree.value, where, self.distance, bool(tree.style))

    def _convert_mapping(self, tree: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, value in tree.value:
            where = self._where(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a name")
            self.characters += len(key.value)
            if key.value in own:
                first = own[key.value].where
                raise InputError(f"{where}: {key.value} is given twice, first at {first}")
            own[key.value] = self._convert(value, where, depth + 1).under(key.value)
        if merged := own.pop("<<", None):
            for other in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(other.value, dict):
                    raise InputError(f"{merged.where}: << merges only mappings")
                own = other.value | own
        return own
