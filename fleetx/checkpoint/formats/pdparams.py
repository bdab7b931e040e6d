"""PaddleFleetX's weights: one .pdparams file, or one for each tensor and pipeline rank."""

import re
from pathlib import Path

from fleetx.checkpoint.formats import gpt_weights
from fleetx.checkpoint.formats.arrays import Array, Joined
from fleetx.checkpoint.formats.gpt_weights import QKV
from fleetx.checkpoint.formats.pickles import read_pickled_arrays, write_pickled_arrays
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.models.gpt.sizes import ARCHITECTURE, POSITIONS, WORDS, Architecture

FILE_NAME = "model.pdparams"
_STEP_FOLDER = re.compile(r"epoch_(\d+)_step_(\d+)")
_RANK_FOLDER = re.compile(r"mp_(\d+)_sharding_0+_pp_(\d+)")  # other sharding ranks repeat these
_BY_COLUMNS = re.compile(r"\.(qkv_proj|[qkv]_proj|linear1)\.")
_BY_ROWS = re.compile(r"(word_embeddings|out_proj|linear2)\.weight")


def find(path: Path) -> Path | None:
    """The file, or the folder of rank folders, that `path` stands for. A run gives its last."""
    if path.is_file():
        return path
    for candidate in (Path(f"{path}.pdparams"), path / FILE_NAME):
        if candidate.is_file():
            return candidate
    if any(path.glob("mp_*_sharding_*_pp_*")):
        return path
    steps = _numbered(path, _STEP_FOLDER)
    return find(steps[max(steps)]) if steps else None


def read(path: Path, heads: int | None) -> Pretrained:
    arrays = _merge_ranks(path) if path.is_dir() else _renamed(read_pickled_arrays(path))
    files = sorted(path.glob(f"mp_*/{FILE_NAME}")) if path.is_dir() else [path]
    if heads is None:
        raise InputError(
            f"{path} does not tell the number of attention heads; set Model.num_attention_heads, "
            "or pass --heads to convert"
        )
    architecture = _architecture(path, arrays, heads)
    return gpt_weights.from_arrays(
        str(path), arrays, architecture, gpt_weights.paddle_qkv(arrays), files=tuple(files)
    )


def write(path: Path, model: Pretrained) -> None:
    qkv = QKV.UNFUSED if model.fused is False else QKV.BY_HEAD
    write_pickled_arrays(path, gpt_weights.to_arrays(model.weights, qkv))


def our_name(name: str) -> str:
    """Undoes the names of wrappers, of a model without a head, and of PipelineLayer."""
    name = re.sub(r"^(_layers?\.)+", "", name)
    name = re.sub(r"^(shared_layers|\d+)\.embed\.", "embeddings.", name)
    # An interleaved stage numbers a layer within its chunk. Number 0 is the embedding.
    if match := re.fullmatch(r"(\d+)\.(?:(\d+)\.)?(.*)", name):
        layer, rest = int(match[1]) + int(match[2] or 0) - 1, match[3].removeprefix("norm.")
        name = f"decoder.layers.{layer}.{rest}" if "." in rest else f"decoder.norm.{rest}"
    return f"gpt.{name}" if name.startswith(("embeddings.", "decoder.")) else name


def _renamed(arrays: dict[str, Array]) -> dict[str, Array]:
    return {our_name(name): array for name, array in arrays.items()}


def _numbered(folder: Path, pattern: re.Pattern[str]) -> dict[tuple[int, int], Path]:
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("*"))
    return {(int(match[1]), int(match[2])): path for match, path in matches if match}


def _merge_ranks(folder: Path) -> dict[str, Array]:
    ranks = _numbered(folder, _RANK_FOLDER)
    mp_size, stages = (1 + max((rank[axis] for rank in ranks), default=0) for axis in (0, 1))
    merged: dict[str, Array] = {}
    for stage in range(stages):
        files = []
        for mp in range(mp_size):
            if (mp, stage) not in ranks:
                raise InputError(f"{folder} lacks the folder mp_{mp:02}_sharding_00_pp_{stage:02}")
            files.append(ranks[mp, stage] / FILE_NAME)
        parts = [_renamed(read_pickled_arrays(file)) for file in files]
        for name in dict.fromkeys(name for part in parts for name in part):
            for file, part in zip(files, parts, strict=True):
                if name not in part:
                    raise InputError(f"{file} lacks the tensor {name}")
                if part[name].shape != parts[0][name].shape:
                    raise InputError(f"{file}: {name} has another shape than in {files[0]}")
            # The last stage also has the embeddings, but never trains their positions.
            merged.setdefault(name, _joined(name, [part[name] for part in parts]))
    return merged


def _joined(name: str, parts: list[Array]) -> Array:
    if _BY_COLUMNS.search(name):
        return Joined(parts, len(parts[0].shape) - 1)
    return Joined(parts, 0) if _BY_ROWS.search(name) else parts[0]


def _architecture(path: Path, arrays: dict[str, Array], heads: int) -> Architecture:
    def shape_of(name: str) -> tuple[int, ...]:
        if name not in arrays:
            raise InputError(f"{path} lacks the tensor {name}")
        if len(arrays[name].shape) != 2:
            raise InputError(
                f"{path}: {name} has the shape {list(arrays[name].shape)}, no matrix's"
            )
        return arrays[name].shape

    layers = (re.match(r"gpt\.decoder\.layers\.(\d+)\.", name) for name in arrays)
    sizes = [
        *shape_of(WORDS),
        1 + max((int(match[1]) for match in layers if match), default=0),
        heads,
        shape_of("gpt.decoder.layers.0.linear1.weight")[1],
        shape_of(POSITIONS)[0],
    ]
    config = dict(zip(ARCHITECTURE, sizes, strict=True))
    return gpt_weights.read_architecture(path, config, {key: (key, None) for key in config}, {})
