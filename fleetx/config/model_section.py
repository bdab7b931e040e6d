"""The keys of `Model`."""

from dataclasses import fields, replace
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fleetx.config.data_section import RowKind
from fleetx.config.fields import (
    NO_EFFECT,
    BelowOne,
    Count,
    Limit,
    Natural,
    Positive,
    Section,
    as_list,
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
    rope_type: Literal["linear", "llama3", "yarn"] = Field(
        description="How rotary positions are stretched. `type` is another name for this key."
    )
    factor: Positive = Field(description="How many times longer the context becomes.")
    original_max_position_embeddings: Count | None = key(
        None, "`llama3` and `yarn` need it: the length before the stretch."
    )
    low_freq_factor: Positive | None = key(
        None, "`llama3`: channels with fewer turns in that length are slowed fully. If unset, 1."
    )
    high_freq_factor: Positive | None = key(
        None, "`llama3`: channels with more turns are not slowed. If unset, 4."
    )
    beta_slow: Positive | None = key(None, "`yarn`: like `low_freq_factor`. If unset, 1.")
    beta_fast: Positive | None = key(None, "`yarn`: like `high_freq_factor`. If unset, 32.")
    truncate: bool | None = key(
        None, "`yarn`: round those two borders to whole channels. If unset, true."
    )
    attention_factor: Positive | None = key(
        None, "`yarn`: multiplies queries and keys. If unset, 1 + 0.1 ln `factor`."
    )

    @model_validator(mode="before")
    @classmethod
    def _with_main_name(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and "type" in given):
            return given
        return {"rope_type": given["type"]} | {k: v for k, v in given.items() if k != "type"}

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
        description=f"Dropout {where}. If unset, 0.1 for `gpt2`, and else 0.",
    )


class LoraConfig(Section):
    rank: Count = key(8, "With a `lora` section, only an update of this rank is trained.")
    alpha: Positive = key(16.0, "The update is multiplied by `alpha` / `rank`.")
    targets: Annotated[list[LinearName], BeforeValidator(as_list), Field(min_length=1)] = key(
        ["qkv_proj", "out_proj", "linear1", "linear2"],
        "The layers of each block that get one. A gated MLP's gate is part of `linear1`.",
    )
    dropout: BelowOne = key(0.0, "Dropout of the update's input, except in experts.")
    train_embeddings: bool | None = key(
        None,
        "Also train the token embedding and the head. If unset, only when the run has to learn "
        "a special token that the base has not.",
    )


class MoeConfig(Section):
    num_experts: Annotated[Count, Field(le=4096)] | None = key(
        None, "Experts in each block, over all ranks. If unset, 8, or 128 for `qwen3_moe`."
    )
    top_k: Count | None = key(
        None, "Experts for each token. If unset, 2, or 8 for `qwen3_moe`, or 1 with `gate: switch`."
    )
    norm_topk_prob: bool | None = key(
        None,
        "`qwen3_moe` and `gpt2`: scale the chosen experts' probabilities to a sum of 1, as the "
        "others always do. If unset, true only for `gpt2` with a `top_k` above 1.",
    )
    expert_mode: bool = key(True, "[PaddleFleetX's](paddlefleetx.md): false makes a dense GPT-2.")
    gate: Literal["naive", "gshard", "switch"] | None = key(
        None, "PaddleFleetX's. All three are top-k routing that drops no token."
    )

    def moe(self, family: Family) -> MoeSpec | None:
        """The family's default with these keys."""
        keys = self.model_dump(include={x.name for x in fields(MoeSpec)}, exclude_none=True)
        top_k = keys.setdefault("top_k", 1) if self.gate == "switch" else keys.get("top_k", 2)
        # One expert's weight would always be 1, and the router would get no gradient.
        usual = family.moe or MoeSpec(8, 2, norm_topk_prob=top_k > 1)
        return replace(usual, **keys) if self.expert_mode or family.moe else None


class DpoConfig(Section):
    beta: Positive = key(0.1, "DPO: the higher, the closer the model stays to its reference.")


class LossChoice(Section):
    name: LossName | None = key(None, "If unset, the other split's, or the task's.")


class LossConfig(Section):
    train: LossChoice = LossChoice()
    eval: LossChoice = LossChoice()


class MetricChoice(Section):
    name: MetricName | None = key(
        None, "If unset, `train` has none, and `eval` takes `train`'s or else the task's."
    )


class MetricConfig(Section):
    train: MetricChoice = MetricChoice()
    eval: MetricChoice = MetricChoice()


class ModelConfig(Section):
    module: Annotated[str, BeforeValidator(partial(spelt, words=MODULES))] = key(
        "GPTModule",
        "`GPTModule`, `GPTFinetuneModule`, `GPTGenerationModule`, `GPTEvalModule`, or your own as "
        "`package.file.Class`. The four serve every architecture.",
    )
    objective: Annotated[str, BeforeValidator(partial(spelt, words=[*OBJECTIVES]))] | None = key(
        None,
        "`pretrain`, `sft`, `dpo`, `classify`, or [your own](objectives.md) as "
        "`package.file.Class`. If unset, the one that suits `dataset.name`.",
    )
    name: Literal["GPT", "GPT-cn"] = key("GPT", "`GPT-cn` has a Chinese tokenizer by default.")
    pretrained: str | None = key(
        None,
        "A hub name, or a folder or file in any [weight format](weights.md). Its architecture and "
        "tokenizer [replace those of earlier files](weights.md#keys-beside-the-weights), and "
        "training starts at step 0.",
    )
    revision: str | None = key(None, "The branch, tag or commit, where `pretrained` is a hub name.")
    architecture: Literal[tuple(FAMILIES)] = key(  # type: ignore[valid-type]
        "gpt2", "The [family](models.md), which sets the defaults of the keys below."
    )
    tokenizer: str | None = key(
        None,
        "A hub name, a folder, a `tokenizer.json`, or `bytes`. If unset, GPT-2's, unless "
        "`vocab_size` is larger, or with `name: GPT-cn` PaddleNLP's `gpt-cpm-large-cn`.",
    )
    chat_template: str | None = key(
        None,
        "A Jinja file, or a hub name or folder whose [template](chats.md#templates) to take. If "
        "unset, the tokenizer's own.",
    )
    chat_date: Day | None = key(
        None,
        "The date that a template is told. If unset, today, or in training the run's first day.",
    )
    vocab_size: Count | None = key(None, "If unset, the tokenizer's size.")
    vocab_size_divisible_unit: Count = key(
        128, "The embedding is padded to a multiple of this x `mp_degree`. Results do not change."
    )
    hidden_size: Count = key(768, "Width of the residual stream.")
    num_layers: Count = key(12, "Transformer blocks.")
    num_attention_heads: Count = key(12, "Query heads. Without `head_dim` they divide the width.")
    num_key_value_heads: Count | None = key(
        None, "Grouped-query attention: it divides the query heads. If unset, as many as those."
    )
    head_dim: Count | None = key(
        None, "A head's size. If unset, `hidden_size` over the heads, or 128 for `qwen3`."
    )
    ffn_hidden_size: Count | None = key(
        None,
        "The MLP's width, or an expert's. If unset, 4 x `hidden_size`, or for a gated MLP 8/3 x, "
        "rounded up to a multiple of 64.",
    )
    activation: ActivationName | None = key(
        None, "`gelu_new` is the tanh approximation. If unset, that for `gpt2`, and else `silu`."
    )
    max_position_embeddings: Count = key(
        1024, "The longest sequence, unless `rope_scaling` stretches it."
    )
    rope_theta: Annotated[float, Field(gt=1)] | None = key(
        None, "The base of the rotary positions' wavelengths. If unset, 1e4, or 1e6 for `mixtral`."
    )
    rope_scaling: RopeScalingConfig | None = None
    sliding_window: Limit | None = key(
        None,
        "A token attends to so many tokens, itself included; -1 for all. If unset, 4,096 for "
        "`mistral`, and else all.",
    )
    full_attention_layers: list[Natural] | None = key(
        None, "Qwen: the blocks, from 0, that ignore `sliding_window`."
    )
    norm_epsilon: Positive | None = key(
        None, "If unset, 1e-5 for `gpt2` and `mixtral`, and else 1e-6."
    )
    tie_word_embeddings: bool | None = key(
        None, "The output head is the embedding. If unset, true only for `gpt2`."
    )
    attention_bias: bool | None = key(None, "Biases in attention, where the family has the choice.")
    mlp_bias: bool | None = key(None, "`llama`: biases in the MLP's layers.")
    moe_configs: MoeConfig | None = None
    mlp_only_layers: list[Natural] | None = key(
        None, "`qwen3_moe`: the blocks, from 0, that have a dense MLP in place of experts."
    )
    dense_ffn_hidden_size: Count | None = key(
        None,
        "The MLP's width in `mlp_only_layers`. If unset, 8/3 x `hidden_size`, rounded up to a "
        "multiple of 64.",
    )
    embedding_multiplier: Positive | None = key(None, "`granitemoe`: of the embeddings.")
    residual_multiplier: Positive | None = key(None, "`granitemoe`: of each branch's result.")
    attention_multiplier: Positive | None = key(
        None, "`granitemoe`: of the attention scores. If unset, 1 / sqrt(head size)."
    )
    logits_scaling: Positive | None = key(None, "`granitemoe`: divides the logits.")
    initializer_range: Positive = key(0.02, "Standard deviation of the initial weights.")
    hidden_dropout_prob: BelowOne = _dropout("after the embeddings and each sublayer")
    attention_probs_dropout_prob: BelowOne = _dropout("of attention weights")
    fuse_attn_qkv: bool = key(
        True, "One projection for queries, keys and values, or three. LoRA and quantization fuse."
    )
    use_flash_attn: bool = key(True, "On a GPU, use Paddle's fused attention.")
    use_recompute: bool = key(
        False, "Activation recomputation (gradient checkpointing), to save memory."
    )
    recompute_granularity: Literal["full", "full_attn", "core_attn"] = key(
        "full", "The whole block, its attention with the projections, or the attention alone."
    )
    no_recompute_layers: list[Natural] = key([], "Blocks, from 0, that keep their activations.")
    sequence_parallel: bool = key(
        False, "Divide the tokens among tensor-parallel ranks outside attention and the MLP."
    )
    virtual_pp_degree: Count = key(1, "Above 1, interleave this many model chunks per stage.")
    num_classes: Count | None = key(
        None, "A classifier's outputs; 1 for regression. If unset, it follows from the labels."
    )
    labels: list[str] | None = key(
        None, "The names of the classes, in order. If unset, the task's, or the training set's."
    )
    lead_in: bool | None = key(
        None,
        "Classifiers: start texts with BOS or end-of-text, and a space. If unset, false.",
    )
    loss: LossConfig | None = None
    metric: MetricConfig | None = None
    lora: LoraConfig | None = None
    dpo: DpoConfig | None = None
    options: dict[str, Any] | None = key(None, "The keys of your own objective or module.")
    type_vocab_size: Natural | None = key(None, NO_EFFECT)
    fused_linear: bool = key(False, NO_EFFECT)
    fused_softmax_with_triangular: bool = key(False, NO_EFFECT)
    scale_qk_by_layer_num: bool = key(False, NO_EFFECT)
    use_memory_attn: bool = key(False, NO_EFFECT)

    @model_validator(mode="before")
    @classmethod
    def _from_paddlefleetxs_moe(cls, given: Any) -> Any:
        """Its module and its name both say that the GPT's blocks have experts."""
        if not isinstance(given, dict):
            return given
        ours = {"module": ("MoEModule", "GPTModule"), "name": ("MoE", "GPT")}
        named = {k: new for k, (old, new) in ours.items() if spelt(given.get(k), [old]) == old}
        return given | named | ({"moe_configs": given.get("moe_configs") or {}} if named else {})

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
        return self.moe_configs.moe(self.family) if self.moe_configs else self.family.moe

    @property
    def inner_size(self) -> int:
        return self.ffn_hidden_size or self.family.default_inner_size(self.hidden_size)
