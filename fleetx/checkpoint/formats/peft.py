"""LoRA adapters in the folders of Hugging Face's peft library."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from fleetx.checkpoint.formats import foreign, huggingface
from fleetx.checkpoint.formats.arrays import Array, Index, read_floats, safetensors_arrays
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.huggingface import write_safetensors, write_tokenizer
from fleetx.checkpoint.source import Pretrained, TensorSource
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hub import find_file, lacks_file, use_revision
from fleetx.common.text import read_json_object
from fleetx.common.versioned import validated
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import HEAD, SCORE, WORDS, TransformerSpec

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# With these, the update is not a plain B A, or the base was changed as the adapter was made.
_REFUSED = (
    *(
        "use_dora",
        "use_qalora",
        "use_bdlora",
        "lora_bias",
        "target_parameters",
        "layer_replication",
    ),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "loftq_config"),
)

Resize = Callable[[Pretrained, int], Pretrained]


class _Config(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    base_model_name_or_path: str
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        patterns = ((key.pattern, alpha) for key, alpha in (self.alpha_pattern or {}).items())
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read(location: str, open_base: Callable[[str], Pretrained], resize: Resize) -> Pretrained:
    """The base with the update added."""
    path = find_file(location, CONFIG)
    config = validated(_Config, given := read_json_object(path), path)
    option = next((name for name in _REFUSED if given.get(name)), None)
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        option = f"init_lora_weights {config.init_lora_weights}, which changes the base,"
    if option:
        raise InputError(f"{path}: {option} is not supported; merge the adapter in peft instead")
    file = find_file(location, WEIGHTS)
    base = _open_base(path.parent, config, open_base)
    naming, stored = base.spec.family.naming, safetensors_arrays(file).items()
    arrays = {
        name.removeprefix(_PREFIX).removeprefix(naming.prefix).replace(".base_layer", ""): array
        for name, array in stored
    }
    if (words := arrays.get(_array_of(base.spec, WORDS))) is not None:
        base = resize(base, words.shape[0])
    head = arrays.pop(HEAD, None) if base.spec.tie_word_embeddings else None
    if head and not (words and foreign.looks_equal(head, words)):
        raise InputError(f"{file}: {HEAD} differs from the embedding, to which it is tied")
    spec = replace(base.spec, num_classes=arrays[SCORE].shape[0] if SCORE in arrays else None)
    weights = _Adapted(location, base.weights, spec, arrays, config)
    return replace(
        base,
        weights=weights,
        tokenizer=tokenizer_beside(location) or base.tokenizer,
        files=(*base.files, path, file),
        adapter=None,
    )


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    if model.adapter and lacks_file(model.adapter.base, "config.json"):
        yield f"peft cannot load the base {model.adapter.base}; convert that with --to hf"
    yield from huggingface.differences(model, tokenizer)


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    if not (adapter := model.adapter):
        raise InputError(f"{model.weights.location} is no LoRA run, so it has no adapter; use hf")
    if any(
        x.expert is not None and name in adapter.factors for name, x in model.spec.tensors().items()
    ):
        raise InputError(
            "the adapter updates experts, which fleetx does not write for peft; convert it to hf, "
            "or train with Model.lora.targets set to [qkv_proj, out_proj]"
        )
    spec, naming = replace(model.spec, num_classes=model.classes or None), model.spec.family.naming
    arrays: dict[str, Unread] = {}
    for name, parts in foreign.parts_by_array(spec, naming).items():
        if (tensor := parts[0].shard.name) in adapter.factors:
            a, b = adapter.factors[tensor]()
            columns = [b[(slice(None), *x.shard.slices[1:])].reshape(len(b), -1) for x in parts]
            for key, factor in (("A", a), ("B", np.concatenate(columns, 1))):
                read = partial(np.ascontiguousarray, factor.T)
                arrays[name.replace(".weight", f".lora_{key}.weight")] = Unread(
                    factor.T.shape, read
                )
    modules = sorted({name.partition(".lora_")[0].split(".", 3)[3] for name in arrays})
    whole = foreign.to_arrays(model, naming)
    arrays |= {x: whole[x] for x in _whole_names(spec, adapter.replaced)}
    if WORDS in adapter.replaced:
        if spec.tie_word_embeddings and not model.classes:
            arrays[HEAD] = whole[naming.prefix + _array_of(spec, WORDS)]
        log.info(
            f"the adapter has its own embeddings: resize the base's to {spec.vocab_size:,} tokens "
            "before peft loads it"
        )
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.classes else "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": modules,
        "modules_to_save": ["score"] if model.classes else None,
        "bias": "none",
        "fan_in_fan_out": "out_proj" not in naming.transposed,
    }
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    prefixed = {_PREFIX + name: array for name, array in arrays.items()}
    write_safetensors(folder / WEIGHTS, prefixed, np.dtype(dtype))
    write_tokenizer(folder, tokenizer, spec.family.model_type)


def _open_base(folder: Path, config: _Config, open_base: Callable[[str], Pretrained]) -> Pretrained:
    name = config.base_model_name_or_path
    beside = (x / name for x in (folder, folder.parent) if (x / name).exists())
    location = name if Path(name).exists() else str(next(beside, name))
    try:
        use_revision(location, config.revision)
        return open_base(location)
    except InputError as error:
        raise InputError(
            f"the base of the adapter cannot be read: {error}; correct base_model_name_or_path in "
            f"{folder / CONFIG}"
        ) from None


def _array_of(spec: TransformerSpec, tensor: str) -> str:
    return next(x.array for x in foreign.parts(spec, spec.family.naming) if x.shard.name == tensor)


def _whole_names(spec: TransformerSpec, tensors: frozenset[str]) -> list[str]:
    by_array = foreign.parts_by_array(spec, spec.family.naming).items()
    return [name for name, parts in by_array if parts[0].shard.name in tensors]


class _Update:
    """scale x B A, in the layout of the array that it is added to."""

    dtype = "float32"
    _left: np.ndarray
    _right: np.ndarray

    def __init__(self, a: np.ndarray, b: np.ndarray, scale: float, is_transposed: bool) -> None:
        self._left, self._right = (b * scale, a) if is_transposed else (a.T, b.T * scale)
        self.shape = len(self._left), self._right.shape[1]

    def __getitem__(self, index: Index) -> np.ndarray:
        return self._left[index[0]] @ self._right[:, index[1]]


class _Adapted:
    def __init__(
        self,
        location: str,
        base: TensorSource,
        spec: TransformerSpec,
        arrays: Mapping[str, Array],
        config: _Config,
    ) -> None:
        self.location, self._base, naming = location, base, spec.family.naming
        unused, updates, parts = dict(arrays), dict[str, Array](), list(foreign.parts(spec, naming))
        whole = {x.array: arrays[x.array] for x in parts if x.array in arrays}
        for name, last in {part.array: part for part in parts}.items():
            unused.pop(name, None)
            keys = [name.replace(".weight", f".lora_{key}.weight") for key in "AB"]
            if last.inputs and name.endswith(".weight") and all(key in unused for key in keys):
                a, b = (read_floats(unused.pop(key), (slice(None),)) for key in keys)
                if a.ndim != 2 or b.ndim != 2 or b.shape[1] != len(a) or not len(a):
                    raise InputError(f"{location}: {keys[0]} and its lora_B do not fit together")
                scale = config.scale(naming.prefix + name.removesuffix(".weight"), len(a))
                is_transposed = last.is_transposed or name == HEAD
                updates[name] = _Update(a, b, scale, is_transposed)
            for array in filter(None, (whole.get(name), updates.get(name))):
                foreign.require_shape(location, name, array, last.array_shape)
        if unused:
            raise InputError(f"{location} holds {min(unused)}, which fleetx cannot add to its base")
        self._parts = [(x, whole.get(x.array), updates.get(x.array)) for x in parts]
        self._parts = [entry for entry in self._parts if any(entry[1:])]
        self.shapes = base.shapes | {x.shard.name: x.shard.global_shape for x, *_ in self._parts}

    def read(self, shard: Shard) -> np.ndarray:
        is_known = self._base.shapes.get(shard.name) == shard.global_shape
        values = np.array(self._base.read(shard)) if is_known else np.zeros(shard.shape, np.float32)
        for part, whole, update in self._parts:
            if part.shard.name == shard.name and (own := part.shard.overlap(shard)).size:
                if whole:
                    values[own.within(shard)] = part.read(whole, own)
                if update:
                    values[own.within(shard)] += part.read(update, own)
        return values
