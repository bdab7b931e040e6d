"""LoRA adapters in the folders of Hugging Face's peft library."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.checkpoint import safetensors_file
from fleetx.checkpoint.bases import fingerprint_of
from fleetx.checkpoint.formats import (
    config_json,
    foreign,
    huggingface,
    paddlenlp,
    peft_config,
    peft_tensors,
)
from fleetx.checkpoint.formats.arrays import safetensors_arrays, weight_files
from fleetx.checkpoint.formats.foreign import Part
from fleetx.checkpoint.formats.huggingface import encoded, write_tokenizer
from fleetx.checkpoint.formats.peft_config import AdapterConfig, read_adapter_config
from fleetx.checkpoint.formats.peft_tensors import Changes
from fleetx.checkpoint.formats.unused import Unused
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.files import cache_folder, describe_file
from fleetx.common.hub import find_file, lacks_file, use_revision, without_choice
from fleetx.common.text import read_json_object
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.loading import tokenizer_beside
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import Json
from fleetx.spec.transformer import HEAD, SCORE, WORDS, TransformerSpec

CONFIG, WEIGHTS = peft_config.CONFIG, "adapter_model.safetensors"
_BASE = "fleetx_base"  # in the metadata of the weights: the fingerprint of a base without a name

Open = Callable[[str], Pretrained]
Resize = Callable[[Pretrained, int], Pretrained]


def read(location: str, open_base: Open, open_beside: Open, resize: Resize) -> Pretrained:
    """The base with the update added. `open_beside` reads a folder without its adapter."""
    config = read_adapter_config(path := find_file(location, CONFIG))
    file, has_config = find_file(location, WEIGHTS), not lacks_file(location, "config.json")
    if not (named := _base_location(path.parent, config) or (has_config and location)):
        raise InputError(
            f"{location} does not name its base; set base_model_name_or_path in {path} to the "
            "model that the adapter was trained on"
        )
    is_own_base = has_config and Path(named).resolve() == Path(location).expanduser().resolve()
    base = open_beside(location) if is_own_base else _open_base(path, named, config, open_base)
    if not (config.base_model_name_or_path or is_own_base):  # the cache has named it
        _require_unchanged(base, file)
    changes = peft_tensors.read_changes(file, base.spec, config)
    if tables := [changes.whole[x] for x in (_words_of(base.spec), HEAD) if x in changes.whole]:
        base = resize(base, tables[0].shape[0])
    classes = changes.whole[SCORE].shape[0] if SCORE in changes.whole else base.classes
    if base.spec.tie_word_embeddings and not classes:
        base, changes = _tied_as_in_peft(file, base, changes)
    spec = replace(base.spec, num_classes=classes or None)
    weights = peft_tensors.Adapted(location, base.weights, spec, changes)
    has_weights = any(Path(location).expanduser().glob("model*.safetensors"))
    if has_config and has_weights and not is_own_base:
        _require_same_base(open_beside(location), base, weights.changed)
    return replace(
        base,
        weights=weights,
        tokenizer=tokenizer_beside(location) or base.tokenizer,
        labels=base.labels if classes == base.classes else (),
        files=(*base.files, path, file),
        dtypes=(),  # the sums are no longer of the base's type
        adapter=None,
        unmerged=None,
        weight_type=None,
        left_out=tuple(dict.fromkeys(base.left_out + changes.left_out)),
        towers=None if changes.left_out else base.towers,  # the base's are not the adapted ones
    )


def base_of(folder: Path) -> str | None:
    """None unless the folder holds an adapter of a model that lies elsewhere."""
    if not (path := folder / CONFIG).is_file():
        return None
    named = _base_location(folder, read_adapter_config(path))
    return named if named and Path(named).resolve() != folder.resolve() else None


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    if not (adapter := model.adapter):
        return
    way_out = (
        "so you would have to write the base with --to hf --base, and load the adapter onto it"
    )
    if not (base := _as_transformers_loads(adapter.base)):
        yield f"peft cannot load the base {adapter.base}, {way_out}"
    elif adapter.base_type:
        yield (
            f"the adapter was trained on {adapter.base} rounded to {adapter.base_type}, but peft "
            f"would add it to the unrounded weights, {way_out}"
        )
    else:
        theirs, ours = base.model_keys(), model.spec.model_keys()
        if WORDS in adapter.replaced or model.spec.vocab_size < base.vocab_size:
            del ours["vocab_size"]
        del ours["max_position_embeddings"]  # it limits the length, and changes no result
        for key, value in ours.items():
            if value != theirs[key]:
                yield f"peft would use the base's {key} of {theirs[key]}, not the run's {value}"
    if model.classes and not model.spec.family.classifier_class:
        yield f"transformers has no {model.spec.family.title} classifier for peft to adapt"
    yield from huggingface.differences(model, tokenizer)


def write(folder: Path, model: Pretrained, tokenizer: Tokenizer | None, dtype: str) -> None:
    named = (adapter := model.own_adapter()).on_hub
    spec, family = replace(model.spec, num_classes=model.classes or None), model.spec.family
    base, naming = _config_of(adapter.base), family.naming.in_transformers()
    if family.multimodal and model.towers:
        log.info(
            "the adapter is for the whole model, with its other towers; --towers none writes one "
            "for the text tower alone"
        )
        naming = replace(naming, prefix=family.multimodal.prefix)
    by_array = foreign.parts_by_array(spec, naming)
    updated = {name: x for name, x in by_array.items() if x[0].shard.name in adapter.factors}
    if spec.moe and not family.moe and any(".experts." in name for name in updated):
        raise InputError(f"transformers has no {family.title} with experts; convert it to fleetx")
    arrays = dict(peft_tensors.factor_arrays(adapter, updated))
    whole = foreign.to_arrays(model, naming)
    arrays |= {x: whole[x] for x in whole if by_array[x][0].shard.name in adapter.replaced}
    if WORDS in adapter.replaced:
        if spec.tie_word_embeddings and not model.classes:
            arrays[HEAD] = whole[naming.prefix + _words_of(spec)]
        log.info(
            f"the adapter has its own embeddings: resize the base's to {spec.vocab_size:,} tokens "
            "before peft loads it"
        )
    if base.get("quantization_config"):
        log.info("the base is quantized: dequantize it in transformers before peft adapts it")
    modules, stacks = _targets(updated, is_tower=naming.prefix != family.naming.prefix)
    if stacks and adapter.dropout:
        log.info("peft has no dropout for an adapter on experts, so its lora_dropout is 0")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.classes else "CAUSAL_LM",
        "base_model_name_or_path": named and (adapter.base if adapter.revision else named.name),
        "revision": named and named.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": 0.0 if stacks else adapter.dropout,
        "target_modules": modules,
        **({"target_parameters": stacks} if stacks else {}),  # older peft lacks the key
        "modules_to_save": ["score"] if model.classes else None,
        "bias": "none",
        "fan_in_fan_out": "out_proj" not in naming.transposed,
    }
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    prefixed = {peft_tensors.PREFIX + name: array for name, array in arrays.items()}
    notes = {} if named else {_BASE: adapter.fingerprint}
    safetensors_file.write_file(folder / WEIGHTS, encoded(prefixed, dtype), **notes)
    write_tokenizer(folder, tokenizer, "hf", model.spec)
    if not named:
        _note_of_base(folder).write_bytes(os.fsencode(Path(adapter.base).expanduser().resolve()))
        log.info(
            f"{CONFIG} does not name the base, since its path is private; outside fleetx on this "
            "machine, load the base first, or set base_model_name_or_path"
        )


def _note_of_base(folder: Path) -> Path:
    """The cache remembers the local base of an exported adapter."""
    weights = describe_file(folder / WEIGHTS)
    return cache_folder("adapters") / f"{weights.size}-{weights.crc32:08x}"


def _targets(updated: Mapping[str, list[Part]], is_tower: bool) -> tuple[list[str], list[str]]:
    """The linear modules, and the parameters that are stacks of experts."""
    modules, stacks = set[str](), set[str]()
    for name, parts in updated.items():
        # A name within its block would also match the layers of the other towers.
        target = name if is_tower else name.split(".", 3)[3]
        (stacks if parts[0].stacked else modules).add(target.removesuffix(".weight"))
    return sorted(modules), sorted(stacks)


def _config_of(location: str) -> Json:
    has_config = not lacks_file(location, "config.json")
    return read_json_object(find_file(location, "config.json")) if has_config else {}


def _as_transformers_loads(location: str) -> TransformerSpec | None:
    """None for another format, and for an adapter, whose place the new one would take."""
    try:
        config = read_json_object(find_file(location, "config.json"))
        spec = config_json.read_spec(location, config)
        leaves_out = Unused(location, config, spec).leaves_out
        files = weight_files(location, safetensors_file.WEIGHTS, leaves_out=leaves_out)
        names = safetensors_arrays(files[0])
    except InputError:
        return None
    is_plain = lacks_file(location, CONFIG) and not paddlenlp.has_its_names(spec, names)
    return spec if is_plain and without_choice(location) == location else None


def _base_location(folder: Path, config: AdapterConfig) -> str | None:
    if not (name := config.base_model_name_or_path):
        if (folder / "config.json").exists() or not (note := _note_of_base(folder)).is_file():
            return None
        return os.fsdecode(note.read_bytes())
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


def _require_unchanged(base: Pretrained, file: Path) -> None:
    if fingerprint_of(base, ControlPlane()) != safetensors_file.read_notes(file).get(_BASE):
        raise InputError(
            f"{file.parent} was trained on {base.weights.location}, which has changed since; set "
            f"base_model_name_or_path in {file.with_name(CONFIG)} to a copy of the earlier model"
        )


def _require_same_base(beside: Pretrained, base: Pretrained, changed: Collection[str]) -> None:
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


def _tied_as_in_peft(file: Path, base: Pretrained, changes: Changes) -> tuple[Pretrained, Changes]:
    """The embedding and the head share one weight, until either has a copy or an update."""
    tables, whole = (_words_of(base.spec), HEAD), changes.whole
    sharing = [name for name in tables if name not in changes.copied]
    shared = [whole[name] for name in sharing if name in whole]
    if len(shared) > 1 and not foreign.are_equal(*shared):
        raise InputError(f"{file}: {HEAD} differs from the embedding, to which it is tied")
    whole = whole | (dict.fromkeys(sharing, shared[0]) if shared else {})
    if len(sharing) == 2 and changes.updates.keys().isdisjoint(tables):
        return base, replace(changes, whole={name: x for name, x in whole.items() if name != HEAD})
    spec, source = replace(base.spec, tie_word_embeddings=False), base.weights

    def read(shard: Shard) -> np.ndarray:
        return source.read(shard.renamed(WORDS) if shard.name == HEAD else shard)

    untied = Computed(source.location, source.shapes | {HEAD: source.shapes[WORDS]}, read)
    return replace(base, spec=spec, weights=untied), replace(changes, whole=whole)


def _words_of(spec: TransformerSpec) -> str:
    return f"{spec.family.naming.layers['words']}.weight"
