"""GPT-2 as transformers saves it: config.json and safetensors, in one file or several."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint.formats import gpt_weights
from fleetx.checkpoint.formats.arrays import Array, read_floats, safetensors_arrays, weight_files
from fleetx.checkpoint.formats.gpt_weights import QKV
from fleetx.checkpoint.source import Pretrained
from fleetx.checkpoint.writer import save_arrays
from fleetx.data.tokenizer import Tokenizer, tokenizer_beside
from fleetx.models.gpt.sizes import SCORE

# Our key: theirs and its default.
_SIZES = {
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
_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
SHARD_VALUES = 1 << 29  # 2 GiB, which is what writing holds in memory


def read(location: str, config_path: Path, config: dict[str, Any]) -> Pretrained:
    architecture = gpt_weights.read_architecture(config_path, config, _SIZES, _REQUIRED)
    theirs = their_names(architecture["num_layers"])
    ours = {their: our for our, their in theirs.items()}
    arrays: dict[str, Array] = {}
    files = weight_files(location, "model.safetensors")
    for path in files:
        for key, array in safetensors_arrays(path).items():
            if not _MASK.fullmatch(name := key.removeprefix("transformer.")):
                arrays[ours.get(name, name)] = array
    if SCORE in arrays and len(arrays[SCORE].shape) == 2:  # the one weight that is [out, in]
        arrays[SCORE] = read_floats(arrays[SCORE], (slice(None), slice(None))).T
    return gpt_weights.from_arrays(
        location,
        arrays,
        architecture,
        QKV.BY_KIND,
        lambda name: theirs.get(name, name),
        tokenizer=tokenizer_beside(location),
        labels=gpt_weights.read_labels(config, arrays),
        files=(config_path, *files),
    )


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    folder.mkdir()
    config = {key: allowed[0] for key, allowed in _REQUIRED.items()}
    config |= {theirs: model.architecture[ours] for ours, (theirs, _) in _SIZES.items()}
    end = tokenizer.end_of_text if tokenizer else None
    config |= {"architectures": ["GPT2LMHeadModel"], "bos_token_id": end, "eos_token_id": end}
    if classifier := gpt_weights.classifier_config(model, "GPT2ForSequenceClassification"):
        config |= classifier | {"pad_token_id": end}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, model)
    for name, content in tokenizer.exported("hf").items() if tokenizer else ():
        (folder / name).write_bytes(content)


def their_names(layer_count: int) -> dict[str, str]:
    layers = {"gpt.decoder.norm": "ln_f"}
    for index in range(layer_count):
        for theirs, ours in _BLOCK_NAMES.items():
            layers[f"gpt.decoder.layers.{index}.{ours}"] = f"h.{index}.{theirs}"
    return {
        "gpt.embeddings.word_embeddings.weight": "wte.weight",
        "gpt.embeddings.position_embeddings.weight": "wpe.weight",
        **{f"{a}.{kind}": f"{b}.{kind}" for a, b in layers.items() for kind in ("weight", "bias")},
    }


def _write_weights(folder: Path, model: Pretrained) -> None:
    theirs = their_names(model.architecture["num_layers"])
    readers = dict(gpt_weights.to_arrays(model.weights, QKV.BY_KIND))
    shards: dict[int, list[str]] = {}
    total = 0
    for name, shape in model.weights.shapes.items():
        shards.setdefault(total // SHARD_VALUES, []).append(name)
        total += int(np.prod(shape))
    places: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = f"model{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.safetensors"
        arrays = {f"transformer.{theirs[name]}": readers[name]() for name in names if name != SCORE}
        if SCORE in names:
            arrays[SCORE] = np.ascontiguousarray(readers[SCORE]().T)
        save_arrays(arrays, folder / file, {"format": "pt"})
        places |= dict.fromkeys(arrays, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": 4 * total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
