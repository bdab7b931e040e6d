"""The tensors that a GGUF file stores. Each slice is decoded as it is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from fleetx.checkpoint.formats.arrays import Decoded, Index, whole_index
from fleetx.checkpoint.formats.gguf_changes import Change
from fleetx.checkpoint.number_types import from_bfloat16
from fleetx.checkpoint.source import widened
from fleetx.common.errors import InputError, first_line
from fleetx.common.gguf_header import Header, TensorEntry, read_header
from fleetx.common.quantized import BLOCK_BYTES, dequantize, row_bytes

WEIGHT_TYPES = {TensorType.Q4_0: "int4", TensorType.Q8_0: "int8"}  # whose blocks are ours
FLOATS = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}
_UNCHANGED = Change()


@dataclass(frozen=True)
class Stored:
    name: str
    entry: TensorEntry
    kind: TensorType
    change: Change = _UNCHANGED  # from its values to ours
    rows: range | None = None  # its own, if the entry holds several layers

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape
        if self.rows is None:
            return shape
        return (len(self.rows),) if len(shape) == 1 else (*shape[:-2], len(self.rows), shape[-1])

    @property
    def dtype(self) -> str:
        if self.kind not in FLOATS:
            return Decoded(self.kind.name)
        return FLOATS[self.kind] if self.change.keeps_values else "float32"

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.entry.shape, self.kind)

    @property
    def has_our_blocks(self) -> bool:
        return self.kind in WEIGHT_TYPES and self.change.keeps_blocks

    def __getitem__(self, index: Index) -> np.ndarray:
        if len(self.shape) == 1:
            rows = np.arange(self.shape[0])
            values = _decoded(self._mapped(), self.kind)[self._origins(rows)]
            return self.change.of_rows(values, rows)[index]
        *stack, wanted, inputs = whole_index(index, self.shape)
        rows = np.arange(wanted.start, wanted.stop)
        data, first = self._bytes(stack, rows, inputs)
        values = self.change.of_rows(_decoded(data, self.kind), rows)
        return values[..., inputs.start - first : inputs.stop - first]

    def blocks(self, stack: Sequence[int], rows: np.ndarray, inputs: slice, to: str) -> np.ndarray:
        (data, first), own = self._bytes(stack, rows, inputs), WEIGHT_TYPES[self.kind]
        start, stop = (row_bytes(own, at - first) for at in (inputs.start, inputs.stop))
        blocks = np.ascontiguousarray(self.change.of_rows(data, rows, own)[:, start:stop])
        if not np.isfinite(blocks.reshape(-1, BLOCK_BYTES[own])[:, :2].view(np.float16)).all():
            raise InputError(
                f"{self.entry.path}: {self.name} has a scale that is not finite; take another copy "
                "of the model"
            )
        return widened(blocks, own, to)

    def _origins(self, rows: np.ndarray) -> np.ndarray:
        return self.change.origins(rows) + (self.rows.start if self.rows else 0)

    def _bytes(
        self, stack: Sequence[int | slice], rows: np.ndarray, inputs: slice
    ) -> tuple[np.ndarray, int]:
        """Of the blocks that hold these inputs, with the number of their first value."""
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        inputs = inputs if self.change.inputs is None else slice(0, self.shape[-1])
        first, stop = inputs.start // values, -(-inputs.stop // values)
        data = self._mapped()[tuple(stack)][..., self._origins(rows), first * size : stop * size]
        return np.ascontiguousarray(data), first * values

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
    if kind in FLOATS:
        return np.require(data.view(FLOATS[kind]), np.float32, "W")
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


def stored_tensors(parts: Sequence[Path]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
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


def _checked(name: str, entry: TensorEntry) -> Stored:
    kind = next((x for x in TensorType if x == entry.type_number), None)
    if kind is None or not _is_decodable(kind):
        raise InputError(
            f"{entry.path}: {name} has the type {kind.name if kind else entry.type_number}, which "
            "the gguf package cannot decode; upgrade that, or take a file of another type"
        )
    if 0 in entry.shape or entry.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise InputError(f"{entry.path} is damaged: {name} has the shape {list(entry.shape)}")
    return Stored(name, entry, kind)


def _require_whole(header: Header, tensors: list[Stored]) -> None:
    spans = sorted((x.entry.start, x.entry.start + math.prod(x.byte_shape)) for x in tensors)
    if any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise InputError(f"{header.path} is damaged: its tensors overlap")
    if spans and (size := header.path.stat().st_size) < spans[-1][1]:
        raise InputError(
            f"{header.path} is cut short: it has {size:,} bytes, and its tensors need "
            f"{spans[-1][1]:,}; download it again"
        )
