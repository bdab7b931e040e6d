"""One tensor of a model, before any rank takes its shard."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

# `vocabulary` is a table with a row per token. `attention` and `mlp` are a block's matrices,
# those of its mixer and of its feed-forward part. A `router` is a small matrix that gates. It stays
# in float32, as does a `vector`, which is held flat whatever its shape.
Role = Literal[
    "vocabulary", "embedding", "attention", "mlp", "router", "head", "adapter", "norm", "vector"
]
# What an axis counts, in equal runs: the channels of the residual stream, the `key_value_heads` of
# the block's mixer, the channels of its MLP, or the model's blocks. Pruning cuts along these.
Axis = Literal["width", "mixer", "mlp", "blocks"]
Axes = tuple[Axis | None, ...]

# These follow a linear layer's name, in the names of the tensors that it gains.
LORA_A, LORA_B = ".lora_A", ".lora_B"
WEIGHT_SCALE, INPUT_SCALE = ".weight_scale", ".input_scale"
INPUT_COUNT, PACT_BOUND = ".input_scale_count", ".pact_alpha_thousands"
QUANTIZATION_SUFFIXES = (WEIGHT_SCALE, INPUT_SCALE, INPUT_COUNT, PACT_BOUND)


class Origin(Enum):
    """Where a tensor's values come from, in a run that starts from pretrained weights."""

    PRETRAINED = "the pretrained weights, which must have it"
    ADDED = "the pretrained weights if they have it, and else its initial values"
    FROZEN_BASE = "the pretrained weights, also on a resume; checkpoints leave it out"


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # keys of `ModelSpec.block_tensors`
    dropout: float = 0.0
    trains_vocabulary: bool = False


@dataclass(frozen=True)
class TensorSpec:
    """A linear layer's weight has the shape [inputs, outputs...]."""

    name: str  # in checkpoints; it also seeds the initial values
    shape: tuple[int, ...]
    role: Role
    std: float = 0.0  # of the initial values; with 0 they are zeros, or ones for a norm
    split_axis: int | None = None  # the axis that tensor parallelism shards
    has_bias: bool = False
    tied: bool = False  # the first and the last pipeline stage both hold it
    pad_to: int = 1  # a rank's shard of a vocabulary has a multiple of this many rows
    trained: bool = True
    origin: Origin = Origin.PRETRAINED
    lora: LoraSpec | None = None
    expert: int | None = None  # whose it is, in an MoE
    target: str | None = None  # its name in `Model.lora.targets`, which several layers may share
    used_share: float = 1  # of the tokens, those that pass through it
    mean: float = 0.0  # of the initial values, if they have a `std`
    parts: tuple[int, ...] = ()  # the lengths of the matrices that are fused along its third axis
    axes: Axes = ()  # of its first axes

    @property
    def layer_name(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_block_matrix(self) -> bool:
        return self.role in ("attention", "mlp")

    @property
    def is_row_parallel(self) -> bool:
        return self.split_axis == 0

    @property
    def bias(self) -> TensorSpec | None:
        return self.per_output(".bias") if self.has_bias else None

    def per_output(self, suffix: str) -> TensorSpec:
        """A vector with a value for each of this layer's outputs, sharded as those are."""
        return TensorSpec(
            self.layer_name + suffix,
            self.shape[1:] or self.shape,
            "vector",
            split_axis=self.split_axis - 1 if self.split_axis else None,
            trained=self.trained,
            origin=self.origin,
            expert=self.expert,
            used_share=self.used_share,
            axes=self.axes[1:] if self.shape[1:] else self.axes,
        )

    def lora_factors(self, rank: int) -> tuple[TensorSpec, TensorSpec]:
        """A and B. The one that has the weight's split axis is sharded along it."""
        (inputs, *outputs), axis = self.shape, self.split_axis
        a = TensorSpec(self.layer_name + LORA_A, (inputs, rank), "adapter", origin=Origin.ADDED)
        a = replace(a, expert=self.expert)
        b = replace(a, name=self.layer_name + LORA_B, shape=(rank, *outputs))
        a = replace(a, std=1 / math.sqrt(3 * inputs))  # that of peft's uniform values
        return (replace(a, split_axis=0), b) if axis == 0 else (a, replace(b, split_axis=axis))

    def with_companions(self) -> list[TensorSpec]:
        """This weight, its bias and its LoRA factors."""
        factors = self.lora_factors(self.lora.rank) if self.lora else ()
        return [self, *filter(None, [self.bias]), *factors]

    def shard_length(self, mp: Any) -> Any:
        """Of the split axis on one of `mp` ranks, with padding. `mp` may be an array of degrees."""
        return -(-self.shape[self.split_axis or 0] // (self.pad_to * mp)) * self.pad_to

    def shard_size(self, mp: Any) -> Any:
        """The values that one of `mp` tensor-parallel ranks holds."""
        if self.split_axis is None:
            return self.size
        if self.role != "vocabulary":
            return self.size / mp
        return self.size // self.shape[0] * self.shard_length(mp)
