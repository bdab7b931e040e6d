"""PaddleFleetX's weights: one .pdparams file, or one for each tensor and pipeline rank."""

import re
from collections.abc import Iterable
from pathlib import Path

from fleetx.checkpoint.formats import config_json, foreign
from fleetx.checkpoint.formats.arrays import Array, Joined
from fleetx.checkpoint.formats.pickles import read_pickled_arrays, write_pickled_arrays
from fleetx.checkpoint.source import Pretrained
from fleetx.common.errors import InputError
from fleetx.spec.families import Naming
from fleetx.spec.transformer import BLOCKS, POSITIONS, SIZE_KEYS, WORDS, TransformerSpec

FILE_NAME = "model.pdparams"
# By whether QKV is fused. Our tensors have PaddleFleetX's names.
NAMINGS = {
    True: Naming({}),
    False: Naming({"qkv_proj": tuple(f"{BLOCKS}.{{}}.self_attn.{kind}_proj" for kind in "qkv")}),
}
_STEP_FOLDER = re.compile(r"epoch_(\d+)_step_(\d+)")
_RANK_FOLDER = re.compile(r"mp_(\d+)_sharding_0+_pp_(\d+)")  # other sharding ranks repeat these
# Its tensors have every model's split axes.
_ONE_BLOCK = TransformerSpec(**dict.fromkeys(SIZE_KEYS, 1)).tensors()  # type: ignore[arg-type]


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
    arrays = _merge_ranks(path) if path.is_dir() else _read_file(path)
    files = sorted(path.glob(f"mp_*/{FILE_NAME}")) if path.is_dir() else [path]
    if heads is None:
        raise InputError(
            f"{path} does not store the number of attention heads; set Model.num_attention_heads, "
            "or pass --heads to convert"
        )
    spec = _infer_spec(path, arrays, heads)
    return foreign.from_arrays(str(path), arrays, spec, naming_of(arrays), files=tuple(files))


def write(path: Path, model: Pretrained, tokenizer: object, dtype: str) -> None:
    require_standard_gpt2(model.spec, "the format pdparams")
    write_pickled_arrays(path, foreign.to_arrays(model, NAMINGS[model.fused is not False]))


def naming_of(names: Iterable[str]) -> Naming:
    return NAMINGS[not any(".q_proj." in name for name in names)]


def require_standard_gpt2(spec: TransformerSpec, holder: str) -> None:
    for key, value in spec.keys_beyond_gpt2().items():
        if value is not None:
            raise InputError(
                f"{holder} holds only the standard GPT-2, and this model has {key}: {value}; "
                f"convert it to {'fleetx' if spec.moe and not spec.family.moe else 'hf'}"
            )


def our_name(name: str) -> str:
    """Undoes the names of wrappers, of a model without a head, and of PipelineLayer."""
    name = re.sub(r"^(_layers?\.)+", "", name)
    name = re.sub(r"^(shared_layers|\d+)\.embed\.", "embeddings.", name)
    # An interleaved stage numbers a layer within its chunk. Number 0 is the embedding.
    if match := re.fullmatch(r"(\d+)\.(?:(\d+)\.)?(.*)", name):
        layer, rest = int(match[1]) + int(match[2] or 0) - 1, match[3].removeprefix("norm.")
        name = f"decoder.layers.{layer}.{rest}" if "." in rest else f"decoder.norm.{rest}"
    return f"gpt.{name}" if name.startswith(("embeddings.", "decoder.")) else name


def _read_file(path: Path) -> dict[str, Array]:
    return {our_name(name): array for name, array in read_pickled_arrays(path).items()}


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
        parts = [_read_file(file) for file in files]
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
    """Puts the tensor-parallel ranks' shards together."""
    in_first_block = re.sub(r"\.[qkv]_proj\.", ".qkv_proj.", re.sub(r"\.\d+\.", ".0.", name))
    tensor = _ONE_BLOCK.get(in_first_block)
    if tensor is None or tensor.split_axis is None:
        return parts[0]
    return Joined(parts, 0 if tensor.split_axis == 0 else len(parts[0].shape) - 1)


def _infer_spec(path: Path, arrays: dict[str, Array], heads: int) -> TransformerSpec:
    def shape_of(name: str) -> tuple[int, ...]:
        if name not in arrays:
            raise InputError(f"{path} lacks the tensor {name}")
        if len(arrays[name].shape) != 2:
            raise InputError(
                f"{path}: {name} has the shape {list(arrays[name].shape)}, so it is not a matrix"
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
    config = dict(zip(SIZE_KEYS, sizes, strict=True))
    if config["hidden_size"] % heads:
        raise InputError(f"{path} has the width {sizes[1]}, which {heads} heads do not divide")
    # Pruning leaves fewer heads of the same size.
    size, inner = sizes[1] // heads, shape_of(f"{BLOCKS}.0.self_attn.out_proj.weight")[0]
    keys = config_json.read_sizes(path, config)
    if 0 < inner < sizes[1] and not inner % size:
        keys |= {"num_attention_heads": inner // size, "head_dim": size}
    return config_json.checked_spec(path, keys)
