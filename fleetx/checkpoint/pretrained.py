"""Opens whatever `Model.pretrained` names, and adapts it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fleetx.checkpoint.formats import gptc, huggingface, native, paddlenlp, pdparams
from fleetx.checkpoint.manager import find_checkpoint
from fleetx.checkpoint.source import Pretrained, TensorSource
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.hub import find_file
from fleetx.common.text import read_json_object
from fleetx.distributed.control.agreement import agree_on_files
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import WORDS, TransformerSpec


def open_pretrained(
    location: str, control: ControlPlane, heads: int | None = None, adapters: tuple[Path, ...] = ()
) -> Pretrained:
    """Tells the format from the content. `heads` is for .pdparams files, which do not hold it.

    `adapters` are the LoRA checkpoints that led here.
    """
    path = Path(location).expanduser()
    if checkpoint := find_checkpoint(path, control, with_optimizer=False):
        if (folder := checkpoint.folder.resolve()) in adapters:
            raise InputError(f"{location} is that LoRA checkpoint itself")
        return native.read(checkpoint, partial(_open_base, control, (*adapters, folder)))
    model = _open_other_format(location, heads)
    agree_on_files(control, "the pretrained weights", model.files)
    return model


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
    config_path = find_file(location, "config.json")
    config = read_json_object(config_path)
    reader = paddlenlp if config.get("model_type") == paddlenlp.MODEL_TYPE else huggingface
    return reader.read(location, config_path, config)


def with_vocabulary(model: Pretrained, size: int) -> Pretrained:
    """Drops the last rows of the embedding, or adds some."""
    if size == model.spec.vocab_size:
        return model
    spec = replace(model.spec, vocab_size=size)
    return replace(model, weights=_Resized(model.weights, size), spec=spec)


def log_adaptations(stored: Pretrained, fused: bool | None, vocab_size: int, padded: int) -> None:
    """`padded` is the number of rows that the embedding ends up with."""
    rows, words = stored.spec.vocab_size, {True: "fused", False: "unfused"}
    changes = [f"{dtype} to float32" for dtype in stored.dtypes if dtype != "float32"]
    if stored.fused is not None and fused is not None and stored.fused != fused:
        changes.append(f"{words[stored.fused]} QKV to {words[fused]}")
    if vocab_size < rows:
        changes.append(f"{rows:,} embedding rows cut to {vocab_size:,} tokens")
    if padded > vocab_size:
        changes.append(f"{vocab_size:,} tokens padded to {padded:,} rows")
    if changes:
        log.info(f"adapted {stored.weights.location}: {', '.join(changes)}")


def _open_base(
    control: ControlPlane, adapters: tuple[Path, ...], spec: TransformerSpec, location: str
) -> Pretrained:
    base = open_pretrained(location, control, spec.num_attention_heads, adapters)
    return with_vocabulary(base, spec.vocab_size)


class _Resized:
    def __init__(self, source: TensorSource, size: int) -> None:
        self._source, self.location = source, source.location
        self.shapes = source.shapes | {WORDS: (size, source.shapes[WORDS][1])}

    def read(self, shard: Shard) -> np.ndarray:
        if shard.name != WORDS:
            return self._source.read(shard)
        stored = Shard.whole(WORDS, self._source.shapes[WORDS])
        if stored.overlap(shard).shape == shard.shape:
            return self._source.read(stored.overlap(shard))
        # The mean row gets the mean logit. A zero row's would top all of GPT-2's.
        rows = self._source.read(stored)
        added = np.tile(rows.mean(0), (self.shapes[WORDS][0] - len(rows), 1))
        return np.concatenate([rows, added])[shard.slices]
