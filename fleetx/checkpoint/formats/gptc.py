"""gpt.c's checkpoint: 256 int32 of header, a table of shapes, and the tensors as float32."""

import math
import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import config_json, foreign, pdparams
from fleetx.checkpoint.formats.arrays import Array, Mapped
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.spec.families import Naming, Setting
from fleetx.spec.transformer import BLOCKS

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
# The tensors follow each other in our order.
_NAMING = Naming(
    {"qkv_proj": (f"{BLOCKS}.{{}}.self_attn.qkv_proj",) * 3},
    transposed=("qkv_proj", "out_proj", "linear1", "linear2"),
)


def is_gptc(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == MAGIC.to_bytes(4, "little")


def read(path: Path) -> Pretrained:
    size = path.stat().st_size
    if size < 4 * _HEADER_VALUES:
        raise InputError(f"{path} is cut short within its gpt.c header")
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    words = np.frombuffer(content, "<i4", size // 4)
    *sizes, table_length, steps = words[1:8].tolist()
    keys = {ours: Setting(theirs, None) for ours, theirs in _HEADER.items()}
    keys["ffn_hidden_size"] = Setting("", None)
    header = dict(zip(_HEADER.values(), sizes, strict=True))
    spec = config_json.checked_spec(path, config_json.read_sizes(path, header, keys))

    shapes = {part.array: part.array_shape for part in foreign.parts(spec, _NAMING)}
    table, at = _shape_table(shapes.values()), _HEADER_VALUES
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
        arrays[name] = Mapped(values, content)
        at, start = at + len(found), start + math.prod(shape)
    return foreign.from_arrays(str(path), arrays, spec, _NAMING, steps=max(0, steps), files=(path,))


def write(path: Path, model: Pretrained, tokenizer: object, dtype: str) -> None:
    pdparams.require_standard_gpt2(spec := model.spec, "the format gptc")
    if spec.ffn_hidden_size != 4 * spec.hidden_size:
        raise InputError("gpt.c holds only models whose MLP is four times as wide as they are")
    arrays = foreign.to_arrays(model, _NAMING).values()
    table = _shape_table(array.shape for array in arrays)
    header = [MAGIC, *(getattr(spec, key) for key in _HEADER), len(table), model.steps]
    with path.open("wb") as file:
        file.write(np.array(header + [0] * (_HEADER_VALUES - len(header)) + table, "<i4").tobytes())
        for array in arrays:
            file.writelines(piece.data for piece in array.pieces())


def _shape_table(shapes: Iterable[tuple[int, ...]]) -> list[int]:
    return [number for shape in shapes for number in (len(shape), *shape)]
