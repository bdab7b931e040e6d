"""A GGUF file as a source of weights."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, compress, pairwise
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.arrays import Array, Decoded, Index, read_floats
from fleetx.checkpoint.formats.foreign import Part
from fleetx.checkpoint.formats.gguf_changes import changes_for
from fleetx.checkpoint.formats.gguf_spec import candidates, count_blocks, members_of
from fleetx.checkpoint.formats.gguf_stored import FLOATS, WEIGHT_TYPES, Stored, stored_tensors
from fleetx.checkpoint.formats.gguf_tensors import (
    EXPANSION,
    KEY_EXPANSION,
    LONG_FACTORS,
    ROPE_TABLE,
    SHORT_FACTORS,
    VALUE_EXPANSION,
    matrices,
)
from fleetx.checkpoint.formats.unused import IDLE_WEIGHTS, PREDICTION_WEIGHTS
from fleetx.checkpoint.source import TABLES, Computed, Pretrained, Quantized
from fleetx.common.gguf_header import read_header
from fleetx.common.quantized import BLOCK, row_bytes
from fleetx.data.tokenizers.gguf_vocabulary import has_vocabulary
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.transformer import TransformerSpec

_BLOCK = re.compile(r"blk\.(\d+)\.")
_OF_OWN_KEYS = "attn_k.weight", "attn_v.weight", "attn_k_norm.weight"


def read(location: str, parts: Sequence[Path]) -> Pretrained:
    header, stored = read_header(parts[0]), stored_tensors(parts)
    blocks, heads = count_blocks(header)
    numbers = {name: int(match[1]) for name in stored if (match := _BLOCK.match(name))}
    unused = {name for name, number in numbers.items() if blocks <= number < blocks + heads}
    stored = {name: tensor for name, tensor in stored.items() if name not in unused}

    def misfits(candidate: tuple[TransformerSpec, LlamaCpp]) -> int:
        spec, theirs = candidate
        names = foreign.parts_by_array(spec, theirs.naming).keys()
        return len(names ^ _as_ours(stored, spec, theirs).keys())

    spec, theirs = min(candidates(header, stored), key=misfits)
    arrays, rounded = _as_ours(stored, spec, theirs), matrices(spec, theirs)
    reusing = range(spec.first_reusing_layer, spec.num_layers)
    idle = arrays.keys() & {f"blk.{index}.{name}" for index in reusing for name in _OF_OWN_KEYS}
    arrays = {name: array for name, array in arrays.items() if name not in idle}
    model = foreign.from_arrays(location, arrays, spec, theirs.naming)
    quantized, weight_type = _quantized(arrays, chain(*rounded.values()))
    return replace(
        model,
        weights=Computed(location, model.weights.shapes, model.weights.read, quantized),
        tokenizer=location if has_vocabulary(header) else None,
        dtypes=() if weight_type else tuple(sorted({arrays[name].dtype for name in rounded})),
        left_out=tuple(compress((PREDICTION_WEIGHTS, IDLE_WEIGHTS), (unused, idle))),
        files=tuple(parts),
        weight_type=weight_type,
    )


def _as_ours(
    stored: Mapping[str, Stored], spec: TransformerSpec, theirs: LlamaCpp
) -> dict[str, Array]:
    """Undoes what `gguf_tensors.tensors` does."""
    changes, arrays = changes_for(spec, theirs), dict[str, Array]()
    by_array = foreign.parts_by_array(spec, theirs.naming)
    shapes = {name: parts[-1].array_shape for name, parts in by_array.items()}
    for name, tensor in chain(*(_unfused(x, shapes) for x in stored.values())):
        shape = shapes.get(name, tensor.shape)
        if (1, *shape) == tensor.shape or shape == (1, *tensor.shape):  # ggml tells none apart
            tensor = replace(tensor, entry=tensor.entry._replace(shape=shape))
        if name in changes:
            arrays[name] = replace(tensor, change=changes[name].inverse())
        elif name not in (ROPE_TABLE, SHORT_FACTORS, LONG_FACTORS):
            arrays[name] = tensor
    for block in (f"blk.{index}." for index in range(spec.num_layers)):
        if block + KEY_EXPANSION in arrays and block + VALUE_EXPANSION in arrays:
            halves = arrays.pop(block + KEY_EXPANSION), arrays.pop(block + VALUE_EXPANSION)
            arrays[block + EXPANSION] = _Expansion(*halves)
        if theirs.needs_output_bias and not spec.attention_bias:
            bias = arrays.get(name := f"{block}attn_output.bias")
            if bias and not read_floats(bias, ()).any():
                del arrays[name]
    return arrays


def _unfused(tensor: Stored, shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[str, Stored]]:
    """The layers that the converter has joined in it, if their rows add up. Else only itself."""
    names = members_of(tensor.name)
    if tensor.name in shapes or not names or any(name not in shapes for name in names):
        return [(tensor.name, tensor)]
    ends = [*accumulate((shapes[name][-2:][0] for name in names), initial=0)]
    if ends[-1] != tensor.shape[-2:][0]:
        return [(tensor.name, tensor)]
    spans = zip(names, pairwise(ends), strict=True)
    return [(name, replace(tensor, rows=range(*span))) for name, span in spans]


class _Expansion:
    """Latent attention's one matrix, from its halves for the keys and for the values."""

    def __init__(self, keys: Array, values: Array) -> None:
        self._keys, self._values, self.dtype, self.shape = keys, values, keys.dtype, keys.shape
        if len(keys.shape) == 3 and keys.shape[:2] == values.shape[::2]:  # else it is refused
            heads, rank, size = keys.shape
            self.shape = heads * (size + values.shape[1]), rank

    def __getitem__(self, index: Index) -> np.ndarray:
        halves = read_floats(self._keys, ()).swapaxes(1, 2), read_floats(self._values, ())
        return np.concatenate(halves, 1).reshape(self.shape)[index]


def _quantized(
    arrays: Mapping[str, Array], listed: Iterable[Part]
) -> tuple[dict[str, Quantized], str | None]:
    """With the type in which to hold the model. Its blocks' most common type decides that."""
    by_tensor: dict[str, list[tuple[Part, Stored]]] = {}
    sizes, quantized = Counter[TensorType](), {}
    for part in listed:
        if isinstance(array := arrays[part.array], Stored):
            by_tensor.setdefault(part.shard.name, []).append((part, array))
            sizes[array.kind] += part.shard.size if part.is_transposed else 0
        elif isinstance(array.dtype, Decoded):
            quantized[part.shard.name] = Quantized("int8", is_sensitive=True)
    if (usual := max(sizes, key=sizes.__getitem__)) in FLOATS:
        usual = None
    for name, stored in by_tensor.items():
        kinds = {tensor.kind for _, tensor in stored}
        # Floats among quantized matrices were spared on purpose, if their rows could be blocks.
        fits = all(x.shape[-1] % BLOCK == 0 and x.change.keeps_blocks for _, x in stored)
        if kinds <= FLOATS.keys() and (usual is None or not fits):
            continue
        is_sensitive = usual is not None and max(map(_bits, kinds)) > _bits(usual)
        blocks = partial(_blocks, stored) if all(x.has_our_blocks for _, x in stored) else None
        own = "int4" if blocks and kinds == {TensorType.Q4_0} else "int8"
        quantized[name] = Quantized(own, is_sensitive and own != "int4", blocks)
    return quantized, None if usual is None else WEIGHT_TYPES.get(usual, "int8")


def _bits(kind: TensorType) -> float:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return 8 * size / values


def _blocks(stored: list[tuple[Part, Stored]], shard: Shard, weight_type: str) -> np.ndarray:
    if shard.name in TABLES:
        rows, inputs = shard.slices
        return stored[0][1].blocks((), np.arange(rows.start, rows.stop), inputs, weight_type)
    blocks = np.empty((*shard.shape[1:], row_bytes(weight_type, shard.shape[0])), np.uint8)
    for part, tensor in stored:
        if (own := part.shard.overlap(shard)).size:
            outputs = part.shard.shape[1:]
            numbers = part.first_column + np.arange(math.prod(outputs)).reshape(outputs)
            numbers = numbers[own.within(part.shard)[1:]]
            found = tensor.blocks(part.stacked, numbers.ravel(), own.slices[0], weight_type)
            blocks[own.within(shard)[1:]] = found.reshape(*own.shape[1:], -1)
    return blocks.reshape(-1, blocks.shape[-1])
