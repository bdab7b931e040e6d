"""The mixers that keep one state of a fixed size for a whole sequence."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetx.spec.block import Activations, Mixer, NormSpec, Shape, Tensors
from fleetx.spec.tensor import Role, TensorSpec

# A head's state starts out decaying by rate x step per token. Their logarithms have the mean and
# the deviation of Mamba 2's, which draws rates from 1 to 16, and steps from 0.001 to 0.1.
_LOG_RATE, _LOG_STEP = {"mean": 1.96, "std": 0.68}, {"mean": -4.6, "std": 1.33}
DELTA_EPSILON = 1e-6  # under the root by which the delta rule divides its queries and keys
STRETCH = 192  # a CPU keeps the delta rule's state for backward after every so many tokens
HEAD_TOKENS = 1 << 16  # a GPU takes so many of its value heads x tokens at a time
# The stock ops' peak in backward, for each token and channel of a head.
_DELTA_BYTES, _CONVOLUTION_BYTES = 230, 48


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(Mixer):
    taps: int  # the tokens that its causal convolution spans

    @property
    @abstractmethod
    def independent(self) -> str:
        """The `key_value_heads` parts that never meet within the mixer, for messages."""

    def cached_values(self, mp: Any) -> Any:
        return 0 * mp

    def split_sizes(self) -> dict[str, int]:
        return {self.independent: self.key_value_heads}

    def layout_faults(self, mp: int, sep: int) -> Iterator[tuple[str, str]]:
        own, rest = divmod(self.key_value_heads, mp)
        if own % sep and not rest:
            share = f"a rank's {own} of " if mp > 1 else ""
            yield "sep", f"is {sep}, which does not divide {share}the {self.independent}"

    def _filter(self, module: str, channels: Shape, parts: Shape = ()) -> TensorSpec:
        """Its last tap meets the token itself. It has the deviation of PyTorch's default."""
        shape, std = (self.taps, *channels), 1 / math.sqrt(3 * self.taps)
        name, has_bias = f"{module}.conv.weight", "conv" in self.biased
        return TensorSpec(
            name, shape, "vector", std, 1, has_bias, parts=parts, axes=(None, "mixer")
        )


@dataclass(frozen=True, kw_only=True)
class DeltaRuleSpec(RecurrentSpec):
    """Gated DeltaNet (Yang et al., 2024). `heads` and `head_size` are those of its values.

    Each value head's state is a matrix from keys to values. Consecutive value heads share one of
    the `key_value_heads` queries and keys.
    """

    key_size: int
    norm: NormSpec  # of each head's result

    @property
    def independent(self) -> str:
        return f"{self.key_value_heads} key heads of linear attention"

    @property
    def group(self) -> int:
        return self.heads // self.key_value_heads

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, keys and values."""
        return 2 * self.key_value_heads * self.key_size + self.inner_size

    @property
    def exchanged_size(self) -> int:
        return self.channels + 2 * self.inner_size + 2 * self.heads

    def tensors(self, block: str) -> Tensors:
        module, keys = f"{block}.linear_attn", self.key_value_heads

        def by_key_head(key: str, role: Role, *parts: int) -> Tensors:
            shape = self.width, keys, sum(parts)
            return {key: self._linear(module, key, role, shape, 1, target="qkv_proj", parts=parts)}

        values, out = self.group * self.head_size, (self.inner_size, self.width)
        qkv = self.key_size, self.key_size, values
        return {
            # A query, a key, the group's values, and the gates z of the group's results.
            **by_key_head("qkvz_proj", "attention", *qkv, values),
            # b sets how strongly a token writes to each state, and a how fast that decays.
            **by_key_head("ba_proj", "router", self.group, self.group),
            "conv": self._filter(module, (keys, sum(qkv)), qkv),
            "A_log": self._per_head(f"{module}.A_log", **_LOG_RATE),
            "dt_bias": self._per_head(f"{module}.dt_bias", **_LOG_STEP),
            "gated_norm": self.norm.tensor(f"{module}.gated_norm", self.head_size, None),
            "out_proj": self._linear(module, "out_proj", "attention", out, 0),
        }

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        """The projections and the result. Backward computes all that lies between again."""
        gates = 2 * self.heads * (value_bytes if on_gpu else 4)
        kept = value_bytes * (self.channels + 2 * self.inner_size) + gates
        return Activations(attention=kept + (0 if on_gpu else 4 * self.state_values(1) / STRETCH))

    @property
    def intermediate_bytes(self) -> float:
        return _DELTA_BYTES * self.heads * (self.key_size + self.head_size) / 2

    def passing_bytes(self, tokens: Any, span: int, value_bytes: int) -> Any:
        """A GPU takes some key heads at a time, and at least one."""
        at_once = np.maximum(HEAD_TOKENS / self.heads, tokens / self.key_value_heads)
        return self.intermediate_bytes * np.minimum(tokens, at_once)

    def products(self, span: int, is_fused: bool) -> float:
        """A token reads the state with its key, writes to it, and reads it with its query."""
        return 3 * self.key_size * self.inner_size + self.taps * self.channels

    def state_values(self, mp: Any) -> Any:
        return (self.key_size * self.inner_size + (self.taps - 1) * self.channels) / mp


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec(RecurrentSpec):
    """LFM2's: C x conv(B x input), for three projections. Each channel is a head of size 1."""

    @property
    def independent(self) -> str:
        return f"{self.inner_size} channels of the convolution"

    def tensors(self, block: str) -> Tensors:
        module, size = f"{block}.short_conv", self.inner_size
        gated = self.width, 3, size  # B, C and the input
        return {
            "in_proj": self._linear(module, "in_proj", "attention", gated, 2, target="qkv_proj"),
            "conv": self._filter(module, (size,)),
            "out_proj": self._linear(module, "out_proj", "attention", (size, self.width), 0),
        }

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        return Activations(attention=value_bytes * 4 * self.inner_size)

    @property
    def intermediate_bytes(self) -> float:
        return _CONVOLUTION_BYTES * self.inner_size

    def products(self, span: int, is_fused: bool) -> float:
        return self.taps * self.inner_size

    def state_values(self, mp: Any) -> Any:
        return (self.taps - 1) * self.inner_size / mp
