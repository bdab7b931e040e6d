"""gpt.c's checkpoint: 256 int32 of header, a table of shapes, and the tensors as float32."""

import math
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import gpt_weights
from fleetx.checkpoint.formats.arrays import Array
from fleetx.checkpoint.formats.gpt_weights import QKV
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.models.gpt.sizes import Architecture

MAGIC = 20240415
_HEADER_VALUES = 256
# After the magic number; the table's length and the steps trained follow.
_HEADER = {
    "max_position_embeddings": "the block size",
    "vocab_size": "the vocabulary",
    "num_layers": "the number of layers",
    "num_attention_heads": "the number of heads",
    "hidden_size": "the width",
}


def is_gptc(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == MAGIC.to_bytes(4, "little")


def read(path: Path) -> Pretrained:
    size = path.stat().st_size
    if size < 4 * _HEADER_VALUES:
        raise InputError(f"{path} is cut short within its gpt.c header")
    words = np.memmap(path, "<i4", "r", shape=size // 4)
    *sizes, table_length, steps = words[1:8].tolist()
    keys = {ours: (theirs, None) for ours, theirs in _HEADER.items()} | {
        "ffn_hidden_size": ("", None)
    }
    header = dict(zip(_HEADER.values(), sizes, strict=True))
    architecture = gpt_weights.read_architecture(path, header, keys, {})

    shapes, at = _stored_shapes(architecture), _HEADER_VALUES
    table = _shape_table(shapes)
    expected = 4 * (at + len(table) + sum(map(math.prod, shapes.values())))
    if table_length != len(table) or size != expected:
        raise InputError(
            f"{path} has {size:,} bytes and a shape table of {table_length}, but the sizes in its "
            f"gpt.c header make {expected:,} and {len(table)}"
        )
    arrays: dict[str, Array] = {}
    start = at + len(table)
    for name, shape in shapes.items():
        if (found := words[at : at + 1 + len(shape)].tolist()) != [len(shape), *shape]:
            raise InputError(f"{path}: {name} has the shape {found[1:]}, not {list(shape)}")
        values = words[start : start + math.prod(shape)].view("<f4").reshape(shape)
        arrays[name] = values.T if _is_linear(name) else values
        at, start = at + len(found), start + values.size
    return gpt_weights.from_arrays(
        str(path), arrays, architecture, QKV.BY_KIND, steps=max(0, steps), files=(path,)
    )


def write(path: Path, model: Pretrained) -> None:
    architecture = model.architecture
    if architecture["ffn_hidden_size"] != 4 * architecture["hidden_size"]:
        raise InputError("gpt.c holds only models whose MLP is four times as wide as they are")
    shapes = _stored_shapes(architecture)
    table, readers = _shape_table(shapes), dict(gpt_weights.to_arrays(model.weights, QKV.BY_KIND))
    header = [MAGIC, *(architecture[key] for key in _HEADER), len(table), model.steps]
    with path.open("wb") as file:
        file.write(np.array(header + [0] * (_HEADER_VALUES - len(header)) + table, "<i4").tobytes())
        for name in shapes:
            values = readers[name]()
            file.write((values.T if _is_linear(name) else values).tobytes())


def _is_linear(name: str) -> bool:
    return ".layers." in name  # stored as [out, in]; a vector is its own transpose


def _stored_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    shapes = gpt_weights.array_shapes(architecture, QKV.BY_KIND)  # gpt.c has them in our order
    return {name: shape[::-1] if _is_linear(name) else shape for name, shape in shapes.items()}


def _shape_table(shapes: dict[str, tuple[int, ...]]) -> list[int]:
    return [number for shape in shapes.values() for number in (len(shape), *shape)]
