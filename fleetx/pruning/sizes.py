"""The sizes that transformers and llama.cpp can load, and which blocks may go together."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fleetx.checkpoint.formats import config_json, gguf_limits, huggingface
from fleetx.checkpoint.source import Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError, either
from fleetx.common.quantized import BLOCK
from fleetx.spec.pruning import narrowed
from fleetx.spec.recurrent import RecurrentSpec
from fleetx.spec.transformer import LAYER_KEYS, TransformerSpec

Sizes = Mapping[str, int]  # by their `Model` keys
KEYS = INNER, HEADS, WIDTH, LAYERS = (
    "ffn_hidden_size",
    "num_key_value_heads",
    "hidden_size",
    "num_layers",
)


def sizes_of(spec: TransformerSpec) -> dict[str, int]:
    own = spec.ffn_hidden_size, spec.key_value_heads, spec.hidden_size, spec.num_layers
    return dict(zip(KEYS, own, strict=True))


class Target:
    """The smaller architecture, before the ranking has chosen its blocks."""

    def __init__(self, model: Pretrained, wanted: Sizes) -> None:
        self._model, self._original = model, sizes_of(model.spec)
        self.sizes = sizes = self._original | dict(wanted)
        for key, size in wanted.items():
            if size > self._original[key]:
                raise InputError(
                    f"{_flags({key: size})} is above the {self._original[key]} of "
                    f"{model.weights.location}, and pruning only removes"
                )
        self._changed = [key for key in KEYS if sizes[key] < self._original[key]]
        if not self._changed:
            own = either(_flags({key: size}) for key, size in self._original.items())
            raise InputError(f"there is nothing to prune; ask for less than the model's {own}")
        # What is wrong with the original is not pruning's doing.
        self._differences = {*huggingface.differences(model, None)}
        self._is_for_llama_cpp = not _refusal_by(gguf_limits.architecture_for, model)
        if fault := self._fault_of(sizes):
            raise self._refusal(fault, [key for key in self._changed if key != LAYERS])
        self._narrow = self._narrowed(sizes)
        self._choices = self._choices_of(sizes[LAYERS])
        if not self._choices:
            raise self._refusal_of_depth()
        self._warn_of_quantization()

    @property
    def example(self) -> TransformerSpec:
        """One that the ranking may choose."""
        return self.with_blocks(self._choices[0])

    def with_blocks(self, blocks: Sequence[int]) -> TransformerSpec:
        return self._narrow.with_blocks(blocks)

    def best_blocks(self, scores: np.ndarray) -> list[int]:
        """The highest, unless the family needs its kinds of blocks in a certain order."""
        highest = sorted(np.argsort(-scores, kind="stable")[: self.sizes[LAYERS]].tolist())
        if not self._fault_of_blocks(highest):
            return highest
        kinds = [*map(self._kind_of, range(len(scores)))]
        found = (_best_match(kinds, [kinds[x] for x in own], scores) for own in self._choices)
        return max(found, key=lambda blocks: scores[blocks].sum())

    def _narrowed(self, sizes: Sizes) -> TransformerSpec:
        return narrowed(self._model.spec, sizes[INNER], sizes[HEADS], sizes[WIDTH])

    def _new_fault(self, spec: TransformerSpec) -> str | None:
        model, keys = replace(self._model, spec=spec), spec.model_keys()
        differences = (
            x for x in huggingface.differences(model, None) if x not in self._differences
        )
        return (
            _refusal_by(config_json.architecture_config, spec)
            or _refusal_by(config_json.checked_spec, "in config.json", keys, spec.family)
            or _without_advice(next(differences, ""))
            or (
                _refusal_by(gguf_limits.architecture_for, model) if self._is_for_llama_cpp else None
            )
        )

    def _fault_of(self, sizes: Sizes) -> str | None:
        try:
            return self._new_fault(self._narrowed(sizes))
        except InputError as error:
            return str(error)

    def _fault_of_blocks(self, blocks: Sequence[int]) -> str | None:
        spec, sources = self.with_blocks(blocks), self._narrow.key_sources
        if any(blocks[own] != sources[window] for window, own in spec.key_sources.items()):
            return "a block would reuse other keys and values than before"
        if _attends(self._narrow) and not _attends(spec):
            return "transformers does not run a hybrid without an attention block"
        return self._new_fault(spec)

    def _kind_of(self, index: int) -> Hashable:
        spec = self._narrow
        reuse = index >= spec.first_reusing_layer, index in spec.key_sources.values()
        return *reuse, *(index in getattr(spec, key) for key in LAYER_KEYS)

    def _choices_of(self, count: int) -> list[list[int]]:
        """One for each order of kinds that the removal of a run of blocks may leave."""
        whole = range(self._narrow.num_layers)
        kinds, gone = [*map(self._kind_of, whole)], len(whole) - count
        left = ([*whole[:first], *whole[first + gone :]] for first in range(count + 1))
        by_order = {tuple(kinds[x] for x in blocks): blocks for blocks in left}
        return [blocks for blocks in by_order.values() if not self._fault_of_blocks(blocks)]

    def _refusal_of_depth(self) -> InputError:
        count, title = self.sizes[LAYERS], self._narrow.family.title
        others = sorted(range(1, self._narrow.num_layers), key=lambda n: (abs(n - count), -n))
        nearest = next(filter(self._choices_of, others), None)
        return InputError(
            f"{title} cannot have {_flags({LAYERS: count})}: {self._fault_of_blocks(range(count))}"
            f"; {f'the nearest is {_flags({LAYERS: nearest})}' if nearest else 'keep all blocks'}"
        )

    def _refusal(self, fault: str, keys: list[str]) -> InputError:
        nearest = self._nearest(1)
        return InputError(
            f"{self._model.spec.family.title} cannot have {_flags(self.sizes, keys)}: {fault}; "
            + (f"the nearest is {nearest}" if nearest else "prune another size")
        )

    def _nearest(self, unit: int) -> str | None:
        """The flags of other widths, in multiples of `unit`. It would rather not add a flag."""
        wanted, original, spec = self.sizes, self._original, self._model.spec

        def around(key: str, step: int) -> list[int]:
            return [wanted[key] // step * step, -(-wanted[key] // step) * step, original[key]]

        def distance(sizes: Sizes) -> tuple[bool, float]:
            adds_flag = any(sizes[key] != wanted[key] for key in KEYS if key not in self._changed)
            return adds_flag, sum(abs(sizes[key] / wanted[key] - 1) for key in KEYS)

        def candidates() -> Iterator[Sizes]:
            for key_heads in range(original[HEADS], 0, -1):
                heads = spec.num_attention_heads // original[HEADS] * key_heads
                widths = *around(WIDTH, unit), *around(WIDTH, math.lcm(heads, unit))
                for width in dict.fromkeys([*widths, heads * spec.head_size]):
                    for inner in dict.fromkeys(around(INNER, unit)):
                        yield {**wanted, INNER: inner, HEADS: key_heads, WIDTH: width}

        for sizes in sorted(candidates(), key=distance):
            smaller = [key for key in KEYS if sizes[key] < original[key]]
            is_within = all(0 < sizes[key] <= original[key] for key in KEYS)
            if smaller and is_within and not self._fault_of(sizes):
                return _flags(sizes, smaller)
        return None

    def _warn_of_quantization(self) -> None:
        keys = (key for key in (INNER, WIDTH) if not self._original[key] % BLOCK)
        if odd := [key for key in keys if self.sizes[key] % BLOCK]:
            nearest = self._nearest(BLOCK)
            log.warning(
                f"with {_flags(self.sizes, odd)}, a GGUF file leaves some matrices unquantized, "
                f"since it needs multiples of {BLOCK}"
                + (f"; to avoid that, use {nearest}" if nearest else "")
            )


def _refusal_by(check: Callable[..., object], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except InputError as error:
        return _without_advice(str(error))
    return None


def _without_advice(message: str) -> str:
    """Its advice is for another command."""
    return message.partition("; ")[0]


def _attends(spec: TransformerSpec) -> bool:
    return any(not isinstance(kind.block.mixer, RecurrentSpec) for kind in spec.block_kinds)


def _flags(sizes: Sizes, keys: Sequence[str] = ()) -> str:
    return " ".join(f"--{key.replace('_', '-')} {sizes[key]}" for key in keys or sizes)


def _best_match(kinds: list[Hashable], order: list[Hashable], scores: np.ndarray) -> list[int]:
    """Of the choices of blocks whose kinds have this order, the one with the highest sum."""
    best: list[tuple[float, list[int]]] = [(0.0, []), *((-math.inf, []) for _ in order)]
    for index, kind in enumerate(kinds):
        for length in reversed(range(len(order))):
            total, blocks = best[length]
            if order[length] == kind and total + scores[index] > best[length + 1][0]:
                best[length + 1] = total + scores[index], [*blocks, index]
    return best[-1][1]
