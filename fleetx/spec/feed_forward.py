"""The branches that take each token by itself: an MLP, experts, and a gated per-layer input."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from fleetx.spec.block import Activations, Branch, MoeSpec, NormSpec, Tensors
from fleetx.spec.tensor import TensorSpec

SELECTION_BIAS = ".selection_bias"  # it follows a router's name
_OWN_NORMS = "router_norm", "experts_norm", "experts_post_norm", "shared_norm", "shared_post_norm"


class Clamp(NamedTuple):
    """gpt-oss's GLU: gate x sigmoid(alpha x gate) x (up + 1), with gate and |up| cut at a limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class MlpSpec(Branch):
    inner_size: int
    activation: str = "gelu_new"
    is_gated: bool = False
    clamp: Clamp | None = None

    inner_axis = "mlp"

    def tensors(self, block: str, **more: Any) -> Tensors:
        width, inner = self.width, self.inner_size
        up = (width, 2, inner) if self.is_gated else (width, inner)  # the gate comes first
        return {
            "linear1": self._linear(block, "linear1", "mlp", up, len(up) - 1, **more),
            "linear2": self._linear(block, "linear2", "mlp", (inner, width), 0, **more),
        }

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        inputs = 2 if self.is_gated else 1  # of the activation
        # The CPU kernel recomputes its result, unless LoRA reads it. A GPU also keeps the gate's.
        results = inputs if on_gpu else 1 if has_lora else 0
        clamped = 1 if on_gpu and self.clamp else 0  # both halves, in place of the gate's result
        return Activations(mlp=value_bytes * self.inner_size * (inputs + results + clamped))

    def split_sizes(self) -> dict[str, int]:
        return {"MLP's width": self.inner_size}


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(MlpSpec):
    """A router, and several such MLPs."""

    moe: MoeSpec
    norm: NormSpec  # of those that it has beside an MLP

    @property
    def takes_pre_norm(self) -> bool:
        return not self.moe.stands_beside_mlp

    @property
    def shared(self) -> MlpSpec | None:
        """The MLP that every token passes."""
        size = self.moe.shared_size(self.inner_size)
        mlp = {field.name: getattr(self, field.name) for field in fields(MlpSpec)}
        return replace(MlpSpec(**mlp), inner_size=size) if size else None

    def tensors(self, block: str, **more: Any) -> Tensors:
        count, share = self.moe.num_experts, self.moe.top_k / self.moe.num_experts
        tensors = {"router": self._linear(block, "router", "router", (self.width, count), None)}
        if self.moe.has_selection_bias:
            name = f"{block}.router{SELECTION_BIAS}"
            tensors["selection_bias"] = TensorSpec(name, (count,), "vector", trained=False)
        for expert in range(count):
            own = super().tensors(f"{block}.experts.{expert}", expert=expert, used_share=share)
            tensors |= {f"experts.{expert}.{key}": tensor for key, tensor in own.items()}
        if self.shared:
            own = self.shared.tensors(f"{block}.shared")
            tensors |= {f"shared.{key}": tensor for key, tensor in own.items()}
        if self.shared and self.moe.gates_shared:
            shape = self.width, 1
            tensors["shared_gate"] = self._linear(block, "shared_gate", "router", shape, None)
        if self.moe.stands_beside_mlp:
            tensors |= {key: self.norm.tensor(f"{block}.{key}", self.width) for key in _OWN_NORMS}
            tensors["expert_scale"] = TensorSpec(f"{block}.expert_scale.weight", (count,), "norm")
        return tensors

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        moe, each = self.moe, super().activations(value_bytes, on_gpu, has_lora).mlp
        # No tensor-parallel rank divides the rest. Each chosen expert leaves a float32 result,
        # and its input, unless the CPU's kernel can read the token again.
        per_choice = (4 + (value_bytes if on_gpu or has_lora else 0)) * self.width
        # The router keeps its scores and their slopes, and the token in float32.
        token = 4 * self.width if value_bytes < 4 else 0
        gated = (value_bytes if on_gpu else 4) * self.width if moe.gates_shared else 0
        routed = moe.top_k * per_choice + 8 * moe.num_experts + token + gated
        if moe.stands_beside_mlp:  # the router's and the experts' inputs, and the post-norms'
            routed += (4 + 3 * value_bytes) * self.width
        kept = Activations(mlp=moe.top_k * each, routed=routed)
        if shared := self.shared:
            return kept + shared.activations(value_bytes, on_gpu, has_lora)
        return kept

    def split_sizes(self) -> dict[str, int]:
        shared = {"shared experts' width": self.shared.inner_size} if self.shared else {}
        return {"experts' width": self.inner_size} | shared


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(Branch):
    """A GLU whose second factor is the block's own embedding of the token. No rank divides it."""

    size: int
    activation: str

    @property
    def takes_pre_norm(self) -> bool:
        return False

    def tensors(self, block: str) -> Tensors:
        gate = self._linear(block, "input_gate", "mlp", (self.width, self.size), None)
        out = self._linear(block, "input_proj", "mlp", (self.size, self.width), None)
        out = replace(out, std=self.output_std, axes=(None, "width"))
        return {"input_gate": gate, "input_proj": out}

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        """With the inputs of its gate and its norm, and its share of the embedding's."""
        inner = (4 if on_gpu else 2) * self.size
        kept = value_bytes * (2 * self.width + inner + self.size)
        return Activations(input=value_bytes * 2 * self.size, outside=kept)

    def split_sizes(self) -> dict[str, int]:
        return {}
