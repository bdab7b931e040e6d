"""The keys of `Model`."""

from dataclasses import replace
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fleetx.config.data_section import RowKind
from fleetx.config.fields import (
    BelowOne,
    Count,
    Limit,
    Listed,
    Natural,
    Positive,
    Section,
    key,
    spelt,
)
from fleetx.spec.block import MoeSpec
from fleetx.spec.families import FAMILIES, Family

ActivationName = Literal["gelu_new", "gelu", "relu", "silu"]
DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
LinearName = Literal["qkv_proj", "out_proj", "linear1", "linear2"]
LossName = Literal["CrossEntropyLoss", "MSELoss", "L1Loss"]
MetricName = Literal["Accuracy", "AccuracyAndF1", "Mcc", "PearsonAndSpearman"]
MODULES = ["GPTModule", "GPTFinetuneModule", "GPTGenerationModule", "GPTEvalModule"]
# Each of ours, with the rows that it reads.
OBJECTIVES: dict[str, RowKind] = {
    "pretrain": "text",
    "sft": "chats",
    "dpo": "preferences",
    "classify": "labelled",
}
Day = Annotated[str, AfterValidator(lambda text: date.fromisoformat(text).isoformat())]
ROPE_KEYS = {
    "linear": (),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
        "truncate",
    ),
}


class RopeScalingConfig(Section):
    rope_type: Literal["linear", "llama3", "yarn"] = Field(description="Stretches the context.")
    factor: Positive = Field(description="Multiplies the context length.")
    original_max_position_embeddings: Count | None = key(
        None, "The unstretched length, for `llama3` and `yarn`."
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
        None, "YaRN multiplies queries and keys by this. If unset, 1 + 0.1 ln `factor`."
    )

    @model_validator(mode="after")
    def _check(self) -> "RopeScalingConfig":
        own = ROPE_KEYS[self.rope_type]
        if foreign := sorted(self.model_fields_set - {"rope_type", "factor", *own}):
            raise ValueError(f"{self.rope_type} has no {foreign[0]}")
        if own and not self.original_max_position_embeddings:
            raise ValueError(f"{self.rope_type} needs original_max_position_embeddings")
        if (self.low_freq_factor or 1) >= (self.high_freq_factor or 4):
            raise ValueError("low_freq_factor should be below high_freq_factor")
        return self


def _dropout(where: str) -> Any:
    return Field(
        default_factory=lambda keys: FAMILIES[keys["architecture"]].dropout,
        description=f"Dropout {where}. If unset, 0; `gpt2`: 0.1.",
    )


class LoraConfig(Section):
    rank: Count = key(8, "The adapters' rank. Any `lora` key turns [LoRA](lora.md) on.")
    alpha: Positive = key(16.0, "Scales the update by `alpha` / `rank`.")
    targets: Annotated[Listed[LinearName], Field(min_length=1)] = key(
        ["qkv_proj", "out_proj", "linear1", "linear2"],
        "The layers that get adapters. `linear1` includes an MLP's gate.",
    )
    dropout: BelowOne = key(0.0, "Dropout before the adapters, except in experts.")
    train_embeddings: bool | None = key(
        None, "Also trains the embedding and the head. If unset, only to learn a special token."
    )


class MoeConfig(Section):
    num_experts: Annotated[Count, Field(le=4096)] | None = key(
        None, "Experts per block, over all ranks. If unset, 8; `qwen3_moe`: 128."
    )
    top_k: Count | None = key(None, "Experts per token. If unset, 2; `qwen3_moe`: 8.")
    norm_topk_prob: bool | None = key(
        None,
        "Scales the chosen experts' probabilities to sum to 1. If unset, `true`, except for "
        "`qwen3_moe` and top-1 `gpt2`.",
    )


class DpoConfig(Section):
    beta: Positive = key(0.1, "Higher values keep the model closer to its reference.")


class LossChoice(Section):
    name: LossName | None = key(None, "A classifier's loss. If unset, the other split's or task's.")


class LossConfig(Section):
    train: LossChoice = LossChoice()
    eval: LossChoice = LossChoice()


class MetricChoice(Section):
    name: MetricName | None = key(
        None, "A classifier's metric. If unset, for `eval`, that of `train` or the task."
    )


class MetricConfig(Section):
    train: MetricChoice = MetricChoice()
    eval: MetricChoice = MetricChoice()


class ModelConfig(Section):
    module: Annotated[str, BeforeValidator(partial(spelt, words=MODULES))] = key(
        "GPTModule",
        "`GPTModule`, `GPTFinetuneModule`, `GPTGenerationModule`, `GPTEvalModule`, or "
        "[your own](modules.md) as `package.file.Class`.",
    )
    objective: Annotated[str, BeforeValidator(partial(spelt, words=[*OBJECTIVES]))] | None = key(
        None,
        "`pretrain`, `sft`, `dpo`, `classify`, or [your own](objectives.md) as "
        "`package.file.Class`. If unset, from `dataset.name`.",
    )
    name: Literal["GPT", "GPT-cn"] = key("GPT", "`GPT-cn` defaults to a Chinese tokenizer.")
    pretrained: str | None = key(
        None,
        "Starts from [these weights](weights.md#keys-beside-the-weights), with their architecture "
        "and tokenizer: a hub name, run, folder or file.",
    )
    revision: str | None = key(None, "The hub model's branch, tag or commit.")
    architecture: Literal[tuple(FAMILIES)] = key(  # type: ignore[valid-type]
        "gpt2", "The [family](models.md), which sets other defaults."
    )
    tokenizer: str | None = key(
        None, "A hub name, folder, `tokenizer.json`, or `bytes`. If unset, GPT-2's."
    )
    chat_template: str | None = key(
        None,
        "A Jinja file, or the model whose [template](chats.md#templates) to use. If unset, the "
        "tokenizer's.",
    )
    chat_date: Day | None = key(
        None, "The date that templates see. If unset, today, or the run's first day."
    )
    vocab_size: Count | None = key(None, "Rows of the embedding. If unset, the tokenizer's.")
    vocab_size_divisible_unit: Count = key(
        128, "Pads the embedding to a multiple of this x `mp_degree`."
    )
    hidden_size: Count = key(768, "The residual stream's width.")
    num_layers: Count = key(12, "Transformer blocks.")
    num_attention_heads: Count = key(12, "Query heads.")
    num_key_value_heads: Count | None = key(
        None, "Key and value heads. If unset, one per query head."
    )
    head_dim: Count | None = key(None, "A head's width. If unset, width / heads; `qwen3`: 128.")
    ffn_hidden_size: Count | None = key(
        None, "The width of an MLP or expert. If unset, 4 x width, or about 8/3 x if gated."
    )
    activation: ActivationName | None = key(
        None, "`gelu_new` is the tanh approximation. If unset, `silu`; `gpt2`: `gelu_new`."
    )
    max_position_embeddings: Count = key(1024, "The longest sequence, before `rope_scaling`.")
    rope_theta: Annotated[float, Field(gt=1)] | None = key(
        None, "RoPE's base. If unset, 1e4; `mixtral`: 1e6."
    )
    rope_scaling: RopeScalingConfig | None = None
    sliding_window: Limit | None = key(
        None, "A token attends to this many tokens; -1 for all. If unset, -1; `mistral`: 4096."
    )
    full_attention_layers: list[Natural] | None = key(None, "Qwen's blocks that have no window.")
    norm_epsilon: Positive | None = key(
        None, "Added to a norm's variance. If unset, 1e-6; `gpt2`, `mixtral`: 1e-5."
    )
    tie_word_embeddings: bool | None = key(
        None, "Uses the embedding as the output head. If unset, only for `gpt2`."
    )
    attention_bias: bool | None = key(None, "Adds biases to attention.")
    mlp_bias: bool | None = key(None, "Adds biases to Llama's MLP.")
    moe_configs: MoeConfig | None = None
    mlp_only_layers: list[Natural] | None = key(None, "Qwen3-MoE's blocks that have a dense MLP.")
    dense_ffn_hidden_size: Count | None = key(
        None, "The width of those MLPs. If unset, about 8/3 x width."
    )
    embedding_multiplier: Positive | None = key(None, "Multiplies the token embeddings (Granite).")
    residual_multiplier: Positive | None = key(None, "Multiplies each sublayer's output (Granite).")
    attention_multiplier: Positive | None = key(
        None, "Multiplies the attention scores (Granite). If unset, 1 / sqrt(`head_dim`)."
    )
    logits_scaling: Positive | None = key(None, "Divides the logits (Granite).")
    initializer_range: Positive = key(0.02, "The initial weights' standard deviation.")
    hidden_dropout_prob: BelowOne = _dropout("after the embeddings and each sublayer")
    attention_probs_dropout_prob: BelowOne = _dropout("of attention weights")
    fuse_attn_qkv: bool = key(True, "Computes queries, keys and values in one projection.")
    use_flash_attn: bool = key(True, "Uses Paddle's fused attention on a GPU.")
    use_recompute: bool = key(False, "Saves memory by gradient checkpointing.")
    recompute_granularity: Literal["full", "full_attn", "core_attn"] = key(
        "full", "Recomputes the block, attention with its projections, or attention alone."
    )
    no_recompute_layers: list[Natural] = key([], "Blocks that keep their activations.")
    sequence_parallel: bool = key(False, "Also divides the tokens among tensor-parallel ranks.")
    virtual_pp_degree: Count = key(1, "Interleaved model chunks per pipeline stage.")
    num_classes: Count | None = key(
        None, "A classifier's outputs; 1 for regression. If unset, from the labels."
    )
    labels: list[str] | None = key(None, "The classes' names, in order. If unset, from the data.")
    lead_in: bool | None = key(None, "Starts a classifier's texts with BOS or EOS, and a space.")
    loss: LossConfig | None = None
    metric: MetricConfig | None = None
    lora: LoraConfig | None = None
    dpo: DpoConfig | None = None
    options: dict[str, Any] | None = key(None, "The keys of your own objective or module.")

    @property
    def is_built_in(self) -> bool:
        return self.module in MODULES

    @property
    def own_objective(self) -> str | None:
        return None if self.objective in OBJECTIVES else self.objective

    @property
    def chat_day(self) -> date | None:
        return date.fromisoformat(self.chat_date) if self.chat_date else None

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    @property
    def moe(self) -> MoeSpec | None:
        """The family's default with the keys of `moe_configs`."""
        if not self.moe_configs:
            return self.family.moe
        # One expert's weight would always be 1, and the router would get no gradient.
        usual = self.family.moe or MoeSpec(8, 2, norm_topk_prob=self.moe_configs.top_k != 1)
        return replace(usual, **self.moe_configs.model_dump(exclude_none=True))

    @property
    def inner_size(self) -> int:
        return self.ffn_hidden_size or self.family.default_inner_size(self.hidden_size)
