"""Writes config.json and safetensors as transformers does. pretrained.py reads such folders."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import config_json, foreign
from fleetx.checkpoint.formats.arrays import SAFETENSORS_TYPES
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.source import Pretrained, require_range
from fleetx.common.errors import InputError
from fleetx.common.files import naming
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.families import LLAMA

WEIGHTS = "model.safetensors"
DTYPES = ("float32", "float16", "bfloat16")
SHARD_BYTES = 1 << 32


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    spec = model.spec
    if spec.family is LLAMA and spec.hidden_size % spec.num_attention_heads:
        yield (
            f"transformers 5 does not load a Llama whose {spec.num_attention_heads} heads do not "
            f"divide its width of {spec.hidden_size}, though it does load such a Mistral"
        )
    pad = tokenizer and tokenizer.special_ids().get("pad_token_id")
    if model.classes and tokenizer and pad in tokenizer.suffix[-1:]:
        yield (
            f"the tokenizer {tokenizer.name} ends each text with its pad token, so transformers "
            "would classify by the token before that one"
        )
    if tokenizer:
        yield from tokenizer.export_differences("hf", model.spec.family.model_type)


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    family = model.spec.family
    if model.spec.moe and not family.moe:
        raise InputError(f"transformers has no {family.title} with experts; convert it to fleetx")
    if model.classes and not family.classifier_class:
        raise InputError(f"transformers has no {family.title} classifier; convert it to fleetx")
    folder.mkdir()
    config = config_json.architecture_config(model.spec) | {"torch_dtype": dtype}
    config |= config_json.regularization_config(model, family.regularization)
    config |= config_json.head_config(model, tokenizer, family.classifier_class)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, foreign.to_arrays(model, family.naming), np.dtype(dtype))
    write_tokenizer(folder, tokenizer, "hf", family.model_type)


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None, form: str, model_type: str) -> None:
    for name, content in tokenizer.exported(form, model_type).items() if tokenizer else ():
        (folder / name).write_bytes(content)


def _write_weights(folder: Path, arrays: Mapping[str, Unread], dtype: np.dtype) -> None:
    shards: dict[int, dict[str, Unread]] = {}
    total = 0
    for name, array in arrays.items():
        shards.setdefault(total // SHARD_BYTES, {})[name] = array
        total += dtype.itemsize * math.prod(array.shape)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        write_safetensors(folder / file, shard, dtype)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors(path: Path, arrays: Mapping[str, Unread], dtype: np.dtype) -> None:
    """One tensor at a time. The library's writer needs them all in memory."""
    code = next(code for code, name in SAFETENSORS_TYPES.items() if name == dtype.name)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, _) in arrays.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with naming(path), path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, array in arrays.items():
            values = array.read()
            require_range(name, values, dtype.name)
            file.write(values.astype(dtype, copy=False).view(np.uint8).data)
