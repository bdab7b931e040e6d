"""A GGUF file as a source of weights. Each slice is decoded as it is read."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.arrays import Array, Decoded, Index, read_floats, whole_index
from fleetx.checkpoint.formats.foreign import Part
from fleetx.checkpoint.formats.gguf_spec import candidates, count_blocks
from fleetx.checkpoint.formats.gguf_tensors import (
    EXPANSION,
    KEY_EXPANSION,
    LONG_FACTORS,
    ROPE_TABLE,
    SHORT_FACTORS,
    VALUE_EXPANSION,
    HeadChange,
    head_changes,
    naming_of,
)
from fleetx.checkpoint.formats.unused import PREDICTION_WEIGHTS
from fleetx.checkpoint.number_types import from_bfloat16
from fleetx.checkpoint.source import TABLES, Computed, Pretrained, Quantized, is_packable, widened
from fleetx.common.errors import InputError, first_line
from fleetx.common.gguf_header import Header, TensorEntry, read_header
from fleetx.common.quantized import BLOCK_BYTES, dequantize, row_bytes
from fleetx.data.tokenizers.gguf_vocabulary import has_vocabulary
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families.llama_cpp import LlamaCpp
from fleetx.spec.transformer import TransformerSpec

WEIGHT_TYPES = {TensorType.Q4_0: "int4", TensorType.Q8_0: "int8"}  # whose blocks are ours
_FLOATS = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}
_BLOCK = re.compile(r"blk\.(\d+)\.")


def read(location: str, parts: Sequence[Path]) -> Pretrained:
    header, stored = read_header(parts[0]), _stored_tensors(parts)
    blocks, heads = count_blocks(header)
    numbers = {name: int(match[1]) for name in stored if (match := _BLOCK.match(name))}
    unused = {name for name, number in numbers.items() if blocks <= number < blocks + heads}
    stored = {name: tensor for name, tensor in stored.items() if name not in unused}

    def misfits(candidate: tuple[TransformerSpec, LlamaCpp]) -> int:
        spec, theirs = candidate
        names = foreign.parts_by_array(spec, naming_of(theirs)).keys()
        return len(names ^ _as_ours(stored, spec, theirs).keys())

    spec, theirs = min(candidates(header, stored), key=misfits)
    arrays, naming = _as_ours(stored, spec, theirs), naming_of(theirs)
    model = foreign.from_arrays(location, arrays, spec, naming)
    packable = {tensor.name for tensor in spec.tensors().values() if is_packable(tensor)}
    matrices = [part for part in foreign.parts(spec, naming) if part.shard.name in packable]
    quantized, weight_type = _quantized(arrays, matrices)
    return replace(
        model,
        weights=Computed(location, model.weights.shapes, model.weights.read, quantized),
        tokenizer=location if has_vocabulary(header) else None,
        dtypes=() if weight_type else tuple(sorted({arrays[x.array].dtype for x in matrices})),
        left_out=(PREDICTION_WEIGHTS,) if unused else (),
        files=tuple(parts),
        weight_type=weight_type,
    )


@dataclass(frozen=True)
class _Tensor:
    name: str
    entry: TensorEntry
    kind: TensorType
    change: HeadChange | None = None  # from its rows to ours

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def dtype(self) -> str:
        if self.kind not in _FLOATS:
            return Decoded(self.kind.name)
        return "float32" if self.change and self.change.gains is not None else _FLOATS[self.kind]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.kind)

    def __getitem__(self, index: Index) -> np.ndarray:
        if len(self.shape) == 1:
            values = _decoded(self._mapped(), self.kind)
            return (self.change.applied(values) if self.change else values)[index]
        *stack, rows, inputs = whole_index(index, self.shape)
        numbers = np.arange(rows.start, rows.stop)
        values = _decoded(self._bytes(stack, numbers, inputs), self.kind)
        values = self.change.scaled(values, numbers) if self.change else values
        first = inputs.start % gguf.GGML_QUANT_SIZES[self.kind][0]
        return values[..., first : first + inputs.stop - inputs.start]

    def blocks(self, stack: Sequence[int], rows: np.ndarray, inputs: slice, to: str) -> np.ndarray:
        blocks, own = self._bytes(stack, rows, inputs), WEIGHT_TYPES[self.kind]
        blocks = self.change.scaled(blocks, rows, own) if self.change else blocks
        if not np.isfinite(blocks.reshape(-1, BLOCK_BYTES[own])[:, :2].view(np.float16)).all():
            raise InputError(
                f"{self.entry.path}: {self.name} has a scale that is not finite; take another copy "
                "of the model"
            )
        return widened(blocks, own, to)

    def _bytes(self, stack: Sequence[int | slice], rows: np.ndarray, inputs: slice) -> np.ndarray:
        """Of the blocks that hold these inputs."""
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        columns = slice(inputs.start // values * size, -(-inputs.stop // values) * size)
        rows = self.change.origins(rows) if self.change else rows
        return np.ascontiguousarray(self._mapped()[tuple(stack)][..., rows, columns])

    def _mapped(self) -> np.ndarray:
        """Anew for each read, since the pages that it touches count as ours until it closes."""
        path, start = self.entry[:2]
        try:
            return np.asarray(np.memmap(path, np.uint8, "r", start, self.byte_shape))
        except (OSError, ValueError) as error:
            raise InputError(f"could not read {path}: {first_line(error)}") from None


def _decoded(data: np.ndarray, kind: TensorType) -> np.ndarray:
    if kind == TensorType.BF16:
        return from_bfloat16(data.view(np.uint16))
    if kind in _FLOATS:
        return np.require(data.view(_FLOATS[kind]), np.float32, "W")
    with np.errstate(all="ignore"):  # the check for finite weights follows
        if kind in WEIGHT_TYPES:
            return dequantize(data, WEIGHT_TYPES[kind])
        return gguf.dequantize(data, kind)


@cache
def _is_decodable(kind: TensorType) -> bool:
    try:
        _decoded(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _stored_tensors(parts: Sequence[Path]) -> dict[str, _Tensor]:
    stored: dict[str, _Tensor] = {}
    for number, header in enumerate(map(read_header, parts)):
        split = header.keys("split.")
        place = split.get("no", int, 0) + 1, split.get("count", int, 0) or 1
        if place != (number + 1, len(parts)):
            raise InputError(
                f"{header.path} is part {place[0]} of {place[1]}; keep all parts in one folder, "
                f"with names that end as in -{place[0]:05}-of-{place[1]:05}.gguf"
            )
        own = [_checked(name, entry) for name, entry in header.tensors.items()]
        _require_whole(header, own)
        stored |= {tensor.name: tensor for tensor in own}
    return stored


def _checked(name: str, entry: TensorEntry) -> _Tensor:
    kind = next((x for x in TensorType if x == entry.type_number), None)
    if kind is None or not _is_decodable(kind):
        raise InputError(
            f"{entry.path}: {name} has the type {kind.name if kind else entry.type_number}, which "
            "the gguf package cannot decode; upgrade that, or take a file of another type"
        )
    if 0 in entry.shape or entry.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise InputError(f"{entry.path} is damaged: {name} has the shape {list(entry.shape)}")
    return _Tensor(name, entry, kind)


def _require_whole(header: Header, tensors: list[_Tensor]) -> None:
    spans = sorted((x.entry.start, x.entry.start + math.prod(x.byte_shape)) for x in tensors)
    if any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise InputError(f"{header.path} is damaged: its tensors overlap")
    if spans and (size := header.path.stat().st_size) < spans[-1][1]:
        raise InputError(
            f"{header.path} is cut short: it has {size:,} bytes, and its tensors need "
            f"{spans[-1][1]:,}; download it again"
        )


def _as_ours(
    stored: Mapping[str, _Tensor], spec: TransformerSpec, theirs: LlamaCpp
) -> dict[str, Array]:
    """Undoes what `gguf_tensors.tensors` does."""
    changes, arrays = head_changes(spec, theirs), dict[str, Array]()
    by_array = foreign.parts_by_array(spec, naming_of(theirs))
    for name, tensor in stored.items():
        shape = by_array[name][-1].array_shape if name in by_array else tensor.shape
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
    by_tensor: dict[str, list[tuple[Part, _Tensor]]] = {}
    sizes, quantized = Counter[TensorType](), {}
    for part in listed:
        if isinstance(array := arrays[part.array], _Tensor):
            by_tensor.setdefault(part.shard.name, []).append((part, array))
            sizes[array.kind] += part.shard.size if part.is_transposed else 0
        elif isinstance(array.dtype, Decoded):
            quantized[part.shard.name] = Quantized("int8", is_sensitive=True)
    if (usual := max(sizes, key=sizes.__getitem__)) in _FLOATS:
        usual = None
    for name, stored in by_tensor.items():
        kinds = {tensor.kind for _, tensor in stored}
        if kinds <= _FLOATS.keys():
            continue
        is_sensitive = usual is not None and max(map(_bits, kinds)) > _bits(usual)
        blocks = partial(_blocks, stored) if kinds <= WEIGHT_TYPES.keys() else None
        own = "int4" if kinds == {TensorType.Q4_0} else "int8"
        quantized[name] = Quantized(own, is_sensitive and own != "int4", blocks)
    return quantized, None if usual is None else WEIGHT_TYPES.get(usual, "int8")


def _bits(kind: TensorType) -> float:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return 8 * size / values


def _blocks(stored: list[tuple[Part, _Tensor]], shard: Shard, weight_type: str) -> np.ndarray:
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
