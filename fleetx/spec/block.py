"""One block: its token mixer, its feed-forward part and its norms.

Each part gives its own tensors, costs and layout constraints, so their readers need not know it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

from fleetx.spec.rope import RopeSpec
from fleetx.spec.tensor import Role, TensorSpec

Tensors = dict[str, TensorSpec]  # by their layers' short names, in the order of the forward pass


@dataclass(frozen=True)
class Activations:
    """The bytes per token that a block keeps for backward, before any rank divides them."""

    input: Any = 0  # all that is kept under full recompute
    outside: Any = 0  # around the mixer and the MLP; only sequence parallelism divides these
    attention: Any = 0  # the mixer's, such as queries, keys, values and the result
    scores: Any = 0  # for each token that this one attends to, unless attention is fused
    mlp: Any = 0
    routed: Any = 0  # what an MoE keeps besides; no rank divides it

    def __add__(self, other: "Activations") -> "Activations":
        return Activations(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class NormSpec:
    is_rms: bool = False  # else LayerNorm
    epsilon: float = 1e-5

    def tensor(self, name: str, width: int) -> TensorSpec:
        return TensorSpec(f"{name}.weight", (width,), "norm", has_bias=not self.is_rms)


@dataclass(frozen=True, kw_only=True)
class Branch(ABC):
    """What reads a block's residual stream, and adds to it."""

    width: int  # of that stream
    biased: tuple[str, ...] = ()  # the linear layers that have a bias
    std: float = 0.0  # of the initial weights
    output_std: float = 0.0  # of those that write to the stream

    @abstractmethod
    def tensors(self, block: str) -> Tensors:
        """`block` starts their names."""

    @abstractmethod
    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations: ...

    @abstractmethod
    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism has to divide evenly, by its name in a message."""

    def _linear(
        self, module: str, key: str, role: Role, shape: tuple[int, ...], axis: int, **fields: Any
    ) -> TensorSpec:
        name, std = f"{module}.{key}.weight", self.std if axis else self.output_std
        return TensorSpec(name, shape, role, std, axis, key in self.biased, **fields)


@dataclass(frozen=True, kw_only=True)
class Mixer(Branch):
    """The branch in which tokens meet. Tensor and context parallelism divide its heads."""

    heads: int
    key_value_heads: int
    head_size: int

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_size

    @abstractmethod
    def products(self, span: int, is_fused: bool) -> float:
        """A token's multiply-adds in forward besides the matrices', among `span` tokens."""

    def scores(self, span: int) -> int:
        """Those that it writes out for each token, unless it is fused."""
        return 0

    def split_sizes(self) -> dict[str, int]:
        return {f"{self.heads} attention heads": self.heads}

    def layout_faults(self, mp: int, sep: int) -> Iterator[tuple[str, str]]:
        if (own := self.heads // mp) % sep:
            yield "sep", f"is {sep}, which does not divide a rank's {own} attention heads"
        if self.key_value_heads % mp and self.width % mp:
            sizes = f"the {self.key_value_heads} key-value heads nor the width {self.width}"
            yield "mp", f"is {mp}, which divides neither {sizes}"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Mixer):
    window: int | None = None
    rope: RopeSpec | None = None
    qk_norm: NormSpec | None = None
    dropout: float = 0.0

    def tensors(self, block: str) -> Tensors:
        module, keys, size = f"{block}.self_attn", self.key_value_heads, self.head_size
        # Each key head has its group of queries, then its key, then its value.
        qkv, out = (self.width, keys, self.heads // keys + 2, size), (self.inner_size, self.width)
        tensors = {"qkv_proj": self._linear(module, "qkv_proj", "attention", qkv, 1)}
        if self.qk_norm:
            tensors |= {x: self.qk_norm.tensor(f"{module}.{x}", size) for x in ("q_norm", "k_norm")}
        return tensors | {"out_proj": self._linear(module, "out_proj", "attention", out, 0)}

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        qkv = (self.heads + 2 * self.key_value_heads) * self.head_size
        values = self.inner_size + (2 * qkv if self.qk_norm else qkv)
        # Dropout keeps a mask, and the scores that it leaves.
        score_bytes = 2 * value_bytes + 1 if self.dropout else value_bytes
        return Activations(attention=value_bytes * values, scores=score_bytes * self.heads)

    def products(self, span: int, is_fused: bool) -> float:
        """A fused kernel skips the future, and what lies before the window."""
        skipped = (span - min(self.window or span, span)) ** 2 / span
        return self.inner_size * (span - skipped if is_fused else 2 * span)

    def scores(self, span: int) -> int:
        return self.heads * span


@dataclass(frozen=True)
class MoeSpec:
    """The fields are keys of `Model.moe_configs`."""

    num_experts: int
    top_k: int
    norm_topk_prob: bool  # the chosen experts' probabilities are scaled to a sum of 1


@dataclass(frozen=True, kw_only=True)
class MlpSpec(Branch):
    inner_size: int
    activation: str = "gelu_new"
    is_gated: bool = False

    def tensors(self, block: str, **fields: Any) -> Tensors:
        width, inner = self.width, self.inner_size
        up = (width, 2, inner) if self.is_gated else (width, inner)  # the gate comes first
        return {
            "linear1": self._linear(block, "linear1", "mlp", up, len(up) - 1, **fields),
            "linear2": self._linear(block, "linear2", "mlp", (inner, width), 0, **fields),
        }

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        inputs = 2 if self.is_gated else 1  # of the activation
        # The CPU kernel recomputes its result, unless LoRA reads it. A GPU also keeps the gate's.
        results = inputs if on_gpu else 1 if has_lora else 0
        return Activations(mlp=value_bytes * self.inner_size * (inputs + results))

    def split_sizes(self) -> dict[str, int]:
        return {"MLP's width": self.inner_size}


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(MlpSpec):
    """A router, and several such MLPs."""

    moe: MoeSpec

    def tensors(self, block: str, **fields: Any) -> Tensors:
        count, share = self.moe.num_experts, self.moe.top_k / self.moe.num_experts
        shape = self.width, count
        tensors = {"router": TensorSpec(f"{block}.router.weight", shape, "router", self.std)}
        for expert in range(count):
            own = super().tensors(f"{block}.experts.{expert}", expert=expert, used_share=share)
            tensors |= {f"experts.{expert}.{key}": tensor for key, tensor in own.items()}
        return tensors

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        each = super().activations(value_bytes, on_gpu, has_lora).mlp
        # Each chosen expert's input and result, of which all tensor-parallel ranks have all.
        routed = (value_bytes + (value_bytes if on_gpu else 4)) * self.width
        return Activations(mlp=self.moe.top_k * each, routed=self.moe.top_k * routed)

    def split_sizes(self) -> dict[str, int]:
        return {"experts' width": self.inner_size}


@dataclass(frozen=True)
class BlockSpec:
    """A norm stands before each branch."""

    mixer: Mixer
    feed_forward: Branch
    norm: NormSpec = NormSpec()

    @property
    def moe(self) -> MoeSpec | None:
        return self.feed_forward.moe if isinstance(self.feed_forward, ExpertsSpec) else None

    def tensors(self, name: str) -> Tensors:
        return {
            "norm1": self.norm.tensor(f"{name}.norm1", self.mixer.width),
            **self.mixer.tensors(name),
            "norm2": self.norm.tensor(f"{name}.norm2", self.mixer.width),
            **self.feed_forward.tensors(name),
        }


def layer_of(key: str) -> str:
    """A key of `Tensors`, without the expert that has it."""
    return key.rpartition(".")[2]
