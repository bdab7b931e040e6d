"""A model's or an adapter's tensors, as a GGUF file has them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.foreign import Part, Unread
from fleetx.checkpoint.formats.gguf_changes import Change, changes_for
from fleetx.checkpoint.formats.gguf_limits import needs_rope_table
from fleetx.checkpoint.source import (
    Adapter,
    Computed,
    Pretrained,
    is_packable,
    packed_type,
    read_blocks,
    require_range,
)
from fleetx.common.quantized import BLOCK
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.attention import LatentAttentionSpec
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.transformer import TransformerSpec

Arrays = dict[str, Unread]  # a matrix is [outputs, inputs]
BLOCK_DTYPES = {"int4": "q4_0", "int8": "q8_0"}
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
ROPE_TABLE = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
# It moves latent attention's expansion of the keys to the queries, and expands the values later.
EXPANSION, KEY_EXPANSION, VALUE_EXPANSION = (f"attn_{x}_b.weight" for x in ("kv", "k", "v"))
STILL = 1e30  # in the table, it stops a pair from turning


class Packed(NamedTuple):
    """A matrix to write as blocks."""

    weight_type: str
    pieces: Callable[[], Iterable[np.ndarray]]


def tensors(model: Pretrained, theirs: LlamaCpp) -> Arrays:
    spec = model.spec
    arrays = foreign.to_arrays(model, theirs.naming)
    for name, change in changes_for(spec, theirs).items():
        if array := arrays.get(name):
            arrays[name] = Unread(array.shape, partial(_changed, array.pieces, change))
    for index in range(spec.num_layers):
        if isinstance(mixer := spec.block_spec(index).mixer, LatentAttentionSpec):
            _split_expansion(arrays, f"blk.{index}.", mixer)
        if theirs.needs_output_bias:
            arrays.setdefault(f"blk.{index}.attn_output.bias", _vector(np.zeros(spec.hidden_size)))
    if theirs.needs_head:
        arrays.setdefault(OUTPUT, arrays[EMBEDDING])
    return arrays | _rope_tables(spec, theirs)


def matrices(spec: TransformerSpec, theirs: LlamaCpp) -> dict[str, list[Part]]:
    """Those that may be rounded, by their names. Only a table of tokens is not transposed."""
    packable = {tensor.name for tensor in spec.tensors().values() if is_packable(tensor)}
    arrays = foreign.parts_by_array(spec, theirs.naming).items()
    return {name: parts for name, parts in arrays if parts[0].shard.name in packable}


def packed_tensors(model: Pretrained, theirs: LlamaCpp, weight_type: str) -> dict[str, Packed]:
    """The matrices that `generate` holds in blocks, where GGUF's blocks can be the same ones."""
    spec, source, packed = model.spec, model.weights, {}
    changes = changes_for(spec, theirs)

    def pieces(name: str, parts: list[Part], own: str) -> Iterator[np.ndarray]:
        def read_in_range(shard: Shard) -> np.ndarray:
            require_range(name, values := source.read(shard), BLOCK_DTYPES[own])
            return values

        checked = Computed(source.location, source.shapes, read_in_range, source.quantized)
        for part in parts:
            shards = part.slices_of_columns() if part.is_transposed else foreign.cut(part.shard, 0)
            yield from (read_blocks(checked, shard, own) for shard in shards)

    for name, parts in matrices(spec, theirs).items():
        if parts[-1].array_shape[-1] % BLOCK or not changes.get(name, Change()).keeps_blocks:
            continue
        own = packed_type(source, parts[0].shard.name, weight_type, not parts[0].is_transposed)
        read: Callable[[], Iterable[np.ndarray]] = partial(pieces, name, parts, own)
        if name in changes:
            read = partial(_changed, read, changes[name], own)
        packed[name] = Packed(own, read)
    if theirs.needs_head and EMBEDDING in packed:
        packed.setdefault(OUTPUT, packed[EMBEDDING])
    return packed


def factor_tensors(spec: TransformerSpec, adapter: Adapter, theirs: LlamaCpp) -> Arrays:
    """A is [rank, inputs], and B [outputs, rank]. Experts come along a first axis."""
    changes, arrays = changes_for(spec, theirs), {}

    def pieces(parts: list[Part], is_b: bool) -> Iterator[np.ndarray]:
        for name, own in groupby(parts, lambda part: part.shard.name):
            a, b = adapter.factors[name]()
            factor = np.concatenate([x.columns_of_factor(b) for x in own], 1) if is_b else a
            yield np.ascontiguousarray(factor.T, np.float32)

    for name, parts in foreign.parts_by_array(spec, theirs.naming).items():
        if parts[0].shard.name not in adapter.factors:
            continue
        *stack, outputs, inputs = parts[-1].array_shape
        read_a, read_b = partial(pieces, parts, False), partial(pieces, parts, True)
        if change := changes.get(name):
            read_a = partial(_changed, read_a, Change(inputs=change.inputs))
            read_b = partial(_changed, read_b, Change(change.order, change.gains))
        arrays[f"{name}.lora_a"] = Unread((*stack, adapter.rank, inputs), read_a)
        arrays[f"{name}.lora_b"] = Unread((*stack, outputs, adapter.rank), read_b)
    return arrays


def _changed(
    pieces: Callable[[], Iterable[np.ndarray]], change: Change, weight_type: str = ""
) -> Iterator[np.ndarray]:
    yield change.applied(np.concatenate([*pieces()]), weight_type)


def _split_expansion(arrays: Arrays, block: str, mixer: LatentAttentionSpec) -> None:
    both, plain = arrays.pop(block + EXPANSION), mixer.own_key_size
    heads, rank = mixer.heads, mixer.rank
    arrays[block + KEY_EXPANSION] = Unread.whole(
        (heads, rank, plain),
        lambda: both.read().reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2).copy(),
    )
    arrays[block + VALUE_EXPANSION] = Unread.whole(
        (heads, mixer.value_size, rank),
        lambda: both.read().reshape(heads, -1, rank)[:, plain:].copy(),
    )


def _rope_tables(spec: TransformerSpec, theirs: LlamaCpp) -> Arrays:
    """They divide each pair's frequency."""
    if (rope := spec.rope) and rope.is_proportional:
        return {ROPE_TABLE: _vector(np.where(rope.frequencies(), 1, STILL))}
    if not rope or not (scaling := rope.scaling):
        return {}
    if scaling.rope_type == "longrope":
        return {
            SHORT_FACTORS: _vector(np.array(scaling.short_factor)),
            LONG_FACTORS: _vector(np.array(scaling.long_factor)),
        }
    if needs_rope_table(rope) and theirs.has_rope_table:
        divisors = replace(rope, scaling=None).frequencies() / rope.frequencies()
        return {ROPE_TABLE: _vector(divisors)}
    return {}


def _vector(values: np.ndarray) -> Unread:
    return Unread.whole(values.shape, lambda: values.astype(np.float32))
