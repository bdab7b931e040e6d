"""GPT-2 as transformers saves it: config.json and safetensors, in one file or several."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint.source import Pretrained, opened_safetensors, read_box
from fleetx.common.errors import InputError, either
from fleetx.common.hub import MissingFileError, find_file, read_json_object
from fleetx.distributed.shard import Shard

# Our key: theirs and its default.
_ARCHITECTURE = {
    "vocab_size": ("vocab_size", 50257),
    "hidden_size": ("n_embd", 768),
    "num_layers": ("n_layer", 12),
    "num_attention_heads": ("n_head", 12),
    "ffn_hidden_size": ("n_inner", None),
    "max_position_embeddings": ("n_positions", 1024),
}
_REQUIRED: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
}
_BLOCK_NAMES = {
    "ln_1": "norm1",
    "attn.c_attn": "self_attn.qkv_proj",
    "attn.c_proj": "self_attn.out_proj",
    "ln_2": "norm2",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
}
_NOT_WEIGHTS = re.compile(r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight")  # masks, the tied head


def open_gpt2(location: str) -> Pretrained:
    architecture = _read_architecture(find_file(location, "config.json"))
    folder = Path(location).expanduser()
    has_tokenizer = not folder.exists() or any(
        (folder / name).exists() for name in ("tokenizer.json", "vocab.json")
    )
    weights = _Weights(location, architecture)
    return Pretrained(weights, architecture, location if has_tokenizer else None)


def our_names(layer_count: int) -> dict[str, str]:
    """Our global name for each of theirs."""
    layers = {"ln_f": "gpt.decoder.norm"}
    for index in range(layer_count):
        for theirs, ours in _BLOCK_NAMES.items():
            layers[f"h.{index}.{theirs}"] = f"gpt.decoder.layers.{index}.{ours}"
    return {
        "wte.weight": "gpt.embeddings.word_embeddings.weight",
        "wpe.weight": "gpt.embeddings.position_embeddings.weight",
        **{f"{a}.{kind}": f"{b}.{kind}" for a, b in layers.items() for kind in ("weight", "bias")},
    }


def _read_architecture(path: Path) -> dict[str, int]:
    config = read_json_object(path)
    for key, allowed in _REQUIRED.items():
        if config.get(key, allowed[0]) not in allowed:
            raise InputError(f"{path}: {key} is {config[key]!r}; GPT-2 has {either(allowed)}")
    architecture: dict[str, int] = {}
    for ours, (theirs, default) in _ARCHITECTURE.items():
        value = config.get(theirs) or default or 4 * architecture["hidden_size"]
        if not isinstance(value, int) or not 0 < value < 1 << 24:
            raise InputError(f"{path}: {theirs} is {value!r}, which is no size")
        architecture[ours] = value
    return architecture


def _weight_files(location: str) -> list[Path]:
    try:
        return [find_file(location, "model.safetensors")]
    except MissingFileError as missing:
        try:
            index = find_file(location, "model.safetensors.index.json")
        except MissingFileError:
            raise missing from None
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(x)).name != x for x in names.values()):
        raise InputError(f"{index}: weight_map must name files in the same folder")
    return [find_file(location, name) for name in sorted(set(names.values()))]


class _Weights:
    def __init__(self, location: str, architecture: dict[str, int]) -> None:
        self.location = location
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        heads, width = architecture["num_attention_heads"], architecture["hidden_size"]
        names = our_names(architecture["num_layers"])
        for path in _weight_files(location):
            with opened_safetensors(path) as file:
                stored = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            for key, shape in stored.items():
                if _NOT_WEIGHTS.fullmatch(short := key.removeprefix("transformer.")):
                    continue
                if (name := names.pop(short, None)) is None:
                    raise InputError(f"{path} holds {key}, for which GPT-2 has no place")
                if "qkv_proj" in name and shape[-1:] == (3 * width,):
                    shape = (*shape[:-1], heads, 3, width // heads)
                self.shapes[name], self._places[name] = shape, (path, key)
        if names:
            raise InputError(f"{location} lacks the tensor {next(iter(names))}")

    def read(self, shard: Shard) -> np.ndarray:
        path, key = self._places[shard.name]
        if "qkv_proj" not in shard.name:
            return read_box(path, key, shard.slices)
        # Their columns are [3, head, head size], and ours [head, 3, head size].
        *rows, heads, kinds, features = shard.slices
        count, _, size = shard.global_shape[-3:]
        parts = []
        for kind in range(kinds.start, kinds.stop):
            columns = slice((kind * count + heads.start) * size, (kind * count + heads.stop) * size)
            box = read_box(path, key, (*rows, columns))
            parts.append(box.reshape(*box.shape[:-1], -1, size)[..., features])
        return np.stack(parts, axis=-2)
