"""What fleetx needs to know of any model that is a list of blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from fleetx.common.errors import InputError
from fleetx.spec.attention import AttentionSpec
from fleetx.spec.block import Activations, BlockSpec, Tensors
from fleetx.spec.feed_forward import MlpSpec
from fleetx.spec.tensor import LoraSpec, TensorSpec

Spec = TypeVar("Spec", bound="ModelSizes")
Listed = TypeVar("Listed", bound="ModelSpec")
# Four heads serve tensor and context parallelism together.
_SMALL_WIDTH, _SMALL_HEADS = 32, 4
_MOST_BLOCKS = 1 << 16  # that are compared one by one


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Fields have the names of their `Model` keys."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    ffn_hidden_size: int

    @classmethod
    def of(cls: type[Spec], model: Any, **given: Any) -> Spec:
        """Fields that are not `given` come from `config.model`, if it has a key of that name."""
        keys = {x.name: getattr(model, x.name) for x in fields(cls) if hasattr(model, x.name)}
        return cls(**keys | {"ffn_hidden_size": model.inner_size} | given)

    def size_keys(self) -> dict[str, int]:
        """The `Model` keys that decide which tensors exist, and their shapes."""
        return {field.name: getattr(self, field.name) for field in fields(ModelSizes)}

    def shrunk(self: Spec, chunks: int) -> Spec:
        """A copy that `verify` can train in seconds, in a pipeline of so many chunks."""
        has_usual_mlp = self.ffn_hidden_size == 4 * self.hidden_size
        return replace(
            self,
            # One block more than chunks, so that the chunks are unequal.
            num_layers=max(min(self.num_layers, chunks + 1), chunks),
            hidden_size=_SMALL_WIDTH,
            num_attention_heads=_SMALL_HEADS,
            ffn_hidden_size=(4 if has_usual_mlp else 3) * _SMALL_WIDTH,
        )


class FrozenSizes(NamedTuple):
    """Of a model that a run only asks."""

    spec: "ModelSpec"
    stored_type: str  # in which its weights are held, unless the keys name another


class BlockKind(NamedTuple):
    """Blocks that differ only in their tensors' names and initial values."""

    block: BlockSpec
    runs: list[range]  # their indices

    @property
    def first(self) -> int:
        return self.runs[0].start

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelSizes, ABC):
    """A subclass lists the tensors. The costs follow from them, for pre-norm blocks."""

    hidden_dropout_prob: float = 0.0

    fuses_attention: ClassVar[bool] = False  # it is causal, and stores no score matrix
    recomputes_attention: ClassVar[bool] = False  # else recompute always takes whole blocks

    @abstractmethod
    def embedding_tensors(self) -> Tensors:
        """Those before the first block."""

    @abstractmethod
    def block_tensors(self, index: int) -> Tensors: ...

    @abstractmethod
    def head_tensors(self) -> Tensors:
        """Those after the last block."""

    @abstractmethod
    def sample_length(self, max_seq_len: int | None) -> int:
        """The most tokens that a sample has, given `dataset.max_seq_len`."""

    def most_tokens(self) -> int:
        """Of a prompt and its completion together."""
        return self.sample_length(None)

    @property
    def stream_width(self) -> int:
        """The values of a token that pass from one chunk of a pipeline to the next."""
        return self.hidden_size

    def adapted(self, lora: LoraSpec) -> "ModelSpec":
        """The same model under LoRA, if it has that."""
        return self

    def block_spec(self, index: int) -> BlockSpec:
        """The sizes that its tensors show. A branch without matrices has a size of 0."""
        attention, mlp = (_matrices(self.block_tensors(index), x) for x in ("attention", "mlp"))
        mixed, inner = (x[-1].shape[x[-1].split_axis or 0] if x else 0 for x in (attention, mlp))
        width, heads = self.hidden_size, self.num_attention_heads if attention else 0
        keys, size = heads, mixed // self.num_attention_heads
        match attention[0].shape if attention else ():
            case _, groups, members, each if groups * (members - 2) * each == mixed:
                heads, keys, size = mixed // each, groups, each  # as `SelfAttention` takes them
        return BlockSpec(
            AttentionSpec(width=width, heads=heads, key_value_heads=keys, head_size=size),
            MlpSpec(width=width, inner_size=inner),
        )

    @cached_property
    def block_kinds(self) -> list[BlockKind]:
        """All blocks, grouped so that a sum over them need not visit each."""
        runs: dict[Hashable, list[range]] = {}
        for start, stop in pairwise([*self._borders(), self.num_layers]):
            runs.setdefault(self._kind_of(start), []).append(range(start, stop))
        return [BlockKind(self.block_spec(own[0].start), own) for own in runs.values()]

    @cached_property
    def last_border(self) -> int:
        """The last block with which a pipeline's chunk may start.

        Only hidden states pass between chunks, and shared keys and values serve to the last block.
        """
        mixers = (kind.block.mixer for kind in self.block_kinds)
        sources = (x.source for x in mixers if isinstance(x, AttentionSpec))
        return min((x for x in sources if x is not None), default=self.num_layers - 1)

    @property
    def expert_counts(self) -> set[int]:
        """Of the blocks that have experts."""
        return {kind.block.moe.num_experts for kind in self.block_kinds if kind.block.moe}

    @property
    def blocks_with_experts(self) -> int:
        return sum(kind.size for kind in self.block_kinds if kind.block.moe)

    def tensors(self) -> Tensors:
        """All of them, with biases and LoRA factors, by their names in a checkpoint."""
        blocks = map(self.block_tensors, range(self.num_layers))
        parts = self.embedding_tensors(), *blocks, self.head_tensors()
        return {tensor.name: tensor for part in parts for tensor in with_companions(part)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def output_table(self) -> TensorSpec | None:
        """The table that turns each token's hidden state into logits, if the model has one."""
        tied = (tensor for tensor in self.embedding_tensors().values() if tensor.tied)
        tables = (x for x in (*self.head_tensors().values(), *tied) if x.role == "vocabulary")
        return next(tables, None)

    def parameter_count(self, only_active: bool = False) -> int:
        """Without padding and adapters. The active ones are those that one token meets."""

        def count(tensors: Tensors) -> int:
            own = [x for x in with_companions(tensors) if x.role != "adapter"]
            return round(sum(x.size * (x.used_share if only_active else 1) for x in own))

        ends = count(self.embedding_tensors()) + count(self.head_tensors())
        return ends + sum(x.size * count(self.block_tensors(x.first)) for x in self.block_kinds)

    def flops_per_token(self, span: int) -> float:
        """Of forward and backward, without recompute. `span` tokens attend to each other."""

        def flops(weight: TensorSpec) -> float:  # a frozen weight needs no gradient
            return (6.0 if weight.trained else 4.0) * weight.size * weight.used_share

        def of_block(kind: BlockKind) -> float:
            matrices = _matrices(self.block_tensors(kind.first), "attention", "mlp")
            products = kind.block.mixer.products(span, self.fuses_attention)
            return sum(map(flops, matrices)) + 6 * products

        table = self.output_table()
        blocks = sum(kind.size * of_block(kind) for kind in self.block_kinds)
        first = sum(map(flops, _matrices(self.embedding_tensors(), "mlp")))
        return first + blocks + (flops(table) if table else 0)

    def activations(self, value_bytes: int, on_gpu: bool) -> Activations:
        """A field in which the blocks differ is an array, with a value for each of `block_kinds`.

        After Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models"
        (2022), for any MLP, precision and dropout.
        """
        mask_bytes = 1 if on_gpu and self.hidden_dropout_prob else 0  # a CPU recomputes its masks

        def around(block: BlockSpec) -> Activations:
            # Each branch keeps its norms' inputs, its first matmul's input, and a dropout mask.
            kept = (1 + block.has_pre_norms + block.has_post_norms) * value_bytes + mask_bytes
            return Activations(value_bytes * self.hidden_size, outside=2 * kept * self.hidden_size)

        each = (
            around(x.block) + self._within_branches(x, value_bytes, on_gpu)
            for x in self.block_kinds
        )
        by_field = zip(*map(astuple, each), strict=True)
        return Activations(*(np.array(x) if len(set(x)) > 1 else x[0] for x in by_field))

    def shrunk(self: Listed, chunks: int) -> Listed:
        """It reaches to the first block of each kind."""
        small = super().shrunk(chunks)
        return replace(small, num_layers=max(small.num_layers, self.block_kinds[-1].first + 1))

    def _borders(self) -> Sequence[int]:
        """In order, the blocks that may differ from the one before."""
        return range(listable(self.num_layers))

    def _kind_of(self, index: int) -> Hashable:
        return repr([replace(x, name="", std=0) for x in self.block_tensors(index).values()])

    def _within_branches(self, kind: BlockKind, value_bytes: int, on_gpu: bool) -> Activations:
        def kept(role: str) -> int:
            """The outputs of the first matmuls, and the input of the last."""
            if not (matrices := _matrices(self.block_tensors(kind.first), role)):
                return 0
            *first, last = matrices
            return value_bytes * (sum(math.prod(x.shape[1:]) for x in first) + last.shape[0])

        scores = value_bytes * kind.block.mixer.heads
        return Activations(attention=kept("attention"), scores=scores, mlp=kept("mlp"))


def listable(layers: int) -> int:
    """The number of blocks, for code that visits each."""
    if layers > _MOST_BLOCKS:
        raise InputError(f"Model.num_layers is {layers:,}, above {_MOST_BLOCKS:,}")
    return layers


def with_companions(tensors: Tensors) -> list[TensorSpec]:
    return [tensor for weight in tensors.values() for tensor in weight.with_companions()]


def _matrices(tensors: Tensors, *roles: str) -> list[TensorSpec]:
    return [tensor for tensor in tensors.values() if tensor.role in roles]
