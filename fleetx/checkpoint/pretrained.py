"""Opens whatever `Model.pretrained` names, and adapts it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import (
    config_json,
    foreign,
    gptc,
    native,
    paddlenlp,
    pdparams,
    peft,
)
from fleetx.checkpoint.formats.arrays import Array, safetensors_arrays, weight_files
from fleetx.checkpoint.formats.pickles import read_pickled_arrays
from fleetx.checkpoint.formats.quantized import read_encoding
from fleetx.checkpoint.formats.unused import Unused
from fleetx.checkpoint.manager import find_checkpoint
from fleetx.checkpoint.reader import Checkpoint
from fleetx.checkpoint.safetensors_file import WEIGHTS
from fleetx.checkpoint.source import Computed, Pretrained, TensorSource, Towers
from fleetx.checkpoint.tables import resized, with_piece_means
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.gguf_files import find_gguf
from fleetx.common.hub import commit_of, find_file, lacks_file
from fleetx.common.text import read_json_object
from fleetx.config.model_section import ADDED_TOKENS
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.growing import old_pieces
from fleetx.data.tokenizers.loading import load_tokenizer, tokenizer_beside
from fleetx.distributed.control.agreement import agree_on_commit, agree_on_files
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.families import Json
from fleetx.spec.model import FrozenSizes
from fleetx.spec.transformer import LAYER_WORDS, SCORE, WORDS, TransformerSpec


def open_pretrained(
    location: str, control: ControlPlane, heads: int | None = None, adapters: tuple[Path, ...] = ()
) -> Pretrained:
    """Tells the format from the content. `heads` is for .pdparams files, which do not hold it.

    `adapters` are the LoRA checkpoints that led here.
    """
    location = _with_ending(location)
    agree_on_commit(control, location)
    path = Path(location).expanduser()
    if checkpoint := find_checkpoint(path, control, with_optimizer=False):
        if (folder := checkpoint.folder.resolve()) in adapters:
            raise InputError(f"{location} is that LoRA checkpoint itself")
        return _checked(_read_checkpoint(checkpoint, (*adapters, folder)))
    if parts := find_gguf(location):
        from fleetx.checkpoint.formats import gguf_reader  # its library is slow to import

        # A folder may gain other files, so a run notes the one that it took.
        is_exact = path.is_file() or commit_of(location)
        model = gguf_reader.read(location if is_exact else str(parts[0]), parts)
    elif not lacks_file(location, peft.CONFIG):
        if (folder := path.resolve()) in adapters:
            raise InputError(f"{location} is that adapter itself")
        below = partial(open_pretrained, control=control, adapters=(*adapters, folder))
        model = peft.read(location, below, _open_folder, with_vocabulary)
    else:
        model = _open_other_format(location, heads)
    agree_on_files(control, "the pretrained weights", model.files)
    return _checked(model)


def _checked(model: Pretrained) -> Pretrained:
    return _with_sources(
        model, lambda x: _checking(x, model.spec, x.shapes.keys() - _spared(model))
    )


def finite(model: Pretrained) -> Pretrained:
    """Also checks what `open_pretrained` lets pass."""
    return _with_sources(model, lambda x: _checking(x, model.spec, _spared(model)))


def _spared(model: Pretrained) -> set[str]:
    """A bad row of an untied embedding harms only the texts that have its token.

    Inference refuses those one by one.
    """
    return set() if model.spec.tie_word_embeddings else {WORDS}


def _with_ending(location: str) -> str:
    """A .pdparams file without its ending would be taken for a hub name."""
    path = Path(location).expanduser()
    is_short = not path.exists() and Path(f"{path}.pdparams").exists()
    return f"{location}.pdparams" if is_short else location


def _open_other_format(location: str, heads: int | None) -> Pretrained:
    path = Path(location).expanduser()
    if path.is_file() and gptc.is_gptc(path):
        return gptc.read(path)
    if path.is_file() and path.suffix in (".safetensors", ".json"):
        raise InputError(f"{location} is part of a model; name the folder that holds it")
    if path.is_file() and path.suffix == ".bin":
        raise InputError(f"{location} is no gpt.c checkpoint, and PyTorch's pickles are not read")
    if not (path / "config.json").is_file() and (found := pdparams.find(path)):
        return pdparams.read(found, heads)
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{location} holds no checkpoint, config.json or {pdparams.FILE_NAME}")
    return _open_folder(location)


def _open_folder(location: str) -> Pretrained:
    """One that transformers or PaddleNLP saved, here or on the hub."""
    config_path, config, spec = _read_config(location)
    unused, config = Unused(config_path, config, spec), config_json.text_config(config_path, config)
    is_gpt = config.get("model_type") == paddlenlp.GPT
    names = [WEIGHTS, paddlenlp.WEIGHTS][:: -1 if is_gpt else 1]
    files = weight_files(location, *names, leaves_out=unused.leaves_out)
    arrays: dict[str, Array] = {}
    for path in files:
        read = safetensors_arrays if path.suffix == ".safetensors" else read_pickled_arrays
        used = (item for item in read(path).items() if not unused.leaves_out(item[0]))
        arrays |= {unused.text_name(name): array for name, array in used}
    if encoding := read_encoding(config_path, config):
        arrays = encoding.decoded(location, arrays)
    if is_gpt or files[0].suffix == ".pdparams" or paddlenlp.has_its_names(spec, arrays):
        model = paddlenlp.read(location, config, spec, arrays)
    else:
        model = foreign.from_arrays(location, arrays, spec, spec.family.naming)
    config_json.require_one_label(config_path, config, model.classes)
    settings = paddlenlp.regularization_keys(config, spec.family)
    return replace(
        model,
        regularization=config_json.read_regularization(config_path, config, settings),
        tokenizer=tokenizer_beside(location),
        labels=config_json.read_labels(config, model.classes),
        files=(config_path, *files),
        left_out=unused.left_out,
        towers=Towers(location=location, revision=commit_of(location))
        if unused.has_towers
        else None,
    )


def _read_config(location: str) -> tuple[Path, Json, TransformerSpec]:
    config = read_json_object(path := find_file(location, "config.json"))
    is_gpt = config.get("model_type") == paddlenlp.GPT
    read_spec = paddlenlp.read_gpt_spec if is_gpt else config_json.read_spec
    return path, config, read_spec(path, config)


def open_architecture(location: str, heads: int | None) -> tuple[TransformerSpec, str | None]:
    """The spec and the tokenizer's name. Where a config.json tells them, no weights are needed."""
    if _has_config(location := _with_ending(location)):
        return _read_config(location)[2], tokenizer_beside(location)
    model = open_pretrained(location, ControlPlane(), heads)
    return model.spec, model.tokenizer


def open_sizes(location: str) -> FrozenSizes:
    """Likewise with the type in which a frozen model would hold the weights."""
    if _has_config(location := _with_ending(location)):
        _, config, spec = _read_config(location)
        is_narrow = config.get("dtype", config.get("torch_dtype")) == "bfloat16"
        return FrozenSizes(spec, "bfloat16" if is_narrow else "float32")
    model = open_pretrained(location, ControlPlane())
    base_type = model.unmerged[0].base_type if model.unmerged else None
    return FrozenSizes(model.spec, base_type or model.weight_type or "float32")


def _has_config(location: str) -> bool:
    has_config = lacks_file(location, peft.CONFIG) and not lacks_file(location, "config.json")
    return has_config and not find_gguf(location)


def with_labels(model: Pretrained, labels: Sequence[str]) -> Pretrained:
    """Puts a classifier's outputs in this order, if it has just these labels."""
    stored, wanted = ([label.casefold() for label in x] for x in (model.labels, labels))
    if sorted(stored) != sorted(wanted) or len(set(stored)) < len(stored):
        return model
    order = [stored.index(label) for label in wanted]
    source = model.weights

    def read(shard: Shard) -> np.ndarray:
        if shard.name != SCORE:
            return source.read(shard)
        return source.read(Shard.whole(SCORE, shard.global_shape))[:, order][shard.slices]

    weights = Computed(source.location, source.shapes, read, source.quantized)
    return replace(model, weights=weights, labels=tuple(labels))


def with_vocabulary(model: Pretrained, size: int) -> Pretrained:
    """Drops the last rows of the embedding, or adds some."""
    if size == model.spec.vocab_size:
        return model
    changed = _with_sources(model, partial(resized, size=size))
    dtypes = model.dtypes if size < model.spec.vocab_size else ()  # a mean is of no shorter type
    return replace(changed, spec=replace(model.spec, vocab_size=size), dtypes=dtypes)


def with_new_tokens(model: Pretrained, tokenizer: Tokenizer, new: Sequence[str]) -> Pretrained:
    """Their rows, which it must have, become the means of their old pieces' rows."""
    change = partial(with_piece_means, pieces=old_pieces(tokenizer, new))
    return replace(_with_sources(model, change), dtypes=())


def _with_sources(model: Pretrained, change: Callable[[TensorSource], TensorSource]) -> Pretrained:
    unmerged = model.unmerged and (model.unmerged[0], change(model.unmerged[1]))
    return replace(model, weights=change(model.weights), unmerged=unmerged)


def _checking(source: TensorSource, spec: TransformerSpec, names: Container[str]) -> TensorSource:
    """These of its weights are refused as they are read, unless they are finite."""

    def read(shard: Shard) -> np.ndarray:
        values = source.read(shard)
        if shard.name not in names or (is_finite := np.isfinite(values)).all():
            return values
        first = np.unravel_index(is_finite.argmin(), is_finite.shape)
        place = tuple(int(start + n) for start, n in zip(shard.offset, first, strict=True))
        value = Shard(shard.name, shard.global_shape, place, (1,) * len(place))
        raise InputError(
            f"{source.location}: {_name_of(value, spec)} holds {values[first]}, and weights "
            "must be finite; take an earlier checkpoint, or another copy of the model"
        )

    return Computed(source.location, source.shapes, read, source.quantized)


def _name_of(value: Shard, spec: TransformerSpec) -> str:
    for name, parts in foreign.parts_by_array(spec, spec.family.naming).items():
        own = (part.shard for part in parts if part.shard.name == value.name)
        if name != value.name and any(shard.overlap(value).size for shard in own):
            return f"{value.name} (for transformers, {name})"
    return value.name


def log_adaptations(
    stored: Pretrained, fused: bool | None, vocab_size: int, padded: int, dtype: str = "float32"
) -> None:
    """`padded` is the number of rows that the embedding ends up with."""
    rows, words = stored.spec.vocab_size, {True: "fused", False: "unfused"}
    changes = [f"{other} to {dtype}" for other in stored.dtypes if other != dtype]
    if stored.fused is not None and fused is not None and stored.fused != fused:
        changes.append(f"{words[stored.fused]} QKV to {words[fused]}")
    if vocab_size < rows:
        changes.append(f"{rows:,} embedding rows cut to {vocab_size:,} tokens")
    if padded > vocab_size:
        changes.append(f"{vocab_size:,} tokens padded to {padded:,} rows")
    if stored.left_out:
        changes.append(f"left out {' and '.join(stored.left_out)}")
    if changes:
        log.info(f"adapted {stored.weights.location}: {', '.join(changes)}")


def _read_checkpoint(checkpoint: Checkpoint, adapters: tuple[Path, ...]) -> Pretrained:
    """LoRA leaves per-layer embeddings frozen, so their rows of added tokens are made anew."""
    manifest = checkpoint.manifest
    new = manifest.setting("Model.hidden_size_per_layer_input") and manifest.setting(ADDED_TOKENS)

    def open_base(spec: TransformerSpec, location: str) -> Pretrained:
        base = open_pretrained(location, checkpoint.control, spec.num_attention_heads, adapters)
        base = with_vocabulary(base, spec.vocab_size)
        return with_new_tokens(base, load_tokenizer(checkpoint.location), new) if new else base

    model = native.read(checkpoint, open_base)
    if not (new and model.adapter):
        return model
    replaced = model.adapter.replaced | {LAYER_WORDS}
    return replace(model, adapter=replace(model.adapter, replaced=replaced))
