"""A model as transformers saves it: config.json and safetensors, in one file or several."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint.formats import foreign
from fleetx.checkpoint.formats.arrays import Array, read_floats, safetensors_arrays, weight_files
from fleetx.checkpoint.formats.foreign import QKV
from fleetx.checkpoint.source import Pretrained
from fleetx.checkpoint.writer import save_arrays
from fleetx.common.errors import InputError
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.spec.families import FAMILIES, GPT2
from fleetx.spec.transformer import SCORE, TransformerSpec

SHARD_VALUES = 1 << 29  # 2 GiB, which is what writing holds in memory


def read(location: str, config_path: Path, config: dict[str, Any]) -> Pretrained:
    model_type = config.get("model_type", GPT2.model_type)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{config_path}: model_type {model_type!r} is not supported; the supported types are "
            + ", ".join(FAMILIES)
        )
    family = FAMILIES[model_type]
    spec = foreign.read_spec(config_path, config, family.sizes, family.fixed, family)
    theirs = their_names(spec)
    ours = {their: our for our, their in theirs.items()}
    arrays: dict[str, Array] = {}
    files = weight_files(location, "model.safetensors")
    for path in files:
        for key, array in safetensors_arrays(path).items():
            if not re.fullmatch(family.ignored, name := key.removeprefix(family.prefix)):
                arrays[ours.get(name, name)] = array
    if SCORE in arrays and len(arrays[SCORE].shape) == 2:  # the one weight that is [out, in]
        arrays[SCORE] = read_floats(arrays[SCORE], (slice(None), slice(None))).T
    return foreign.from_arrays(
        location,
        arrays,
        spec,
        QKV.BY_KIND,
        lambda name: theirs.get(name, name),
        tokenizer=tokenizer_beside(location),
        labels=foreign.read_labels(config, arrays),
        files=(config_path, *files),
    )


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None) -> None:
    folder.mkdir()
    family = model.spec.family
    config: dict[str, Any] = {"model_type": family.model_type}
    config |= {key: allowed[0] for key, allowed in family.fixed.items()}
    config |= {theirs: getattr(model.spec, ours) for ours, (theirs, _) in family.sizes.items()}
    end = tokenizer.end_of_text if tokenizer else None
    config |= {
        "architectures": [family.language_model_class],
        "bos_token_id": end,
        "eos_token_id": end,
    }
    if classifier := foreign.classifier_config(model, family.classifier_class):
        config |= classifier | {"pad_token_id": end}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, model)
    for name, content in tokenizer.exported("hf").items() if tokenizer else ():
        (folder / name).write_bytes(content)


def their_names(spec: TransformerSpec) -> dict[str, str]:
    """For each of our tensors, without the family's prefix."""
    blocks = [(index, spec.block_tensors(index)) for index in range(spec.num_layers)]
    return {
        tensor.name: spec.family.layers[key].format(index) + tensor.name[len(weight.layer_name) :]
        for index, tensors in [(0, spec.embedding_tensors()), *blocks, (0, spec.head_tensors())]
        for key, weight in tensors.items()
        for tensor in weight.with_companions()
    }


def _write_weights(folder: Path, model: Pretrained) -> None:
    theirs, prefix = their_names(model.spec), model.spec.family.prefix
    readers = dict(foreign.to_arrays(model, QKV.BY_KIND))
    shards: dict[int, list[str]] = {}
    total = 0
    for name, shape in model.weights.shapes.items():
        shards.setdefault(total // SHARD_VALUES, []).append(name)
        total += int(np.prod(shape))
    places: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = f"model{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.safetensors"
        arrays = {prefix + theirs[name]: readers[name]() for name in names if name != SCORE}
        if SCORE in names:
            arrays[SCORE] = np.ascontiguousarray(readers[SCORE]().T)
        save_arrays(arrays, folder / file, {"format": "pt"})
        places |= dict.fromkeys(arrays, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": 4 * total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
