"""LoRA adapters in the folders of Hugging Face's peft library."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint.formats import config_json, foreign, huggingface, paddlenlp
from fleetx.checkpoint.formats.arrays import (
    Array,
    Index,
    read_floats,
    safetensors_arrays,
    weight_files,
)
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.huggingface import write_safetensors, write_tokenizer
from fleetx.checkpoint.formats.peft_config import AdapterConfig, read_adapter_config
from fleetx.checkpoint.source import Computed, Pretrained, TensorSource
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hub import find_file, lacks_file, use_revision
from fleetx.common.text import read_json_object
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import HEAD, SCORE, WORDS, TransformerSpec

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save)(?=\.)")

Open = Callable[[str], Pretrained]
Resize = Callable[[Pretrained, int], Pretrained]


def read(location: str, open_base: Open, open_beside: Open, resize: Resize) -> Pretrained:
    """The base with the update added. `open_beside` reads a folder without its adapter."""
    config = read_adapter_config(path := find_file(location, CONFIG))
    file, named = find_file(location, WEIGHTS), _base_location(path.parent, config) or location
    has_config = not lacks_file(location, "config.json")
    is_own_base = has_config and Path(named).resolve() == Path(location).expanduser().resolve()
    base = open_beside(location) if is_own_base else _open_base(path, named, config, open_base)
    arrays = _arrays(file, base.spec, config)
    if tables := [arrays[x] for x in (_words_of(base.spec), HEAD) if x in arrays]:
        base = resize(base, tables[0].shape[0])
    classes = arrays[SCORE].shape[0] if SCORE in arrays else base.classes
    if base.spec.tie_word_embeddings and not classes:
        base, arrays = _tied_as_in_peft(file, base, arrays, config)
    spec = replace(base.spec, num_classes=classes or None)
    weights = _Adapted(location, base.weights, spec, arrays, config)
    has_weights = any(Path(location).expanduser().glob("model*.safetensors"))
    if has_config and has_weights and not is_own_base:
        _require_same_base(open_beside(location), base, weights.changed)
    return replace(
        base,
        weights=weights,
        tokenizer=tokenizer_beside(location) or base.tokenizer,
        labels=base.labels if classes == base.classes else (),
        files=(*base.files, path, file),
        adapter=None,
    )


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    if not (adapter := model.adapter):
        return
    if not (base := _as_transformers_loads(adapter.base)):
        yield (
            f"peft cannot load the base {adapter.base}, so you would have to convert that with "
            "--to hf and load the adapter onto the result"
        )
    else:
        theirs, ours = base.model_keys(), model.spec.model_keys()
        if WORDS in adapter.replaced or model.spec.vocab_size < base.vocab_size:
            del ours["vocab_size"]
        del ours["max_position_embeddings"]  # it limits the length, and changes no result
        for key, value in ours.items():
            if value != theirs[key]:
                yield f"peft would use the base's {key} of {theirs[key]}, not the run's {value}"
    yield from huggingface.differences(model, tokenizer)


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    if not (adapter := model.adapter):
        raise InputError(f"{model.weights.location} is no LoRA run, so it has no adapter; use hf")
    experts = (name for name, x in model.spec.tensors().items() if x.expert is not None)
    if any(name in adapter.factors for name in experts):
        raise InputError(
            "the adapter updates experts, which fleetx does not write for peft; convert it to hf, "
            "or train with Model.lora.targets set to [qkv_proj, out_proj]"
        )
    spec, naming = replace(model.spec, num_classes=model.classes or None), model.spec.family.naming
    arrays: dict[str, Unread] = {}
    by_array = foreign.parts_by_array(spec, naming)
    for name, parts in by_array.items():
        if (tensor := parts[0].shard.name) in adapter.factors:
            a, b = adapter.factors[tensor]()
            columns = [b[(slice(None), *x.shard.slices[1:])].reshape(len(b), -1) for x in parts]
            for key, factor in zip(_factors_of(name), (a, np.concatenate(columns, 1)), strict=True):
                arrays[key] = Unread(factor.T.shape, partial(np.ascontiguousarray, factor.T))
    modules = sorted({name.partition(".lora_")[0].split(".", 3)[3] for name in arrays})
    whole = foreign.to_arrays(model, naming)
    arrays |= {x: whole[x] for x in whole if by_array[x][0].shard.name in adapter.replaced}
    if WORDS in adapter.replaced:
        if spec.tie_word_embeddings and not model.classes:
            arrays[HEAD] = whole[naming.prefix + _words_of(spec)]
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
    write_tokenizer(folder, tokenizer, "hf", spec.family.model_type)


def _as_transformers_loads(location: str) -> TransformerSpec | None:
    """None for another format, and for an adapter, whose place the new one would take."""
    try:
        spec = config_json.read_spec(location, read_json_object(find_file(location, "config.json")))
        names = safetensors_arrays(weight_files(location, huggingface.WEIGHTS)[0])
    except InputError:
        return None
    is_plain = lacks_file(location, CONFIG) and not paddlenlp.has_its_names(spec, names)
    return spec if is_plain else None


def _base_location(folder: Path, config: AdapterConfig) -> str | None:
    if not (name := config.base_model_name_or_path):
        return None
    beside = (x / name for x in (folder, folder.parent) if (x / name).exists())
    return name if Path(name).exists() else str(next(beside, name))


def _open_base(path: Path, location: str, config: AdapterConfig, open_base: Open) -> Pretrained:
    try:
        use_revision(location, config.revision)
        return open_base(location)
    except InputError as error:
        own = ", or set it to null if the model beside it is the base"
        raise InputError(
            f"the base of the adapter cannot be read: {error}; correct base_model_name_or_path in "
            f"{path}{own if path.with_name('config.json').exists() else ''}"
        ) from None


def _require_same_base(beside: Pretrained, base: Pretrained, changed: set[str]) -> None:
    """transformers adds a folder's adapter to the weights beside it, and peft to the named base.

    The latter is right both beside a copy of the base and beside the merged model.
    """
    for name, shape in beside.weights.shapes.items():
        if name in changed or name not in base.weights.shapes:
            continue
        own, other = (x.weights.read(Shard.whole(name, shape)) for x in (beside, base))
        # One of them may have been rounded to 16 bits.
        if shape != base.weights.shapes[name] or not np.allclose(own, other, rtol=2**-7, atol=1e-6):
            raise InputError(
                f"{beside.weights.location} holds an adapter of {base.weights.location}, and also "
                f"another model. To adapt that one, set base_model_name_or_path in {CONFIG} to "
                "null; to use either alone, move the adapter to a folder of its own"
            )


def _arrays(file: Path, spec: TransformerSpec, config: AdapterConfig) -> dict[str, Array]:
    """By the names that the base has for them, without its prefix."""
    arrays = {}
    for key, array in safetensors_arrays(file).items():
        name = _WRAPPERS.sub("", key.removeprefix(_PREFIX))
        module, is_factor, _ = name.partition(".lora_")
        if is_factor and not config.adapts(module):
            raise InputError(f"{file} holds an update of {module}, which {CONFIG} does not target")
        if ".original_module." not in name:
            arrays[name.removeprefix(spec.family.naming.prefix)] = array
    return arrays


def _tied_as_in_peft(
    file: Path, base: Pretrained, arrays: dict[str, Array], config: AdapterConfig
) -> tuple[Pretrained, dict[str, Array]]:
    """The embedding and the head share one weight, until either has a copy or an update."""
    words = _words_of(base.spec)
    sharing = [x for x in (words, HEAD) if not config.copies(_module_of(base.spec, x))]
    shared = [arrays[name] for name in sharing if name in arrays]
    if len(shared) > 1 and not foreign.are_equal(*shared):
        raise InputError(f"{file}: {HEAD} differs from the embedding, to which it is tied")
    arrays = arrays | (dict.fromkeys(sharing, shared[0]) if shared else {})
    if len(sharing) == 2 and _factors_of(HEAD)[0] not in arrays:
        return base, {name: array for name, array in arrays.items() if name != HEAD}
    spec, source = replace(base.spec, tie_word_embeddings=False), base.weights

    def read(shard: Shard) -> np.ndarray:
        return source.read(shard.renamed(WORDS) if shard.name == HEAD else shard)

    untied = Computed(source.location, source.shapes | {HEAD: source.shapes[WORDS]}, read)
    return replace(base, spec=spec, weights=untied), arrays


def _module_of(spec: TransformerSpec, array: str) -> str:
    prefix = "" if array in (HEAD, SCORE) else spec.family.naming.prefix
    return prefix + array.removesuffix(".weight")


def _factors_of(array: str) -> list[str]:
    return [array.replace(".weight", f".lora_{key}.weight") for key in "AB"]


def _words_of(spec: TransformerSpec) -> str:
    return f"{spec.family.naming.layers['words']}.weight"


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
        config: AdapterConfig,
    ) -> None:
        self.location, self._base, naming = location, base, spec.family.naming
        unused, updates, parts = dict(arrays), dict[str, Array](), list(foreign.parts(spec, naming))
        whole = {x.array: arrays[x.array] for x in parts if x.array in arrays}
        for name, last in {part.array: part for part in parts}.items():
            unused.pop(name, None)
            keys = _factors_of(name)
            if last.inputs and name.endswith(".weight") and all(key in unused for key in keys):
                a, b = (read_floats(unused.pop(key), (slice(None),)) for key in keys)
                if a.ndim != 2 or b.ndim != 2 or b.shape[1] != len(a) or not len(a):
                    raise InputError(f"{location}: {keys[0]} and its lora_B do not fit together")
                scale = config.scale(_module_of(spec, name), len(a))
                is_transposed = last.is_transposed or name == HEAD
                updates[name] = _Update(a, b, scale, is_transposed)
            for array in filter(None, (whole.get(name), updates.get(name))):
                foreign.require_shape(location, name, array, last.array_shape)
        if unused:
            raise InputError(f"{location} holds {min(unused)}, which fleetx cannot add to its base")
        self._parts = [(x, whole.get(x.array), updates.get(x.array)) for x in parts]
        self._parts = [entry for entry in self._parts if any(entry[1:])]
        self.changed = {part.shard.name for part, *_ in self._parts}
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
