"""An adapter's tensors, as peft names and arranges them.

peft wraps a linear module, or one parameter of any module. The latter serves routers and experts,
which transformers 5 holds as stacks. The wrappers of one module nest, with its first parameter's
innermost.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.arrays import Array, Index, read_floats, safetensors_arrays
from fleetx.checkpoint.formats.foreign import Part, Unread
from fleetx.checkpoint.formats.peft_config import CONFIG, AdapterConfig
from fleetx.checkpoint.source import Adapter, Factors, TensorSource, after_changes
from fleetx.common.errors import InputError
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import Family
from fleetx.spec.transformer import HEAD, TransformerSpec

PREFIX = "base_model.model."
_INNER = ".base_layer"
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")
_FACTORS = ".lora_A.weight", ".lora_B.weight"


def factor_arrays(
    adapter: Adapter, updated: Mapping[str, list[Part]]
) -> Iterator[tuple[str, Unread]]:
    """A and B of each of these arrays, which come in the model's order."""

    @lru_cache(maxsize=1)  # B is written right after A
    def factors(array: str) -> dict[str, Factors]:
        return {name: adapter.factors[name]() for name in _by_tensor(updated[array])}

    def read_a(array: str) -> np.ndarray:
        """[experts x rank, inputs]"""
        return np.concatenate([a.T for a, _ in factors(array).values()]).copy("C")

    def read_b(array: str) -> np.ndarray:
        """[outputs, rank x experts]"""
        experts = []
        for name, parts in _by_tensor(updated[array]).items():
            b = factors(array)[name][1]
            columns = [part.columns_of_factor(b) for part in parts]
            experts.append(np.concatenate(columns, 1).T)
        return np.stack(experts, -1).reshape(len(experts[0]), -1).copy("C")

    for module, names in _by_module(updated).items():
        for depth, name in enumerate(reversed(names)):
            parts, (a, b) = updated[name], (module + _INNER * depth + x for x in _FACTORS)
            *stack, inputs, outputs = parts[-1].array_shape
            inputs, outputs = (outputs, inputs) if parts[-1].is_transposed else (inputs, outputs)
            rank = adapter.rank * math.prod(stack)
            yield a, Unread.whole((rank, inputs), partial(read_a, name))
            yield b, Unread.whole((outputs, rank), partial(read_b, name))


class _Update:
    """scale x B A, in the layout of the array that it is added to."""

    dtype = "float32"

    def __init__(self, left: np.ndarray, right: np.ndarray) -> None:
        self._left, self._right = left, right
        self.shape = (*left.shape[:-1], right.shape[-1])

    def __getitem__(self, index: Index) -> np.ndarray:
        *stack, rows, columns = index
        return self._left[(*stack, rows)] @ self._right[(*stack, slice(None), columns)]


@dataclass(frozen=True)
class Changes:
    """What an adapter does, by the names of the base's arrays without their prefix."""

    updates: dict[str, Array]
    whole: dict[str, Array]
    copied: set[str]  # those of `whole` that go into a copy of their module
    left_out: tuple[str, ...]  # the other towers that it adapts


def read_changes(file: Path, spec: TransformerSpec, config: AdapterConfig) -> Changes:
    stored, left_out = _text_tensors(file, spec.family)
    changes = Changes({}, {}, set(), left_out)
    # peft also wraps a head that has no array in the base: a tied one, or a classifier's.
    models = (replace(spec, tie_word_embeddings=False, num_classes=n) for n in (None, 1))
    last_parts = {part.array: part for model in models for part in _parts(model)}
    by_module = _by_module(last_parts)
    for wrapper in [key.removesuffix(_FACTORS[0]) for key in stored if key.endswith(_FACTORS[0])]:
        module = wrapper.replace(_INNER, "")
        arrays = by_module.get(_without_prefix(module, spec.family))
        if not arrays or wrapper + _FACTORS[1] not in stored:
            continue  # `Adapted` refuses what remains
        if not (target := _target_of(wrapper, arrays, config)):
            raise InputError(f"{file} holds an update of {wrapper}, which {CONFIG} does not target")
        name = _without_prefix(f"{module}.weight" if target == module else target, spec.family)
        stack = last_parts[name].array_shape[:-2]
        a, b = (read_floats(stored.pop(wrapper + x), (slice(None),)) for x in _FACTORS)
        is_pair = a.ndim == b.ndim == 2 and a.size and b.size and b.shape[1] == len(a)
        if not is_pair or len(a) % math.prod(stack):
            raise InputError(f"{file}: the lora_A and lora_B of {target} do not fit together")
        rank = len(a) // math.prod(stack)
        a = a.reshape(*stack, rank, -1)  # both become [experts, rank, features]
        b = b.T.reshape(rank, *stack, -1).swapaxes(0, -2) * config.scale(target, rank)
        # To peft, a matrix that it wraps as a parameter has its outputs first, whatever it means.
        is_matrix = target != module and not stack
        has_outputs_first = is_matrix or name == HEAD or last_parts[name].is_transposed
        left, right = (b, a) if has_outputs_first else (a, b)
        changes.updates[name] = _Update(left.swapaxes(-1, -2), right)
    for key, array in stored.items():
        if ".original_module." not in key:
            name = _without_prefix(parameter := _WRAPPERS.sub("", key), spec.family)
            changes.whole[name] = array
            if config.copies(parameter.rpartition(".")[0]):
                changes.copied.add(name)
    return changes


def _text_tensors(file: Path, family: Family) -> tuple[dict[str, Array], tuple[str, ...]]:
    """Those of the language model, and what a message calls the other towers that it changes."""
    stored = {key.removeprefix(PREFIX): array for key, array in safetensors_arrays(file).items()}
    left_out = set()
    for module, title in family.multimodal.towers.items() if family.multimodal else ():
        for key in [key for key in stored if key.removeprefix("model.").startswith(f"{module}.")]:
            array = stored.pop(key)
            # Training on text leaves the B of such a tower at zero.
            is_idle = key.endswith(_FACTORS[1]) and not read_floats(array, ()).any()
            if not (is_idle or key.endswith(_FACTORS[0])):
                left_out.add(title)
    return stored, tuple(sorted(left_out))


def _without_prefix(name: str, family: Family) -> str:
    name = family.multimodal.text_name(name) if family.multimodal else name
    return name.removeprefix(family.naming.prefix)


def _target_of(wrapper: str, arrays: list[str], config: AdapterConfig) -> str | None:
    """The parameter or module that it wraps. `arrays` are the module's, in their order."""
    module, depth = wrapper.replace(_INNER, ""), wrapper.count(_INNER)
    parameters = [f"{module}.{name.rpartition('.')[2]}" for name in reversed(arrays)]
    if depth < len(nested := [name for name in parameters if config.adapts_parameter(name)]):
        return nested[depth]
    is_linear = not depth and f"{module}.weight" in parameters
    return module if is_linear and config.adapts(module) else None


class _Change(NamedTuple):
    part: Part
    whole: Array | None
    update: Array | None


class Adapted:
    """The base's weights with the changes made."""

    def __init__(
        self, location: str, base: TensorSource, spec: TransformerSpec, changes: Changes
    ) -> None:
        self.location, self._base = location, base
        names = changes.whole.keys() | changes.updates.keys()
        parts = [part for part in _parts(spec) if part.array in names]
        if unused := names - {part.array for part in parts}:
            raise InputError(f"{location} holds {min(unused)}, which fleetx cannot add to its base")
        for name, last in {part.array: part for part in parts}.items():
            for array in filter(None, (changes.whole.get(name), changes.updates.get(name))):
                foreign.require_shape(location, name, array, last.array_shape)
        self.changed = {
            name: [
                _Change(x, changes.whole.get(x.array), changes.updates.get(x.array)) for x in own
            ]
            for name, own in _by_tensor(parts).items()
        }
        self.shapes = base.shapes | {part.shard.name: part.shard.global_shape for part in parts}
        self.quantized = after_changes(base, updated=self.changed)

    def read(self, shard: Shard) -> np.ndarray:
        is_known = self._base.shapes.get(shard.name) == shard.global_shape
        values = np.array(self._base.read(shard)) if is_known else np.zeros(shard.shape, np.float32)
        for part, whole, update in self.changed.get(shard.name, ()):
            if (own := part.shard.overlap(shard)).size:
                if whole:
                    values[own.within(shard)] = part.read(whole, own)
                if update:
                    values[own.within(shard)] += part.read(update, own)
        return values


def _parts(spec: TransformerSpec) -> list[Part]:
    """Under the names of transformers 5, and under those of its files, which version 4 had."""
    parts = list(foreign.parts(spec, spec.family.naming.in_transformers()))
    names = {part.array for part in parts}
    return parts + [x for x in foreign.parts(spec, spec.family.naming) if x.array not in names]


def _by_tensor(parts: list[Part]) -> dict[str, list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.shard.name].append(part)
    return dict(groups)


def _by_module(arrays: Mapping[str, object]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in arrays:
        groups[name.rpartition(".")[0]].append(name)
    return dict(groups)
