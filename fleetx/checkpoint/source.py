"""Stored weights, whatever their format, and the settings that travel with them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from fleetx.checkpoint.publishing.lineage import Ancestor, Lineage
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.common.quantized import BLOCK, BLOCK_BYTES, dequantize, quantize, tensor_type
from fleetx.config.compress_section import QuantizationConfig
from fleetx.config.model_section import LoraConfig
from fleetx.config.schema import Config
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.tensor import TensorSpec
from fleetx.spec.transformer import HEAD, LAYER_WORDS, SCORE, WORDS, TransformerSpec

# Their inputs are their last axis, and other matrices' their first.
TABLES = WORDS, LAYER_WORDS, HEAD

_LARGEST = {
    "float32": float(np.finfo(np.float32).max),
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float16": float(np.finfo(np.float16).max),
    "q8_0": 127 * float(np.finfo(np.float16).max),  # a block's scale is a float16
    "q4_0": 7 * float(np.finfo(np.float16).max),
}


@dataclass(frozen=True)
class Regularization:
    """None where the format does not tell."""

    hidden_dropout_prob: float | None = None
    embedding_dropout_prob: float | None = None  # GPT-2's files have a rate of its own for that
    attention_probs_dropout_prob: float | None = None
    router_aux_loss_coef: float | None = None
    output_router_logits: bool = False  # without it, transformers trains with no balance loss

    @classmethod
    def of_run(cls, config: Config) -> "Regularization":
        model, moe = config.model, config.model.moe
        return cls(
            hidden_dropout_prob=model.hidden_dropout_prob,
            embedding_dropout_prob=model.hidden_dropout_prob,
            attention_probs_dropout_prob=model.attention_probs_dropout_prob,
            router_aux_loss_coef=config.balance_loss_weight / moe.top_k if moe else None,
        )

    def stored_keys(self) -> dict[str, Any]:
        """For a checkpoint that holds only weights, and from which `of_run` is to read them."""
        keys = {
            "Model.hidden_dropout_prob": self.hidden_dropout_prob,
            "Model.attention_probs_dropout_prob": self.attention_probs_dropout_prob,
            "Engine.router_aux_loss_coef": self.router_aux_loss_coef,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def applied_to(self, config: Config) -> Config:
        """For a run that starts from these weights. The keys that it sets itself stay."""
        keys, engine = self.stored_keys(), config.engine
        for name in config.model.model_fields_set:
            keys.pop(f"Model.{name}", None)
        weights = engine.balance_loss_weight, engine.router_aux_loss_coef
        if weights != (None, None) or not self.output_router_logits:
            keys.pop("Engine.router_aux_loss_coef", None)
        hidden = keys.get("Model.hidden_dropout_prob")
        if hidden is not None and self.embedding_dropout_prob not in (None, hidden):
            raise InputError(
                f"the pretrained model has embd_pdrop {self.embedding_dropout_prob:g} and "
                f"resid_pdrop {hidden:g}, but fleetx has one rate for both; set it as "
                "Model.hidden_dropout_prob"
            )
        return config.updated(keys)


class Quantized(NamedTuple):
    """A matrix whose values have been rounded to few bits already."""

    weight_type: str  # the smaller of int4 and int8 that keeps them
    is_sensitive: bool = False  # it is to stay in 8 bits where the others get 4
    # A slice's blocks as they are stored, in that type or a wider one, if they are Q4_0 or Q8_0.
    blocks: Callable[[Shard, str], np.ndarray] | None = None


NONE_QUANTIZED: Mapping[str, Quantized] = MappingProxyType({})


class TensorSource(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By our global names, in our layout."""

    @property
    def quantized(self) -> Mapping[str, Quantized]: ...

    def read(self, shard: Shard) -> np.ndarray:
        """Reads one slice, and no more of the file than that takes."""


def read_shard(source: TensorSource, shard: Shard) -> np.ndarray:
    _require_shape(source, shard)
    return source.read(shard) if shard.size else np.empty(shard.shape, np.float32)


def is_packable(tensor: TensorSpec) -> bool:
    return tensor.is_block_matrix or tensor.role == "vocabulary"


def packed_type(source: TensorSource, name: str, weight_type: str, is_table: bool) -> str:
    """The type of one matrix of a model that is held in `weight_type`."""
    stored = source.quantized.get(name)
    if weight_type == "int4" and stored and stored.is_sensitive:
        return "int8"
    return tensor_type(weight_type, is_table)


def stored_blocks(source: TensorSource, shard: Shard, weight_type: str) -> np.ndarray | None:
    """[outputs, bytes], if the source has this slice in blocks that the type holds exactly."""
    stored = source.quantized.get(shard.name)
    if not (stored and stored.blocks and weight_type in (stored.weight_type, "int8")):
        return None
    _require_shape(source, shard)
    if not shard.size or shard != _in_whole_blocks(shard):
        return None
    return stored.blocks(shard, weight_type)


def read_blocks(source: TensorSource, shard: Shard, weight_type: str) -> np.ndarray:
    """[outputs, bytes]. The slice is quantized unless the source has it so."""
    if (blocks := stored_blocks(source, shard, weight_type)) is not None:
        return blocks
    values = read_shard(source, shard)
    rows = values if shard.name in TABLES else values.reshape(len(values), -1).T
    return quantize(rows, weight_type)


def read_rounded(source: TensorSource, shard: Shard, weight_type: str) -> np.ndarray:
    """A slice of a matrix, with the values that it has in a model that is held in that type."""
    is_table, wide = shard.name in TABLES, _in_whole_blocks(shard)
    own = packed_type(source, shard.name, weight_type, is_table)
    values = dequantize(read_blocks(source, wide, own), own, wide.shape[1 if is_table else 0])
    return (values if is_table else values.T).reshape(wide.shape)[shard.within(wide)]


def widened(blocks: np.ndarray, weight_type: str, wanted: str) -> np.ndarray:
    """Blocks of int8 hold the scales and levels of int4 as they are."""
    if weight_type == wanted:
        return blocks
    each = blocks.reshape(-1, BLOCK_BYTES[weight_type])
    scales, codes, zero = each[:, :2], each[:, 2:], np.uint8(8)
    wide = np.concatenate([scales, (codes & 15) - zero, (codes >> 4) - zero], axis=1)
    return wide.reshape(*blocks.shape[:-1], -1)


def after_changes(
    base: TensorSource, updated: Container[str] = (), replaced: Container[str] = ()
) -> dict[str, Quantized]:
    """What stays true of a base's `quantized` under an adapter.

    A small update of weights in 4 bits would vanish if they were rounded to 4 bits again.
    """
    found = {}
    for name, stored in base.quantized.items():
        if name in updated:
            found[name] = Quantized("int8", stored.is_sensitive or stored.weight_type == "int4")
        elif name not in replaced:
            found[name] = stored
    return found


def _in_whole_blocks(shard: Shard) -> Shard:
    axis = 1 if shard.name in TABLES else 0
    start, stop = shard.offset[axis] // BLOCK * BLOCK, shard.slices[axis].stop
    stop = min(-(-stop // BLOCK) * BLOCK, shard.global_shape[axis])
    offset, shape = [*shard.offset], [*shard.shape]
    offset[axis], shape[axis] = start, stop - start
    return Shard(shard.name, shard.global_shape, tuple(offset), tuple(shape))


def _require_shape(source: TensorSource, shard: Shard) -> None:
    if (shape := source.shapes.get(shard.name)) is None:
        raise InputError(f"{source.location} lacks the tensor {shard.name}")
    if shape != shard.global_shape:
        raise InputError(
            f"{source.location}: {shard.name} has the shape {list(shape)}, but the model needs "
            f"{list(shard.global_shape)}"
        )
    heartbeat.beat()


Factors = tuple[np.ndarray, np.ndarray]  # A is [inputs, rank], and B [rank, outputs...]


@dataclass(frozen=True)
class Adapter:
    """How weights differ from their base: by alpha / rank x A B, and by whole tensors."""

    base: str
    revision: str | None
    fingerprint: str  # of the base's files
    rank: int
    alpha: float
    dropout: float
    factors: Mapping[str, Callable[[], Factors]]  # by the names of the weights
    replaced: frozenset[str]
    frozen: TensorSource  # the base as training saw it
    base_type: str | None  # to which training rounded it
    on_hub: Ancestor | None = None  # the base, for an export


class Towers(BaseModel):
    """The multimodal model whose text tower some weights were. Its other towers stay there."""

    version: int = 1
    location: str
    relative: str | None = None  # to a checkpoint, for when the two have moved together
    revision: str | None = None  # of a hub model
    fingerprint: str | None = None  # of a folder, if it may have changed since it was read


class Making(NamedTuple):
    """How a model is computed from others, for its card. It has no text, which might be private."""

    method: str  # the command
    sources: "tuple[Pretrained, ...]"
    settings: Mapping[str, float | list[float]] = MappingProxyType({})
    results: Mapping[str, float] = MappingProxyType({})


@dataclass(frozen=True)
class Pretrained:
    weights: TensorSource
    spec: TransformerSpec  # of the language model; a classifier's head is among the weights
    tokenizer: str | None = None  # what `load_tokenizer` takes, if the weights come with one
    steps: int = 0  # trained so far, where the format tells
    fused: bool | None = None  # how the QKV projection is stored, where the format has a choice
    dtypes: tuple[str, ...] = ()  # as stored
    left_out: tuple[str, ...] = ()  # what the files hold beside the model, for a message
    towers: Towers | None = None
    labels: tuple[str, ...] = ()  # a classifier's, where the format tells
    max_length: int | None = None  # of the texts that it was trained on
    lead_in: bool | None = None  # whether those had one, where the format tells
    reads_pairs: bool = False  # of texts, which the end-of-text token joins
    quantization: QuantizationConfig | None = None  # if the weights come with scales
    files: tuple[Path, ...] = ()  # that hold the weights, where the format has no checksums
    adapter: Adapter | None = None  # of a LoRA run, whose `weights` have it merged
    # Of a run with a base_type: its keys, and its tensors beside the base's, which are not rounded.
    unmerged: tuple[LoraConfig, TensorSource] | None = None
    weight_type: str | None = None  # that suits weights which are stored quantized
    regularization: Regularization = field(default_factory=Regularization)
    made: Making | None = None
    lineage: Lineage | None = None  # for an export

    @property
    def classes(self) -> int:
        """0 without a classifier's head."""
        return self.weights.shapes.get(SCORE, (0, 0))[1]

    def own_adapter(self) -> Adapter:
        if not self.adapter:
            raise InputError(f"{self.weights.location} is no LoRA run, so it has no adapter")
        return self.adapter


class Computed(NamedTuple):
    """A source whose slices a function makes, often from another source's."""

    location: str
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[Shard], np.ndarray]
    quantized: Mapping[str, Quantized] = NONE_QUANTIZED


class Without:
    """A source that hides the tensors whose names have these endings."""

    def __init__(self, source: TensorSource, *endings: str) -> None:
        self.location, self.read, self.quantized = source.location, source.read, source.quantized
        self.shapes = {name: s for name, s in source.shapes.items() if not name.endswith(endings)}


def as_held(base: Pretrained, weight_type: str) -> TensorSource:
    """With its block matrices and its tables of tokens rounded."""
    source, quantized = base.weights, dict[str, Quantized]()

    def blocks(shard: Shard, wanted: str) -> np.ndarray:
        own = quantized[shard.name].weight_type
        return widened(read_blocks(source, shard, own), own, wanted)

    for tensor in base.spec.tensors().values():
        if is_packable(tensor):
            own = packed_type(source, tensor.name, weight_type, tensor.role == "vocabulary")
            quantized[tensor.name] = Quantized(own, own != weight_type, blocks)

    def read(shard: Shard) -> np.ndarray:
        if shard.name not in quantized:
            return source.read(shard)
        return read_rounded(source, shard, weight_type)

    return Computed(source.location, source.shapes, read, quantized)


def require_range(name: str, values: np.ndarray, dtype: str) -> None:
    largest = float(np.maximum(values.max(), -values.min()))
    if not np.isfinite(largest):
        raise InputError(f"{name} holds {largest}, and weights must be finite")
    if largest > _LARGEST[dtype]:
        wider = "bfloat16" if largest <= _LARGEST["bfloat16"] else "float32"
        raise InputError(f"{name} holds {largest:g}, which {dtype} cannot store; use {wider}")
