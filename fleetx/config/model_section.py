"""The keys of `Model`."""

from collections import Counter
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from fleetx.config.architecture_sections import MoeConfig, RopeScalingConfig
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
from fleetx.config.objective_sections import (
    OBJECTIVES,
    DistillConfig,
    DpoConfig,
    GrpoConfig,
    LossConfig,
    MetricConfig,
    MetricName,
    TeacherConfig,
    reward_name,
)
from fleetx.spec.block import MoeSpec
from fleetx.spec.families import FAMILIES, Family

ActivationName = Literal["gelu_new", "gelu", "relu", "silu"]
ADDED_TOKENS = "Model.added_tokens"
DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
LinearName = Literal["qkv_proj", "out_proj", "linear1", "linear2"]
MODULES = ["GPTModule", "GPTFinetuneModule", "GPTGenerationModule", "GPTEvalModule"]
Taps = Annotated[Count, Field(ge=2)]
Day = Annotated[str, AfterValidator(lambda text: date.fromisoformat(text).isoformat())]


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if "" in tokens:
        raise ValueError("should have no empty token")
    for token, count in Counter(tokens).items():
        if count > 1:
            raise ValueError(f"should have {token!r} only once")
        if token != token.encode(errors="replace").decode():
            raise ValueError(f"should be text, which {token!a} is not")
    return tokens


AddedTokens = Annotated[Listed[str], AfterValidator(_distinct_tokens)]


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
    base_type: Literal["int8", "int4"] | None = key(
        None, "Keeps the frozen base in 8 or 4 bits (QLoRA). If unset, in floating point."
    )


class ModelConfig(Section):
    module: Annotated[str, BeforeValidator(partial(spelt, words=MODULES))] = key(
        "GPTModule",
        "`GPTModule`, `GPTFinetuneModule`, `GPTGenerationModule`, `GPTEvalModule`, or "
        "[your own](modules.md) as `package.file.Class`.",
    )
    objective: Annotated[str, BeforeValidator(partial(spelt, words=[*OBJECTIVES]))] | None = key(
        None,
        "`pretrain`, `sft`, `dpo`, `grpo`, `distill`, `classify`, or [your own](objectives.md) "
        "as `package.file.Class`. If unset, from `dataset.name`.",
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
        None, "A hub name, folder, `tokenizer.json` or `.model`, or `bytes`. If unset, GPT-2's."
    )
    added_tokens: AddedTokens | None = key(
        None, "Texts that become [tokens of their own](continued-pretraining.md#add-tokens)."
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
        None, "`gelu_new` uses tanh. If unset, `silu`; Gemma and GPT-2: `gelu_new`."
    )
    max_position_embeddings: Count = key(1024, "The longest sequence, before `rope_scaling`.")
    rope_theta: Annotated[float, Field(gt=1)] | None = key(
        None, "RoPE's base. If unset, the family's."
    )
    rope_scaling: RopeScalingConfig | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = key(
        None, "The share of a head that RoPE turns. If unset, 1; `glm4_moe`: 0.5."
    )
    nope_layers: list[Natural] | None = key(
        None, "Blocks without RoPE. If unset, none; `smollm3`: every fourth."
    )
    sliding_window: Limit | None = key(
        None, "A token attends to this many tokens; -1 for all. If unset, the family's."
    )
    full_attention_layers: list[Natural] | None = key(
        None, "Blocks that have no window. If unset, the family's pattern."
    )
    sliding_rope_theta: Annotated[float, Field(gt=1)] | None = key(
        None, "RoPE's base in blocks with a window, which ignore `rope_scaling` (Gemma, OLMo 3)."
    )
    global_head_dim: Count | None = key(
        None, "A head's width in blocks without a window (Gemma 4). If unset, 512."
    )
    num_global_key_value_heads: Count | None = key(
        None, "The key and value heads of those blocks. If unset, `num_key_value_heads`."
    )
    attention_k_eq_v: bool | None = key(None, "In those blocks, one projection gives both.")
    num_kv_shared_layers: Natural | None = key(
        None, "The last blocks, which reuse the keys and values of an earlier one (Gemma 4)."
    )
    use_qk_norm: bool | None = key(None, "Normalizes each query and key (GLM).")
    kv_lora_rank: Count | None = key(None, "The width of DeepSeek's latent. If unset, 512.")
    q_lora_rank: Count | None = key(None, "The width of its queries' latent. If unset, none.")
    qk_nope_head_dim: Count | None = key(None, "Its channels without RoPE. If unset, 128.")
    qk_rope_head_dim: Count | None = key(None, "Its channels with RoPE. If unset, 64.")
    v_head_dim: Count | None = key(None, "The width of its values. If unset, 128.")
    rope_interleave: bool | None = key(None, "Its RoPE pairs neighbours. If unset, `true`.")
    linear_attention_layers: list[Natural] | None = key(
        None, "Blocks with Gated DeltaNet in place of attention. If unset, three in four (Qwen3.5)."
    )
    linear_num_key_heads: Count | None = key(None, "Its query and key heads. If unset, 16.")
    linear_num_value_heads: Count | None = key(None, "Its value heads. If unset, 32.")
    linear_key_head_dim: Count | None = key(None, "The width of its keys. If unset, 128.")
    linear_value_head_dim: Count | None = key(None, "The width of its values. If unset, 128.")
    linear_conv_kernel_dim: Taps | None = key(None, "Tokens in its convolution. If unset, 4.")
    conv_layers: list[Natural] | None = key(
        None, "Blocks with a gated short convolution in place of attention (LFM2)."
    )
    conv_kernel_size: Taps | None = key(None, "Tokens in that convolution. If unset, 3.")
    conv_bias: bool | None = key(None, "Adds biases to it and to its projections.")
    norm_epsilon: Positive | None = key(None, "Added to a norm's variance. If unset, the family's.")
    tie_word_embeddings: bool | None = key(
        None, "Uses the embedding as the output head. If unset, the family's."
    )
    attention_bias: bool | None = key(None, "Adds biases to attention.")
    mlp_bias: bool | None = key(None, "Adds biases to the MLP.")
    use_bias: bool | None = key(None, "Adds biases to both (ERNIE).")
    swiglu_limit: Positive | None = key(None, "Clamps gpt-oss's GLU. If unset, 7.")
    swiglu_alpha: Positive | None = key(None, "The slope of its sigmoid. If unset, 1.702.")
    moe_configs: MoeConfig | None = None
    mlp_only_layers: list[Natural] | None = key(
        None, "An MoE's blocks that have a dense MLP. If unset, the family's first blocks."
    )
    dense_ffn_hidden_size: Count | None = key(
        None, "The width of those MLPs. If unset, about 8/3 x width."
    )
    use_double_wide_mlp: bool | None = key(
        None, "Doubles the MLP's width in the blocks of `num_kv_shared_layers` (Gemma 4)."
    )
    hidden_size_per_layer_input: Natural | None = key(
        None, "The width of each block's own token embedding (Gemma 4). If unset, none."
    )
    embedding_multiplier: Positive | None = key(None, "Multiplies the token embeddings (Granite).")
    residual_multiplier: Positive | None = key(None, "Multiplies each sublayer's output (Granite).")
    attention_multiplier: Positive | None = key(
        None, "Multiplies the attention scores (Granite). If unset, 1 / sqrt(`head_dim`)."
    )
    query_pre_attn_scalar: Count | None = key(
        None, "Its root divides the attention scores (Gemma). If unset, `head_dim`."
    )
    logits_scaling: Positive | None = key(None, "Divides the logits (Granite).")
    final_logit_softcapping: Positive | None = key(
        None, "Keeps the logits within this bound, by a tanh (Gemma 4)."
    )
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
    grpo: GrpoConfig | None = None
    teacher: TeacherConfig | None = None
    distill: DistillConfig | None = None
    options: dict[str, Any] | None = key(None, "The keys of your own objective or module.")

    @property
    def is_built_in(self) -> bool:
        return self.module in MODULES

    @property
    def own_objective(self) -> str | None:
        return None if self.objective in OBJECTIVES else self.objective

    @property
    def answer_metric(self) -> str | None:
        """The reward function that scores generated answers in validation."""
        name = self.metric.eval.name if self.metric else None
        return None if name in get_args(MetricName) else reward_name(name)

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
            return None if self.family.may_be_dense else self.family.moe
        # One expert's weight would always be 1, and the router would get no gradient.
        usual = self.family.moe or MoeSpec(8, 2, norm_topk_prob=self.moe_configs.top_k != 1)
        return replace(usual, **self.moe_configs.model_dump(exclude_none=True))

    @property
    def inner_size(self) -> int:
        return self.ffn_hidden_size or self.family.default_inner_size(self.hidden_size)
