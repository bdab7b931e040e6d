"""A model's tensors in a GGUF file. They make up for what llama.cpp computes in another way."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.foreign import Part, Unread
from fleetx.checkpoint.formats.gguf_limits import needs_rope_table
from fleetx.checkpoint.formats.gguf_metadata import latent_score_scale
from fleetx.checkpoint.source import (
    Adapter,
    Computed,
    Pretrained,
    is_packable,
    packed_type,
    read_blocks,
    require_range,
)
from fleetx.common.quantized import BLOCK, BLOCK_BYTES
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.attention import AttentionSpec, LatentAttentionSpec
from fleetx.spec.families import Naming
from fleetx.spec.families.llama_cpp import GGUF_LAYERS, LlamaCpp
from fleetx.spec.families.naming import MATRICES
from fleetx.spec.rope import RopeSpec
from fleetx.spec.transformer import TransformerSpec

Arrays = dict[str, Unread]  # a matrix is [outputs, inputs]
BLOCK_DTYPES = {"int4": "q4_0", "int8": "q8_0"}
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
ROPE_TABLE = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
# It moves latent attention's expansion of the keys to the queries, and expands the values later.
EXPANSION, KEY_EXPANSION, VALUE_EXPANSION = (f"attn_{x}_b.weight" for x in ("kv", "k", "v"))


class HeadChange(NamedTuple):
    """Row i of each head becomes that head's row order[i], times gains[i]."""

    order: np.ndarray
    gains: np.ndarray | None = None

    def inverse(self) -> "HeadChange":
        order = np.argsort(self.order)
        return HeadChange(order, None if self.gains is None else 1 / self.gains[order])

    def origins(self, rows: np.ndarray) -> np.ndarray:
        within = rows % len(self.order)
        return np.asarray(rows - within + self.order[within])

    def scaled(self, values: np.ndarray, rows: np.ndarray, weight_type: str = "") -> np.ndarray:
        """`values` has these rows. With a type, they are blocks, whose levels stay."""
        if self.gains is None:
            return values
        gains = self.gains[rows % len(self.order)].astype(np.float32)
        if not weight_type:
            return np.asarray(values * gains.reshape(-1, *[1] * (values.ndim - 1)))
        blocks = values.reshape(len(rows), -1, BLOCK_BYTES[weight_type]).copy()
        blocks[..., :2].view(np.float16)[..., 0] *= gains[:, None]
        return blocks.reshape(values.shape)

    def applied(self, values: np.ndarray, weight_type: str = "") -> np.ndarray:
        rows = np.arange(len(values))
        return self.scaled(values[self.origins(rows)], rows, weight_type)


class Packed(NamedTuple):
    """A matrix to write as blocks."""

    weight_type: str
    pieces: Callable[[], Iterable[np.ndarray]]


def naming_of(theirs: LlamaCpp) -> Naming:
    return Naming({**GGUF_LAYERS, **theirs.layers}, MATRICES)


def tensors(model: Pretrained, theirs: LlamaCpp) -> Arrays:
    spec = model.spec
    arrays = foreign.to_arrays(model, naming_of(theirs))
    for name, change in head_changes(spec, theirs).items():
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


def packed_tensors(model: Pretrained, theirs: LlamaCpp, weight_type: str) -> dict[str, Packed]:
    """The matrices that `generate` holds in blocks, where GGUF's blocks can be the same ones."""
    spec, source, packed = model.spec, model.weights, {}
    changes, ours = head_changes(spec, theirs), spec.tensors()

    def pieces(name: str, parts: list[Part], own: str) -> Iterator[np.ndarray]:
        def read_in_range(shard: Shard) -> np.ndarray:
            require_range(name, values := source.read(shard), BLOCK_DTYPES[own])
            return values

        checked = Computed(source.location, source.shapes, read_in_range, source.quantized)
        for part in parts:
            shards = part.slices_of_columns() if part.is_transposed else foreign.cut(part.shard, 0)
            yield from (read_blocks(checked, shard, own) for shard in shards)

    by_name = {tensor.name: tensor for tensor in ours.values()}
    for name, parts in foreign.parts_by_array(spec, naming_of(theirs)).items():
        tensor, inputs = by_name.get(parts[0].shard.name), parts[-1].array_shape[-1]
        if not (tensor and is_packable(tensor)) or inputs % BLOCK:
            continue
        own = packed_type(source, tensor.name, weight_type, tensor.role == "vocabulary")
        read: Callable[[], Iterable[np.ndarray]] = partial(pieces, name, parts, own)
        if name in changes:
            read = partial(_changed, read, changes[name], own)
        packed[name] = Packed(own, read)
    if theirs.needs_head and EMBEDDING in packed:
        packed.setdefault(OUTPUT, packed[EMBEDDING])
    return packed


def factor_tensors(spec: TransformerSpec, adapter: Adapter, theirs: LlamaCpp) -> Arrays:
    """A is [rank, inputs], and B [outputs, rank]. Experts come along a first axis."""
    changes, arrays = head_changes(spec, theirs), {}

    def pieces(parts: list[Part], is_b: bool) -> Iterator[np.ndarray]:
        for name, own in groupby(parts, lambda part: part.shard.name):
            a, b = adapter.factors[name]()
            factor = np.concatenate([x.columns_of_factor(b) for x in own], 1) if is_b else a
            yield np.ascontiguousarray(factor.T, np.float32)

    for name, parts in foreign.parts_by_array(spec, naming_of(theirs)).items():
        if parts[0].shard.name not in adapter.factors:
            continue
        *stack, outputs, inputs = parts[-1].array_shape
        read_b: Callable[[], Iterable[np.ndarray]] = partial(pieces, parts, True)
        if name in changes:
            read_b = partial(_changed, read_b, changes[name])
        arrays[f"{name}.lora_a"] = Unread(
            (*stack, adapter.rank, inputs), partial(pieces, parts, False)
        )
        arrays[f"{name}.lora_b"] = Unread((*stack, outputs, adapter.rank), read_b)
    return arrays


def head_changes(spec: TransformerSpec, theirs: LlamaCpp) -> dict[str, HeadChange]:
    """From our rows to theirs, by the tensors' names. A model may lack the biases among them."""
    changes: dict[str, HeadChange] = {}
    for index in range(spec.num_layers):
        mixer, layers = spec.block_spec(index).mixer, {}
        if isinstance(mixer, LatentAttentionSpec):
            layers = _of_latent(mixer, spec.norm_epsilon, theirs)
        elif isinstance(mixer, AttentionSpec) and mixer.rope:
            layers = _of_attention(mixer, mixer.rope, theirs.score_scale(spec), theirs)
        for layer, (order, gains) in layers.items():
            if gains is not None and np.allclose(gains, 1, rtol=1e-7, atol=0):
                gains = None
            if gains is not None or (order != np.arange(len(order))).any():
                names = (f"blk.{index}.attn_{layer}.{kind}" for kind in ("weight", "bias"))
                changes |= dict.fromkeys(names, HeadChange(order, gains))
    return changes


def _of_attention(
    mixer: AttentionSpec, rope: RopeSpec, their_scale: float, theirs: LlamaCpp
) -> dict[str, HeadChange]:
    order = _their_order(rope, mixer.head_size, 0, theirs)
    gains = np.full(len(order), rope.gain**2 / math.sqrt(mixer.head_size) / their_scale)
    layers = ("q", "k", "q_norm", "k_norm") if mixer.qk_norm else ("q", "k")
    scaled = "q_norm" if mixer.qk_norm else "q"
    return dict.fromkeys(layers, HeadChange(order)) | {scaled: HeadChange(order, gains)}


def _of_latent(
    mixer: LatentAttentionSpec, epsilon: float, theirs: LlamaCpp
) -> dict[str, HeadChange]:
    rope, plain = mixer.rope, mixer.own_key_size
    gains = np.repeat([1, rope.amplitude**2], [plain, rope.size])
    queries = HeadChange(
        _their_order(rope, mixer.head_size, plain, theirs),
        gains * mixer.scale / latent_score_scale(mixer),
    )
    # It has one epsilon for all norms. A larger one does the same to a larger input.
    growth = math.sqrt(epsilon / mixer.norm.epsilon)
    latent = HeadChange(
        _their_order(rope, mixer.rank + rope.size, mixer.rank, theirs),
        np.repeat([growth, 1], [mixer.rank, rope.size]),
    )
    if not mixer.query_rank:
        return {"q": queries, "kv_a_mqa": latent}
    return {"q_a": HeadChange(np.arange(1), np.array([growth])), "q_b": queries, "kv_a_mqa": latent}


def _their_order(rope: RopeSpec, size: int, first: int, theirs: LlamaCpp) -> np.ndarray:
    """Of a head's channels, so that its RoPE pairs those that ours does. They turn from `first`."""
    order = np.arange(size)
    if rope.interleaved != theirs.rotates_neighbours:
        turned = order[first : first + rope.size]
        turned[:] = turned.reshape((-1, 2) if rope.interleaved else (2, -1)).T.flatten()
    return order


def _changed(
    pieces: Callable[[], Iterable[np.ndarray]], change: HeadChange, weight_type: str = ""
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
    if not (rope := spec.rope) or not (scaling := rope.scaling):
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
