"""Writes config.json and safetensors as transformers does. pretrained.py reads such folders."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import config_json, foreign, towers
from fleetx.checkpoint.formats.arrays import SAFETENSORS_TYPES
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.number_types import number_type
from fleetx.checkpoint.safetensors_file import WEIGHTS, Stored, write_file
from fleetx.checkpoint.source import Pretrained, require_range
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.library import SETTINGS
from fleetx.spec.transformer import TransformerSpec

DTYPES = ("float32", "float16", "bfloat16")
SHARD_BYTES = 1 << 32
_CODES = {name: code for code, name in SAFETENSORS_TYPES.items()}


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    spec = model.spec
    if spec.family.heads_divide_width and spec.hidden_size % spec.num_attention_heads:
        yield (
            f"transformers 5 does not load a {spec.family.title} whose {spec.num_attention_heads} "
            f"heads do not divide its width of {spec.hidden_size}; it does load such a Mistral"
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
        whole = spec.family.multimodal if model.towers else None
        yield from tokenizer.export_differences("hf", (whole or spec.family).model_type)


def model_differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    """With those that an adapter does not have."""
    yield from differences(model, tokenizer)
    if model.towers:
        yield from towers.differences(model, tokenizer)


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
    naming = family.naming.in_transformers() if family.naming.stacks_experts else family.naming
    arrays = foreign.to_arrays(model, naming) | _empty_shared(model.spec)
    tensors = encoded(arrays, dtype, _kept_in_float32(model.spec))
    if model.towers:
        original = towers.Original.of(model)
        config = original.config_with(config)
        tensors = {original.text_name(name): x for name, x in tensors.items()}
        tensors |= encoded(original.tensors(), dtype)
        for name, content in original.processor(tokenizer).items():
            (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_shards(folder, tensors)
    write_tokenizer(folder, tokenizer, "hf", model.spec)


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer | None, form: str, spec: TransformerSpec
) -> None:
    files = tokenizer.exported(form, spec.family.model_type) if tokenizer else {}
    settings = json.loads(files.get(SETTINGS, "{}"))
    # With the base's length, a stretched model's tokenizer would truncate its texts.
    if spec.rope_scaling and (settings.get("model_max_length") or math.inf) < spec.context_length:
        settings["model_max_length"] = spec.context_length
        files[SETTINGS] = json.dumps(settings, indent=2).encode()
    for name, content in files.items():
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
    """What is published so, and a router with a selection bias, whose choices would change."""
    names, naming = set(), spec.family.naming
    for tensors in map(spec.block_tensors, range(spec.num_layers)):
        keys = ("selection_bias", "router") if "selection_bias" in tensors else ()
        names |= {tensors[key].name for key in (*keys, *naming.exact) if key in tensors}
    by_array = foreign.parts_by_array(spec, naming) if names else {}
    return {array for array, parts in by_array.items() if parts[0].shard.name in names}


def encoded(
    arrays: Mapping[str, Unread | Stored], dtype: str, exact: Collection[str] = ()
) -> dict[str, Stored]:
    """Those in `exact` stay float32."""

    def pieces(name: str, array: Unread, own: str) -> Iterator[memoryview]:
        for values in array.pieces():
            require_range(name, values, own)
            yield values.astype(number_type(own), order="C", copy=False).view(np.uint8).data

    def stored(name: str, array: Unread) -> Stored:
        own = "float32" if name in exact else dtype
        return Stored(array.shape, _CODES[own], partial(pieces, name, array, own))

    return {name: x if isinstance(x, Stored) else stored(name, x) for name, x in arrays.items()}


def _write_shards(folder: Path, tensors: Mapping[str, Stored]) -> None:
    shards: dict[int, dict[str, Stored]] = {}
    total = 0
    for name, tensor in tensors.items():
        shards.setdefault(total // SHARD_BYTES, {})[name] = tensor
        total += tensor.size
    places: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        write_file(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2))
