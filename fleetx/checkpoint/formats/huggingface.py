"""Writes config.json and safetensors as transformers does. pretrained.py reads such folders."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import config_json, foreign
from fleetx.checkpoint.formats.arrays import SAFETENSORS_TYPES
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.number_types import number_type
from fleetx.checkpoint.source import Pretrained, require_range
from fleetx.common.errors import InputError
from fleetx.common.files import naming
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.spec.transformer import TransformerSpec

WEIGHTS = "model.safetensors"
DTYPES = ("float32", "float16", "bfloat16")
SHARD_BYTES = 1 << 32
_FLOAT32 = np.dtype("float32")


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    spec = model.spec
    if spec.family.heads_divide_width and spec.hidden_size % spec.num_attention_heads:
        yield (
            f"transformers 5 does not load a {spec.family.title} whose {spec.num_attention_heads} "
            f"heads do not divide its width of {spec.hidden_size}, though it does load such a "
            "Mistral"
        )
    if spec.sliding_rope_theta and spec.rope_scaling and spec.rope_scaling.truncate is False:
        yield f"transformers 5 ignores truncate in the rope_scaling of {spec.family.title}"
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
    arrays = foreign.to_arrays(model, family.naming) | _empty_shared(model.spec)
    _write_weights(folder, arrays, number_type(dtype), _kept_in_float32(model.spec))
    write_tokenizer(folder, tokenizer, "hf", family.model_type)


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None, form: str, model_type: str) -> None:
    for name, content in tokenizer.exported(form, model_type).items() if tokenizer else ():
        (folder / name).write_bytes(content)


def _empty_shared(spec: TransformerSpec) -> dict[str, Unread]:
    """transformers would report these as missing."""
    if not (spec.family.stores_empty_shared and spec.moe) or spec.moe.num_shared_experts:
        return {}
    with_one = replace(spec, moe=replace(spec.moe, num_shared_experts=1))
    arrays = {}
    for name, (part, *_) in foreign.parts_by_array(with_one, spec.family.naming).items():
        if ".shared." in part.shard.name:
            shape = (0, spec.hidden_size) if "linear1" in part.shard.name else (spec.hidden_size, 0)
            arrays[name] = Unread(shape, list)
    return arrays


def _kept_in_float32(spec: TransformerSpec) -> set[str]:
    """A router with a selection bias, as in transformers. Rounding would change its choices."""
    names = set()
    for tensors in map(spec.block_tensors, range(spec.num_layers)):
        if "selection_bias" in tensors:
            names |= {tensors["selection_bias"].name, tensors["router"].name}
    by_array = foreign.parts_by_array(spec, spec.family.naming) if names else {}
    return {array for array, parts in by_array.items() if parts[0].shard.name in names}


def _write_weights(
    folder: Path, arrays: Mapping[str, Unread], dtype: np.dtype, exact: Collection[str]
) -> None:
    shards: dict[int, dict[str, Unread]] = {}
    total = 0
    for name, array in arrays.items():
        shards.setdefault(total // SHARD_BYTES, {})[name] = array
        total += (_FLOAT32 if name in exact else dtype).itemsize * math.prod(array.shape)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        write_safetensors(folder / file, shard, dtype, exact)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2))


def write_safetensors(
    path: Path, arrays: Mapping[str, Unread], dtype: np.dtype, exact: Collection[str] = ()
) -> None:
    """A piece at a time, since the library's writer needs all tensors in memory.

    Those in `exact` stay float32. They come first, so that each is aligned.
    """
    types = {x: _FLOAT32 for x in arrays if x in exact}
    types |= {x: dtype for x in arrays if x not in exact}
    codes = {name: code for code, name in SAFETENSORS_TYPES.items()}
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, own in types.items():
        shape = arrays[name].shape
        start, end = end, end + own.itemsize * math.prod(shape)
        entries[name] = {"dtype": codes[own.name], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with naming(path), path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, own in types.items():
            for values in arrays[name].pieces():
                require_range(name, values, own.name)
                file.write(values.astype(own, copy=False).view(np.uint8).data)
