"""A multimodal model's other towers, which go back out beside its text tower.

They are never trained, so a checkpoint holds only a note of where they lie.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field, InstanceOf

from fleetx.checkpoint.formats import config_json
from fleetx.checkpoint.formats.arrays import (
    Array,
    Decoded,
    read_floats,
    safetensors_arrays,
    weight_files,
)
from fleetx.checkpoint.formats.foreign import Unread
from fleetx.checkpoint.formats.quantized import read_encoding
from fleetx.checkpoint.formats.unused import PREDICTION_WEIGHTS, Unused
from fleetx.checkpoint.safetensors_file import WEIGHTS, Stored, stored_tensor
from fleetx.checkpoint.source import TABLES, Pretrained, Towers
from fleetx.common.errors import InputError
from fleetx.common.files import blocks_of, refuse_newer, validated
from fleetx.common.hub import find_file, optional_file, use_revision
from fleetx.common.text import read_json_object
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.spec.families import Json
from fleetx.spec.transformer import HEAD, SCORE, TransformerSpec

NOTE, VERSION = "towers.json", 1
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    "video_preprocessor_config.json",
)
_TEXT, _ROPE = "text_config", ("rope_scaling", "rope_parameters")
_LABELS = "id2label", "label2id"
_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"
# These keys are not true of an export.
_OF_FILES = "dtype", "torch_dtype", "quantization_config", "transformers_weights"
_OF_HEAD = "architectures", "problem_type", "num_labels", *_LABELS


@dataclass(frozen=True)
class Original:
    """The multimodal model that a text tower came from."""

    location: str
    config: Json
    spec: TransformerSpec  # of its own text tower
    files: Mapping[str, Path]  # the one that holds each tensor beside the text tower
    titles: Mapping[str, str]  # what a message calls each of those
    text_prefix: str  # in place of `Naming.prefix`

    @classmethod
    def open(cls, towers: Towers) -> "Original":
        if towers.revision:
            use_revision(towers.location, towers.revision)
        config = read_json_object(path := find_file(towers.location, "config.json"))
        spec, titles = config_json.read_spec(path, config), dict[str, str | None]()
        unused = Unused(path, config, spec)

        def is_text(name: str) -> bool:
            titles[name] = unused.title_of(name)
            return not titles[name]

        paths = weight_files(towers.location, WEIGHTS, leaves_out=is_text)
        files = {name: x for x in paths for name in safetensors_arrays(x) if not is_text(name)}
        words = f"{spec.family.naming.layers['words']}.weight"
        prefixes = (x.removesuffix(words) for x in titles if unused.text_name(x) == words)
        if not (unused.has_towers and (prefix := next(prefixes, None))):
            raise InputError(f"{towers.location} holds no multimodal model")
        return cls(towers.location, config, spec, files, {x: str(titles[x]) for x in files}, prefix)

    @classmethod
    def of(cls, model: Pretrained) -> "Original":
        """Prediction heads go back too, since they only draft tokens. A classifier needs none."""
        assert isinstance(model.towers, _Checked)
        original = model.towers.original
        titles = original.titles.items()
        kept = {name: x for name, x in titles if not (model.classes and x == PREDICTION_WEIGHTS)}
        return replace(original, titles=kept, files={name: original.files[name] for name in kept})

    def fingerprint(self) -> str:
        """Of all that an export takes from it."""
        digest = hashlib.sha256()
        for path in [find_file(self.location, "config.json"), *self._processor_files()]:
            digest.update(b"".join([path.name.encode(), *blocks_of(path)]))
        for name in sorted(self.files):
            tensor = stored_tensor(self.files[name], name)
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            for piece in tensor.pieces():
                digest.update(piece)
        return digest.hexdigest()[:16]

    def text_name(self, name: str) -> str:
        """Its name for a tensor of a model that has only the text tower."""
        prefix = self.spec.family.naming.prefix
        if name == HEAD and self.text_prefix.endswith(f".{prefix}"):
            return self.text_prefix.removesuffix(prefix) + name  # the tower is a whole model
        return name if name in (HEAD, SCORE) else self.text_prefix + name.removeprefix(prefix)

    def tensors(self) -> dict[str, Stored | Unread]:
        """Byte for byte, unless they are quantized, which the export as a whole is not."""
        stored = {path: safetensors_arrays(path) for path in set(self.files.values())}
        arrays = {name: stored[path][name] for name, path in self.files.items()}
        text = config_json.text_config(self.location, self.config)
        if encoding := read_encoding(self.location, text):
            arrays = encoding.decoded(self.location, arrays)
        return {
            name: Unread(array.shape, partial(_decoded, array))
            if isinstance(array.dtype, Decoded)
            else stored_tensor(self.files[name], name)
            for name, array in arrays.items()
        }

    def config_with(self, own: Json) -> Json:
        """`own` is the config.json that the text tower would have alone."""
        family, old = self.spec.family, self.config.get(_TEXT) or {}
        # The original's values of these may matter to the other towers.
        kept = [*family.fixed, *(x for x in _TOKENS if own[x] is None)]
        kept += [family.heads_key] if PREDICTION_WEIGHTS in self.titles.values() else []
        own, dtype = _without(own, *kept), {"dtype": own["torch_dtype"]}
        text = _without(old, *_ROPE, *family.aliases) | own
        if sections := _image_positions(old):
            text[_ROPE[1]] = text.get(_ROPE[1], {}) | sections

        config = {
            key: _without(value, *_OF_FILES) if isinstance(value, dict) else value
            for key, value in _without(self.config, *_OF_FILES, *_OF_HEAD).items()
        }
        outer = "tie_word_embeddings", *_LABELS, *(key for key in _TOKENS if key in config)
        config |= {key: own[key] for key in outer if key in own}
        config[_TEXT] = _without(text, *_OF_FILES, *_OF_HEAD) | dtype
        return config | {"architectures": [_whole_class(*own["architectures"])]} | dtype

    def processor(self, tokenizer: Tokenizer | None) -> dict[str, bytes]:
        """Its files. It does not look for a chat template in the tokenizer's settings."""
        files = {path.name: path.read_bytes() for path in self._processor_files()}
        if tokenizer and isinstance(tokenizer.chat_template, str):
            files["chat_template.jinja"] = tokenizer.chat_template.encode()
        return files

    def _processor_files(self) -> list[Path]:
        return [path for name in _PROCESSOR_FILES if (path := optional_file(self.location, name))]


class _Checked(Towers):
    original: InstanceOf[Original] = Field(exclude=True)


def _without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def _whole_class(text_class: str) -> str:
    return text_class.replace("TextFor", "For").replace("CausalLM", "ConditionalGeneration")


def _image_positions(text: Json) -> Json:
    """M-RoPE's keys. They change nothing for text, whose three positions are equal."""
    rope: Json = next((text[key] for key in _ROPE if text.get(key)), {})
    return {key: value for key, value in rope.items() if key.startswith("mrope_")}


def _decoded(array: Array) -> Iterable[np.ndarray]:
    if len(array.shape) < 3:
        return [read_floats(array, ())]
    return (read_floats(array, (slice(n, n + 1),)) for n in range(array.shape[0]))


def checked(model: Pretrained) -> Pretrained:
    """Refuses towers that are not the model's own. The result needs no second check."""
    assert model.towers
    original = Original.open(towers := model.towers)
    if towers.fingerprint and towers.fingerprint != original.fingerprint():
        raise InputError(f"{towers.location} has changed")
    if original.spec.family is not model.spec.family or _sizes(original.spec) != _sizes(model.spec):
        raise InputError(f"{towers.location} has a text tower of another architecture")
    place = towers.model_dump(exclude={"fingerprint"})
    return replace(model, towers=_Checked(**place, original=original))


def _sizes(spec: TransformerSpec) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in spec.shapes().items() if name not in TABLES}


def differences(model: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    """The tokens that stand for images and sounds must still be there."""
    original = Original.of(model)
    size = min(model.spec.vocab_size, tokenizer.vocab_size if tokenizer else model.spec.vocab_size)
    for key, value in original.config.items():
        is_token = key.endswith(("_token_id", "_token_index")) and type(value) is int
        if is_token and size <= value < original.spec.vocab_size:
            yield (
                f"the other towers need the {key} {value}, but only {size:,} tokens are left "
                "(--towers none writes the text tower alone)"
            )
            return


def note_of(towers: Towers | None, checkpoint: Path | None, control: ControlPlane) -> Towers | None:
    """For a checkpoint, which may outlive the folder's content. A hub model's commit does not."""
    if not towers or not (path := Path(towers.location).expanduser()).exists():
        return towers

    def fingerprint() -> str:
        try:
            return Original.open(towers).fingerprint()
        except InputError:  # training needs no shard that holds only other towers
            return "unknown"

    return Towers(
        location=(location := str(path.resolve())),
        relative=os.path.relpath(location, checkpoint.resolve()) if checkpoint else None,
        fingerprint=towers.fingerprint or control.on_first("the other towers", fingerprint),
    )


def note_files(towers: Towers | None) -> dict[str, bytes]:
    return {NOTE: towers.model_dump_json().encode()} if towers else {}


def read_note(checkpoint: Path) -> Towers | None:
    """With the place to which the original has moved, if the run has moved with it."""
    if not (path := checkpoint / NOTE).is_file():
        return None
    note = validated(Towers, read_json_object(path), path)
    refuse_newer(path, note.version, VERSION)
    moved = (checkpoint / (note.relative or "")).resolve()
    has_moved = note.relative and not Path(note.location).exists() and moved.exists()
    return note.model_copy(update={"location": str(moved)}) if has_moved else note
