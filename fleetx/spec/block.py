"""One block: its token mixer, its feed-forward part and its norms.

Each part gives its own tensors, costs and layout constraints, so their readers need not know it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fleetx.spec.tensor import Axes, Axis, Role, TensorSpec

Shape = tuple[int, ...]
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

    def tensor(self, name: str, size: int, axis: Axis | None = "width") -> TensorSpec:
        return TensorSpec(f"{name}.weight", (size,), "norm", has_bias=not self.is_rms, axes=(axis,))


@dataclass(frozen=True)
class MoeSpec:
    """A router. The fields with a comment are its family's, and the rest are keys of `Model`."""

    num_experts: int
    top_k: int
    norm_topk_prob: bool
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    num_shared_experts: int = 0
    shared_ffn_hidden_size: int | None = None
    is_sigmoid: bool = False  # else the scores are a softmax
    has_selection_bias: bool = False  # it changes the choice of experts, but not their weights
    gates_shared: bool = False  # each token weighs the shared experts by a sigmoid
    # The router, the experts and the shared MLP have their own norms, and each expert a scale.
    stands_beside_mlp: bool = False

    def shared_size(self, expert_size: int) -> int:
        """The shared experts are one MLP of this width."""
        return self.shared_ffn_hidden_size or self.num_shared_experts * expert_size

    def shrunk(self) -> "MoeSpec":
        top_k, groups = min(self.top_k, 2), min(self.n_group, 2)
        small = replace(self, num_experts=4, top_k=top_k, n_group=groups, topk_group=1)
        return replace(small, shared_ffn_hidden_size=None)


@dataclass(frozen=True, kw_only=True)
class Branch(ABC):
    """What reads a block's residual stream, and adds to it."""

    width: int  # of that stream
    biased: tuple[str, ...] = ()  # the linear layers that have a bias
    std: float = 0.0  # of the initial weights
    output_std: float = 0.0  # of those that write to the stream

    inner_axis: ClassVar[Axis | None] = None  # the one that tensor parallelism splits

    @property
    def takes_pre_norm(self) -> bool:
        """Otherwise it reads the stream as it is, even in a block with pre-norms."""
        return True

    @abstractmethod
    def tensors(self, block: str) -> Tensors:
        """`block` starts their names."""

    @abstractmethod
    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations: ...

    @abstractmethod
    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism has to divide evenly, by its name in a message."""

    def _linear(
        self, module: str, key: str, role: Role, shape: Shape, axis: int | None, **fields: Any
    ) -> TensorSpec:
        name, std = f"{module}.{key}.weight", self.output_std if axis == 0 else self.std
        outputs = (self.inner_axis if n == axis else None for n in range(1, len(shape)))
        axes: Axes = (self.inner_axis, "width") if axis == 0 else ("width", *outputs)
        fields = {"target": key, "axes": axes} | fields
        return TensorSpec(name, shape, role, std, axis, key in self.biased, **fields)


@dataclass(frozen=True, kw_only=True)
class Mixer(Branch):
    """The branch in which tokens meet. Tensor and context parallelism divide its heads."""

    heads: int
    key_value_heads: int
    head_size: int

    inner_axis = "mixer"

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_size

    @property
    def exchanged_size(self) -> int:
        """About how many of a token's values context parallelism sends, there and back."""
        return 4 * self.inner_size

    @abstractmethod
    def products(self, span: int, is_fused: bool) -> float:
        """A token's multiply-adds in forward besides the matrices', among `span` tokens."""

    def cached_values(self, mp: Any) -> Any:
        """That one of `mp` ranks keeps of each token in decoding. `mp` may be an array."""
        return 2 * self.head_size * np.ceil(self.key_value_heads / mp)

    def state_values(self, mp: Any) -> Any:
        """The float32 values that it keeps of each whole sequence, besides those."""
        return 0 * mp

    def scores(self, span: int) -> int:
        """Those that it writes out for each token, unless it is fused."""
        return 0

    @property
    def intermediate_bytes(self) -> float:
        """Those that a GPU's stock ops make of a token, where the mixer has no fused op at all."""
        return 0

    def passing_bytes(self, tokens: Any, span: int, value_bytes: int) -> Any:
        """The most that a GPU holds while the mixer runs, beside what it keeps.

        `tokens` may be an array. A rank that has half of the heads counts half of its tokens.
        """
        return self.intermediate_bytes * tokens

    def split_sizes(self) -> dict[str, int]:
        return {f"{self.heads} attention heads": self.heads}

    def layout_faults(self, mp: int, sep: int) -> Iterator[tuple[str, str]]:
        if (own := self.heads // mp) % sep:
            yield "sep", f"is {sep}, which does not divide a rank's {own} attention heads"
        if self.key_value_heads % mp and self.width % mp:
            sizes = f"the {self.key_value_heads} key-value heads nor the width {self.width}"
            yield "mp", f"is {mp}, which divides neither {sizes}"

    def _per_head(self, name: str, **fields: Any) -> TensorSpec:
        return TensorSpec(name, (self.heads,), "vector", split_axis=0, axes=("mixer",), **fields)


@dataclass(frozen=True)
class BlockSpec:
    mixer: Mixer
    feed_forward: Branch
    norm: NormSpec = NormSpec()
    has_pre_norms: bool = True  # of each branch's input
    has_post_norms: bool = False  # of each branch's result, before it joins the stream
    layer_input: Branch | None = None  # a third branch, for the block's own embedding of a token
    has_scalar: bool = False  # it multiplies the block's result, and is stored but not trained

    @property
    def branches(self) -> list[Branch]:
        return [x for x in (self.mixer, self.feed_forward, self.layer_input) if x]

    @property
    def moe(self) -> MoeSpec | None:
        return getattr(self.feed_forward, "moe", None)

    def tensors(self, name: str) -> Tensors:
        def norm(key: str, is_there: bool) -> Tensors:
            return {key: self.norm.tensor(f"{name}.{key}", self.mixer.width)} if is_there else {}

        tensors: Tensors = {}
        for number, branch in enumerate(self.branches, 1):
            tensors |= norm(f"norm{number}", self.has_pre_norms and branch.takes_pre_norm)
            tensors |= branch.tensors(name) | norm(f"post_norm{number}", self.has_post_norms)
        if self.has_scalar:  # as a norm's weight, it starts at 1
            scalar = TensorSpec(f"{name}.layer_scalar.weight", (1,), "norm", trained=False)
            tensors["layer_scalar"] = scalar
        return tensors
