"""The mixers that attend."""

from dataclasses import dataclass, replace
from typing import Any

from fleetx.spec.block import Activations, Mixer, NormSpec, Tensors
from fleetx.spec.rope import RopeSpec

_LATENT_NORM = NormSpec(is_rms=True, epsilon=1e-6)  # whatever the model's other norms have
LARGEST_FUSED_HEAD = 256  # of a GPU's fused attention
QUERY_BLOCK = 512  # without that, a GPU takes so many queries at a time
_SCORE_COPIES = 4  # their softmax has them before and after, each with a gradient


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Mixer):
    window: int | None = None
    rope: RopeSpec | None = None
    qk_norm: NormSpec | None = None
    norms_across_heads: bool = False  # one norm spans all queries, and one all keys
    qk_norm_start: float | None = None  # the initial weights lie near this, and are not ones
    has_sinks: bool = False  # each head's softmax has one more, learnt score
    dropout: float = 0.0
    is_gated: bool = False  # the sigmoid of a further projection multiplies the heads' results
    norms_values: bool = False  # as `qk_norm` does, but without weights
    keys_are_values: bool = False  # one projection gives both, before their norms and RoPE
    source: int | None = None  # the block whose keys and values it takes, for lack of its own
    is_source: bool = False  # later blocks take its keys and values

    @property
    def other_members(self) -> int:
        """Of a key and a value, how many the block projects."""
        if self.source is not None:
            return 0
        return 1 if self.keys_are_values else 2

    @property
    def projection(self) -> str:
        """The key of the tensor that makes those and the queries."""
        return ("q_proj", "qk_proj", "qkv_proj")[self.other_members]

    def tensors(self, block: str) -> Tensors:
        module, keys, size = f"{block}.self_attn", self.key_value_heads, self.head_size
        # Each key head has its queries, each followed by its gate if any, then its key and its
        # value. Without keys, each query stands alone.
        groups = keys if self.other_members else self.heads
        parts = self.heads // groups * (2 if self.is_gated else 1), *[1] * self.other_members
        shape = self.width, groups, sum(parts), size
        first = self._linear(module, self.projection, "attention", shape, 1, target="qkv_proj")
        tensors = {self.projection: replace(first, has_bias="qkv_proj" in self.biased, parts=parts)}
        if self.qk_norm:
            normed = {"q_norm": self.heads} | ({"k_norm": keys} if self.other_members else {})
            for key, heads in normed.items():
                name, start = f"{module}.{key}", self.qk_norm_start
                if self.norms_across_heads:
                    norm = self.qk_norm.tensor(name, size * heads, "mixer")
                else:
                    norm = self.qk_norm.tensor(name, size, None)
                tensors[key] = replace(norm, mean=start, std=start * self.std) if start else norm
        if self.has_sinks:
            tensors["sinks"] = self._per_head(f"{module}.sinks")
        out = self._linear(module, "out_proj", "attention", (self.inner_size, self.width), 0)
        return tensors | {"out_proj": out}

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        qkv = (self.heads + 2 * self.key_value_heads) * self.head_size
        values = self.inner_size + (2 * qkv if self.qk_norm else qkv)
        values += 2 * self.inner_size if self.is_gated else 0  # the gates, and what they leave
        scores = self.heads * _score_bytes(value_bytes, self.dropout)
        return Activations(attention=value_bytes * values, scores=scores)

    def cached_values(self, mp: Any) -> Any:
        return super().cached_values(mp) if self.source is None else 0 * mp

    def passing_bytes(self, tokens: Any, span: int, value_bytes: int) -> Any:
        if self.head_size <= LARGEST_FUSED_HEAD:
            return 0 * tokens
        keys = min(span, (self.window or span) + QUERY_BLOCK)
        scores = tokens * self.heads * min(QUERY_BLOCK, span) * keys / span
        return _SCORE_COPIES * value_bytes * scores

    def products(self, span: int, is_fused: bool) -> float:
        """A fused kernel skips the future, and what lies before the window."""
        skipped = (span - min(self.window or span, span)) ** 2 / span
        return self.inner_size * (span - skipped if is_fused else 2 * span)

    def scores(self, span: int) -> int:
        return self.heads * span


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(Mixer):
    """DeepSeek's. Each head's keys and values are expanded from one small latent.

    A query or key has `head_size` channels. RoPE turns the last ones, and all keys share those.
    """

    query_rank: int | None  # None where the queries come from one matrix
    rank: int  # of the latent
    value_size: int
    rope: RopeSpec  # its `head_size` counts only the turned channels
    scale: float  # of the scores
    dropout: float = 0.0
    norm: NormSpec = _LATENT_NORM

    @property
    def inner_size(self) -> int:
        return self.heads * self.value_size

    @property
    def own_key_size(self) -> int:
        """The channels of a head's key that come from the latent."""
        return self.head_size - self.rope.head_size

    @property
    def padded_size(self) -> int:
        """Of queries, keys and values on a GPU, whose fused ops take one size for all."""
        return -(-max(self.head_size, self.value_size) // 8) * 8

    def tensors(self, block: str) -> Tensors:
        module, turned = f"{block}.self_attn", self.rope.head_size

        def linear(
            key: str, inputs: int, outputs: int, axis: int | None = 1, **more: Any
        ) -> Tensors:
            shape, more = (inputs, outputs), more | {"target": "qkv_proj"}
            return {key: self._linear(module, key, "attention", shape, axis, **more)}

        def low_rank(name: str, rank: int, beside: int, size: int) -> Tensors:
            down = linear(f"{name}_a_proj", self.width, rank + beside, None)  # too small to split
            norm = {f"{name}_a_norm": self.norm.tensor(f"{module}.{name}_a_norm", rank, None)}
            up = linear(f"{name}_b_proj", rank, self.heads * size, axes=(None, "mixer"))
            return down | norm | up

        if self.query_rank:
            queries = low_rank("q", self.query_rank, 0, self.head_size)
        else:
            queries = linear("q_proj", self.width, self.heads * self.head_size)
        keys = low_rank("kv", self.rank, turned, self.own_key_size + self.value_size)
        out = self._linear(module, "out_proj", "attention", (self.inner_size, self.width), 0)
        return queries | keys | {"out_proj": out}

    def activations(self, value_bytes: int, on_gpu: bool, has_lora: bool) -> Activations:
        latents = 2 * ((self.query_rank or 0) + self.rank)  # before and after their norms
        if on_gpu:  # the result is kept with its padding and without
            each = 4 * self.padded_size + self.value_size
        else:  # the shared key is kept once
            each = self.head_size + self.own_key_size + 2 * self.value_size
            latents += self.rope.head_size
        return Activations(
            outside=value_bytes * latents,
            attention=value_bytes * self.heads * each,
            scores=self.heads * _score_bytes(value_bytes, self.dropout),
        )

    def products(self, span: int, is_fused: bool) -> float:
        return self.heads * (self.head_size + self.value_size) * (span / 2 if is_fused else span)

    def cached_values(self, mp: Any) -> Any:
        return self.rank + self.rope.head_size + 0 * mp

    def scores(self, span: int) -> int:
        return self.heads * span


def _score_bytes(value_bytes: int, dropout: float) -> int:
    """Dropout keeps a mask, and the scores that it leaves."""
    return 2 * value_bytes + 1 if dropout else value_bytes
