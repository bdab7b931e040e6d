"""Maps other systems' arrays to a spec's tensors and back, as a `Naming` says."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from fleetx.checkpoint.formats.arrays import Array, holds_floats, read_floats
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.common.errors import InputError
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import Naming
from fleetx.spec.tensor import TensorSpec
from fleetx.spec.transformer import HEAD, SCORE, WORDS, TransformerSpec

_HEADS = (HEAD, SCORE)  # they have these names in every format, without its prefix
_COMPARED_ROWS = 4096
PIECE_VALUES = 1 << 22


class Unread(NamedTuple):
    """An array to write. It comes in pieces of whole rows, so that a large one is never held."""

    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def whole(cls, shape: tuple[int, ...], read: Callable[[], np.ndarray]) -> "Unread":
        return cls(shape, lambda: [read()])

    def read(self) -> np.ndarray:
        return np.concatenate([piece.ravel() for piece in self.pieces()]).reshape(self.shape)


@dataclass(frozen=True)
class Part:
    """A slice of one of our tensors, whose outputs are some columns of a foreign array."""

    shard: Shard
    array: str
    inputs: int  # the number of input axes: 1 for a matrix, 0 for a vector
    first_column: int
    is_transposed: bool
    stacked: tuple[int, ...] = ()  # an expert's number, if the array has all along a first axis
    is_interleaved: bool = False  # its members alternate, column by column
    offset: float = 0.0  # by which our values exceed theirs
    has_unit_axis: bool = False  # the array is [channels, 1, taps], as PyTorch has a convolution

    @property
    def array_shape(self) -> tuple[int, ...]:
        """Of the array, if this part is its last."""
        rows, outputs = self.shard.shape[: self.inputs], self.shard.shape[self.inputs :]
        shape = (*rows, self.first_column + math.prod(outputs))
        shape = shape[::-1] if self.is_transposed else shape
        shape = (shape[0], 1, shape[1]) if self.has_unit_axis else shape
        return *(n + 1 for n in self.stacked), *shape

    @property
    def _column_axis(self) -> int:
        """The first output axis that is longer than 1. A slice along it is a range of columns."""
        shape = self.shard.shape
        return next((n for n in range(self.inputs, len(shape)) if shape[n] > 1), self.inputs)

    def slices_of_columns(self) -> Iterator[Shard]:
        return iter([self.shard]) if self.is_interleaved else cut(self.shard, self._column_axis)

    def read(self, array: Array, wanted: Shard) -> np.ndarray:
        index, shape = wanted.within(self.shard), self.shard.shape
        if self.is_interleaved:  # so the array has our last two axes swapped
            swapped = replace(self, shard=_swapped(self.shard), is_interleaved=False)
            return swapped.read(array, _swapped(wanted)).swapaxes(-1, -2)
        axis = self._column_axis
        first, stride = self.first_column, math.prod(shape[axis + 1 :])
        columns = slice(first + index[axis].start * stride, first + index[axis].stop * stride)
        stored = (*index[: self.inputs], columns)[:: -1 if self.is_transposed else 1]
        if self.has_unit_axis:
            values = read_floats(array, (stored[0], slice(0, 1), stored[1]))[:, 0]
        else:
            expert = (slice(n, n + 1) for n in self.stacked)
            values = read_floats(array, (*expert, *stored))[(0,) * len(self.stacked)]
        values = values.T if self.is_transposed else values
        values = values.reshape(*wanted.shape[: axis + 1], *shape[axis + 1 :])
        values = values[(slice(None),) * (axis + 1) + index[axis + 1 :]]
        return values + self.offset if self.offset else values

    def columns(self, values: np.ndarray) -> np.ndarray:
        """From this part's values to its columns of the array."""
        values = values.swapaxes(-1, -2) if self.is_interleaved else values
        values = values - self.offset if self.offset else values
        return values.reshape(*values.shape[: self.inputs], -1)

    def columns_of_factor(self, b: np.ndarray) -> np.ndarray:
        """From the whole tensor's LoRA factor B."""
        return self.columns(b[(slice(None), *self.shard.slices[1:])])


def cut(shard: Shard, axis: int, values: int | None = None) -> Iterator[Shard]:
    """Into slices of about so many values, by default `PIECE_VALUES`."""
    step = max(1, (values or PIECE_VALUES) * shard.shape[axis] // shard.size)
    return (shard.narrow(axis, first, step) for first in range(0, shard.shape[axis], step))


def _swapped(shard: Shard) -> Shard:
    sizes = shard.global_shape, shard.offset, shard.shape
    return Shard(shard.name, *((*x[:-2], x[-1], x[-2]) for x in sizes))


def from_arrays(
    location: str, arrays: Mapping[str, Array], spec: TransformerSpec, naming: Naming, **facts: Any
) -> Pretrained:
    """Checks that the arrays are exactly the spec's. `facts` are further fields of the result."""
    renamed = ((name.removeprefix(naming.prefix), array) for name, array in arrays.items())
    arrays = {name: array for name, array in renamed if not re.fullmatch(naming.ignored, name)}
    arrays = {name: array for name, array in arrays.items() if 0 not in array.shape}
    if any(name.endswith("experts.gate_up_proj") for name in arrays):
        naming = naming.in_transformers()
    classes = None
    if SCORE in arrays:
        shape = arrays[SCORE].shape
        classes = max([1, *(shape[:1] if "score" in naming.transposed else shape[1:2])])
    listed = list(parts(replace(spec, num_classes=classes), naming))
    if spec.tie_word_embeddings and HEAD in arrays:
        head, words = arrays.pop(HEAD), next(x.array for x in listed if x.shard.name == WORDS)
        if not are_equal(head, arrays.setdefault(words, head)):
            raise InputError(
                f"{location}: {HEAD} differs from the embedding, but tie_word_embeddings is true; "
                "set that to false in config.json to use both"
            )
    weights = _weights(location, arrays, listed, spec.family.title)
    dtypes = {str(array.dtype).replace("uint16", "bfloat16") for array in arrays.values()}
    return Pretrained(weights, spec, fused=fuses_qkv(naming), dtypes=tuple(sorted(dtypes)), **facts)


def to_arrays(model: Pretrained, naming: Naming) -> dict[str, Unread]:
    """In float32, by their whole names."""

    def columns(part: Part, shard: Shard) -> np.ndarray:
        return part.columns(model.weights.read(shard))

    def rows_of(parts: list[Part]) -> Iterator[np.ndarray]:
        first = parts[0]
        if not first.inputs:
            yield np.concatenate([columns(part, part.shard) for part in parts])
        elif first.is_transposed:
            for part in parts:
                yield from (columns(part, shard).T for shard in part.slices_of_columns())
        else:
            for rows in cut(first.shard, 0):
                start, count = rows.offset[0], rows.shape[0]
                blocks = [columns(part, part.shard.narrow(0, start, count)) for part in parts]
                yield np.concatenate(blocks, -1) if len(blocks) > 1 else blocks[0]

    def pieces(parts: list[Part]) -> Iterator[np.ndarray]:
        for _, own in groupby(parts, lambda part: part.stacked):
            yield from (np.ascontiguousarray(rows, "<f4") for rows in rows_of(list(own)))

    by_array = parts_by_array(replace(model.spec, num_classes=model.classes or None), naming)
    return {name: Unread(x[-1].array_shape, partial(pieces, x)) for name, x in by_array.items()}


def parts_by_array(spec: TransformerSpec, naming: Naming) -> dict[str, list[Part]]:
    """By the arrays' whole names."""
    by_array: dict[str, list[Part]] = {}
    for part in parts(spec, naming):
        prefix = "" if part.shard.name in _HEADS else naming.prefix
        by_array.setdefault(prefix + part.array, []).append(part)
    return by_array


def require_shape(location: str, name: str, array: Array, shape: tuple[int, ...]) -> None:
    if not holds_floats(array):
        raise InputError(f"{location}: {name} holds {array.dtype} values")
    if (found := tuple(array.shape)) != shape:
        raise InputError(
            f"{location}: {name} has the shape {list(found)}, but the model needs {list(shape)}"
        )


def fuses_qkv(naming: Naming) -> bool:
    names = naming.layers.get("qkv_proj", "")
    return isinstance(names, str) or len(set(names)) == 1


def parts(spec: TransformerSpec, naming: Naming) -> Iterator[Part]:
    blocks = [(index, spec.block_tensors(index)) for index in range(spec.num_layers)]
    for index, tensors in [(0, spec.embedding_tensors()), *blocks, (0, spec.head_tensors())]:
        for key, weight in tensors.items():
            yield from _parts_of_layer(key, weight, index, naming)


def _parts_of_layer(key: str, weight: TensorSpec, block: int, naming: Naming) -> Iterator[Part]:
    kind, in_module = re.sub(r"\.\d+\.", ".", key), ".".join(weight.layer_name.split(".")[-2:])
    names = naming.layers.get(in_module) or naming.layers.get(kind, weight.layer_name)
    names = (names,) if isinstance(names, str) else names
    layers = [name.format(block, weight.expert) for name in names]
    is_stacked = weight.expert is not None and names[0].count("{}") == 1
    has_offset = weight.role == "norm" and kind not in naming.plain_norms
    how: dict[str, Any] = {
        "stacked": (weight.expert,) if is_stacked else (0,) if kind in naming.rows else (),
        "is_interleaved": kind in naming.interleaved,
        "offset": naming.norm_offset if has_offset else 0.0,
    }
    endings = {".weight": "", ".bias": "_bias"} if kind in naming.bare else {}
    for tensor in weight.with_companions():
        # A convolution's filters are a matrix with the taps for its inputs.
        is_filter = tensor is weight and weight.role == "vector" and len(weight.shape) > 1
        inputs = int(is_filter or tensor.role not in ("norm", "vector"))
        is_transposed = is_filter or (weight.target or key) in naming.transposed
        how["has_unit_axis"] = is_filter and naming.filters_have_inputs
        ending = tensor.name.removeprefix(weight.layer_name)
        arrays = [layer + endings.get(ending, ending) for layer in layers]
        arrays = arrays[:1] if how["is_interleaved"] else arrays
        taken = dict.fromkeys(arrays, 0)
        shards = _members(Shard.whole(tensor.name, tensor.shape), inputs, len(arrays), weight.parts)
        for array, shard in zip(arrays, shards, strict=True):
            yield Part(shard, array, inputs, taken[array], is_transposed, **how)
            taken[array] += math.prod(shard.shape[inputs:])


def _members(whole: Shard, inputs: int, count: int, sizes: tuple[int, ...]) -> list[Shard]:
    """A fused tensor has them one after the other, or in each key head with these sizes."""
    if count == 1:
        return [whole]
    if not sizes:
        return [whole.narrow(inputs, member, 1) for member in range(count)]
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [whole.narrow(inputs + 1, end - size, size) for end, size in ends]


def _weights(
    location: str, arrays: Mapping[str, Array], listed: list[Part], family: str
) -> Computed:
    shapes = {part.array: part.array_shape for part in listed}
    for name, shape in shapes.items():
        if name not in arrays:
            raise InputError(f"{location} lacks the tensor {name}")
        require_shape(location, name, arrays[name], shape)
    if surplus := [name for name in arrays if name not in shapes]:
        raise InputError(f"{location} holds {surplus[0]}, for which {family} has no place")
    by_tensor = {name: list(own) for name, own in groupby(listed, lambda part: part.shard.name)}

    def read(shard: Shard) -> np.ndarray:
        shares = ((part, part.shard.overlap(shard)) for part in by_tensor[shard.name])
        blocks = [part.read(arrays[part.array], own) for part, own in shares if own.size]
        if len(blocks) == 1:
            return blocks[0]
        first = by_tensor[shard.name][0]
        axis = -2 if first.shard.shape[-1] == shard.global_shape[-1] else -1
        if not (first.is_transposed and first.inputs):
            return np.concatenate(blocks, axis)
        # In the order in which they are stored, since NumPy is slow to transpose.
        stored = np.empty((*shard.shape[1:], shard.shape[0]), np.float32)
        return np.concatenate(blocks, axis, out=np.moveaxis(stored, -1, 0))

    return Computed(location, {x.shard.name: x.shard.global_shape for x in listed}, read)


def are_equal(first: Array, second: Array) -> bool:
    """Of two tables, which are read some rows at a time."""
    shape = tuple(first.shape)
    are_floats = holds_floats(first) and holds_floats(second)
    if not are_floats or len(shape) != 2 or shape != tuple(second.shape):
        return False
    starts = range(0, shape[0], _COMPARED_ROWS)
    blocks = ((slice(start, min(start + _COMPARED_ROWS, shape[0])),) for start in starts)
    return all(read_floats(first, x).tobytes() == read_floats(second, x).tobytes() for x in blocks)
