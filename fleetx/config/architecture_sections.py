"""The keys within `Model` that describe a part of the architecture: RoPE's scaling, and experts."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from fleetx.config.fields import Count, Natural, NonNegative, Positive, Section, key
from fleetx.spec.rope import ROPE_KEYS


class RopeScalingConfig(Section):
    rope_type: Literal["linear", "llama3", "yarn", "longrope"] | None = key(
        None, "Stretches the context. If unset, the pretrained model's, or else `yarn`."
    )
    factor: Positive = Field(description="Multiplies the unstretched length.")
    original_max_position_embeddings: Count | None = key(
        None, "The unstretched length, except for `linear`. If unset, the pretrained model's."
    )
    low_freq_factor: Positive | None = key(
        None, "`llama3` fully slows channels that turn fewer times in that length. If unset, 1."
    )
    high_freq_factor: Positive | None = key(
        None, "`llama3` keeps channels that turn more times. If unset, 4."
    )
    beta_slow: Positive | None = key(None, "YaRN's `low_freq_factor`. If unset, 1.")
    beta_fast: Positive | None = key(None, "YaRN's `high_freq_factor`. If unset, 32.")
    truncate: bool | None = key(None, "Rounds YaRN's limits to whole channels. If unset, `true`.")
    attention_factor: Positive | None = key(
        None, "Multiplies the turned channels. If unset, for YaRN 1 + 0.1 ln `factor`."
    )
    mscale: NonNegative | None = key(None, "DeepSeek's weight for that logarithm.")
    mscale_all_dim: NonNegative | None = key(None, "DeepSeek's weight for it in all channels.")
    short_factor: tuple[Positive, ...] | None = key(None, "LongRoPE's divisor for each frequency.")
    long_factor: tuple[Positive, ...] | None = key(
        None, "Its divisors in sequences beyond the unstretched length."
    )

    @property
    def is_complete(self) -> bool:
        """Else pretrained weights have to supply the rest."""
        if not self.rope_type:
            return False
        return bool(self.original_max_position_embeddings or not ROPE_KEYS[self.rope_type])

    @model_validator(mode="after")
    def _check(self) -> "RopeScalingConfig":
        own = ROPE_KEYS[self.rope_type] if self.rope_type else self.model_fields_set
        if foreign := sorted(self.model_fields_set - {"rope_type", "factor", *own}):
            raise ValueError(f"{self.rope_type} has no {foreign[0]}")
        if self.rope_type == "longrope" and not (self.short_factor and self.long_factor):
            raise ValueError("longrope needs short_factor and long_factor")
        if (self.low_freq_factor or 1) >= (self.high_freq_factor or 4):
            raise ValueError("low_freq_factor should be below high_freq_factor")
        return self


class MoeConfig(Section):
    num_experts: Annotated[Count, Field(le=4096)] | None = key(
        None, "Experts per block, over all ranks. If unset, the family's."
    )
    top_k: Count | None = key(None, "Experts per token. If unset, the family's.")
    norm_topk_prob: bool | None = key(
        None,
        "Scales the chosen experts' weights to sum to 1. If unset, `true`, except for Qwen and "
        "top-1 `gpt2`.",
    )
    routed_scaling_factor: Positive | None = key(None, "Multiplies those weights (DeepSeek, GLM).")
    n_group: Count | None = key(None, "Groups of experts (DeepSeek, GLM). If unset, 1.")
    topk_group: Count | None = key(None, "The groups from which a token chooses. If unset, 1.")
    num_shared_experts: Natural | None = key(
        None, "Experts that every token passes (DeepSeek, ERNIE, GLM)."
    )
    shared_ffn_hidden_size: Count | None = key(
        None, "The width of the shared expert (Granite 4, Qwen2-MoE)."
    )
