"""What fleetx needs to know of any model that is a stack of like blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from fleetx.common.arithmetic import divisors
from fleetx.common.errors import either
from fleetx.spec.block import MoeSpec
from fleetx.spec.tensor import TensorSpec

Spec = TypeVar("Spec", bound="ModelSizes")
Tensors = dict[str, TensorSpec]  # by their layers' short names, in the order of the forward pass
# Four heads serve tensor and context parallelism together.
_SMALL_WIDTH, _SMALL_HEADS = 32, 4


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
        keys.pop("moe", None)  # only a spec that lists experts has one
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


@dataclass(frozen=True)
class Activations:
    """The bytes per token that one block keeps for backward, before any rank divides them."""

    input: float  # all that is kept under full recompute
    outside: float  # around attention and the MLP; only sequence parallelism divides these
    attention: float  # queries, keys, values and the result
    scores: float  # for each token that this one attends to, unless attention is fused
    mlp: float
    routed: float = 0.0  # what an MoE keeps besides; no rank divides it


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelSizes, ABC):
    """A subclass lists the tensors. The costs follow from them, for pre-norm blocks."""

    hidden_dropout_prob: float = 0.0
    moe: MoeSpec | None = None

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

    @property
    def key_value_heads(self) -> int:
        return self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def attention_width(self) -> int:
        return self.num_attention_heads * self.head_size

    def attended_span(self, span: int) -> float:
        """The length at which attention without a window would have as many scores per token."""
        return span

    def tensors(self) -> Tensors:
        """All of them, with biases and LoRA factors, by their names in a checkpoint."""
        blocks = map(self.block_tensors, range(self.num_layers))
        parts = self.embedding_tensors(), *blocks, self.head_tensors()
        return {tensor.name: tensor for part in parts for tensor in with_companions(part)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def block_matrices(self) -> list[TensorSpec]:
        return [tensor for tensor in self.block_tensors(0).values() if tensor.is_block_matrix]

    def used_share(self, tensor: TensorSpec) -> float:
        """Of the tokens, those that pass through it."""
        moe = self.moe
        return moe.top_k / moe.num_experts if moe and tensor.expert is not None else 1

    def output_table(self) -> TensorSpec | None:
        """The table that turns each token's hidden state into logits, if the model has one."""
        tied = (tensor for tensor in self.embedding_tensors().values() if tensor.tied)
        tables = (x for x in (*self.head_tensors().values(), *tied) if x.role == "vocabulary")
        return next(tables, None)

    def parameter_count(self, only_active: bool = False) -> int:
        """Without padding and adapters. The active ones are those that one token meets."""

        def count(tensors: Tensors) -> int:
            own = [x for x in with_companions(tensors) if x.role != "adapter"]
            return round(sum(x.size * (self.used_share(x) if only_active else 1) for x in own))

        ends = count(self.embedding_tensors()) + count(self.head_tensors())
        return ends + self.num_layers * count(self.block_tensors(0))

    def flops_per_token(self, span: int) -> float:
        """Of forward and backward, without recompute. `span` tokens attend to each other."""

        def flops(weight: TensorSpec | None) -> float:  # a frozen weight needs no gradient
            return (6.0 if weight.trained else 4.0) * weight.size if weight else 0.0

        matrices = self.block_matrices()
        block = sum(flops(matrix) * self.used_share(matrix) for matrix in matrices)
        if any(matrix.role == "attention" for matrix in matrices):
            block += (6.0 if self.fuses_attention else 12.0) * (
                self.attention_width * self.attended_span(span)
            )
        return self.num_layers * block + flops(self.output_table())

    def activations(self, value_bytes: int, on_gpu: bool) -> Activations:
        """After Korthikanti et al., "Reducing Activation Recomputation in Large Transformer
        Models" (2022), for any MLP, precision and dropout."""

        def inner_bytes(role: str) -> int:
            """The outputs of the first matmuls, and the input of the last."""
            if not (
                matrices := [x for x in self.block_matrices() if x.role == role and not x.expert]
            ):
                return 0
            *first, last = matrices
            return value_bytes * (sum(math.prod(x.shape[1:]) for x in first) + last.shape[0])

        mask_bytes = on_gpu and self.hidden_dropout_prob > 0  # a CPU recomputes its masks
        return Activations(
            input=value_bytes * self.hidden_size,
            # Each half keeps its norm's input, its first matmul's input, and a dropout mask.
            outside=2 * (2 * value_bytes + mask_bytes) * self.hidden_size,
            attention=inner_bytes("attention"),
            scores=value_bytes * self.num_attention_heads * bool(inner_bytes("attention")),
            mlp=inner_bytes("mlp"),
        )

    def layout_faults(
        self, mp: int, sep: int, pp: int, chunks: int, lengths: Mapping[str, int], sequence: bool
    ) -> Iterator[tuple[str, str]]:
        """Each axis that cannot divide the model or the splits' sample `lengths`, and why."""
        heads, inner = self.num_attention_heads, self.ffn_hidden_size
        for size, what in ((heads, f"{heads} attention heads"), (inner, "MLP's width")):
            if size % mp:
                usable = either(divisors(math.gcd(heads, inner)))
                yield "mp", f"is {mp}, which does not divide the {what}; use {usable}"
        if heads // mp % sep:
            yield "sep", f"is {sep}, which does not divide a rank's {heads // mp} attention heads"
        for split, length in lengths.items():
            if length % sep:
                yield "sep", f"is {sep}, which does not divide the {split} length of {length}"
            if sequence and length // sep % mp:
                own = f"{length // sep} {split} positions"
                yield "sequence", f"needs mp_degree {mp} to divide a rank's {own}"
        if self.num_layers < chunks:
            yield "pp", f"is {pp}, which makes {chunks} parts of only {self.num_layers} layers"


def with_companions(tensors: Tensors) -> list[TensorSpec]:
    return [tensor for weight in tensors.values() for tensor in weight.with_companions()]
