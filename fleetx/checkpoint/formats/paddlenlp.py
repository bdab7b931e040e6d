"""A GPT as PaddleNLP saves it: config.json, and pickled or safetensors weights."""

import json
from pathlib import Path
from typing import Any

from fleetx.checkpoint.formats import foreign, pdparams
from fleetx.checkpoint.formats.arrays import Array, safetensors_arrays, weight_files
from fleetx.checkpoint.formats.foreign import HEAD, QKV
from fleetx.checkpoint.formats.pickles import read_pickled_arrays, write_pickled_arrays
from fleetx.checkpoint.source import Pretrained
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.spec.transformer import WORDS

MODEL_TYPE = "gpt"
_WEIGHTS = "model_state.pdparams"
# Our key: theirs and its default.
_SIZES: dict[str, tuple[str, int | None]] = {
    "vocab_size": ("vocab_size", 50304),
    "hidden_size": ("hidden_size", 768),
    "num_layers": ("num_hidden_layers", 12),
    "num_attention_heads": ("num_attention_heads", 12),
    "ffn_hidden_size": ("intermediate_size", 3072),
    "max_position_embeddings": ("max_position_embeddings", 512),
}
_REQUIRED: dict[str, list[Any]] = {
    "model_type": [MODEL_TYPE],
    "hidden_activation": ["gelu"],
    "normalize_before": [True],
}


def read(location: str, config_path: Path, config: dict[str, Any]) -> Pretrained:
    spec = foreign.read_spec(config_path, config, _SIZES, _REQUIRED)
    arrays: dict[str, Array] = {}
    files = weight_files(location, _WEIGHTS, "model.safetensors")
    for path in files:
        read_file = safetensors_arrays if path.suffix == ".safetensors" else read_pickled_arrays
        for name, array in read_file(path).items():
            arrays[pdparams.our_name(name).replace("lm_head.decoder_weight", HEAD)] = array
    qkv, tokenizer = foreign.paddle_qkv(arrays), tokenizer_beside(location)
    labels = foreign.read_labels(config, arrays)
    return foreign.from_arrays(
        location,
        arrays,
        spec,
        qkv,
        tokenizer=tokenizer,
        labels=labels,
        files=(config_path, *files),
    )


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    folder.mkdir()
    fused = model.fused is not False
    config = {key: allowed[0] for key, allowed in _REQUIRED.items()}
    config |= {theirs: getattr(model.spec, ours) for ours, (theirs, _) in _SIZES.items()}
    config |= {"architectures": ["GPTForCausalLM"], "dtype": "float32", "fuse_attention_qkv": fused}
    if tokenizer:
        config |= {f"{kind}_token_id": tokenizer.end_of_text for kind in ("bos", "eos", "pad")}
    classifier = foreign.classifier_config(model, "GPTForSequenceClassification")
    (folder / "config.json").write_text(json.dumps(config | classifier, indent=2))
    readers = dict(foreign.to_arrays(model, QKV.BY_HEAD if fused else QKV.UNFUSED))
    head = {} if classifier else {HEAD: readers[WORDS]}
    write_pickled_arrays(folder / _WEIGHTS, (readers | head).items())
    for name, content in tokenizer.exported("paddlenlp").items() if tokenizer else ():
        (folder / name).write_bytes(content)
