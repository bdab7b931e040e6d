"""The configuration's keys. The names are PaddleFleetX's, so that its files load as they are."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, model_validator

from fleetx.config.data_section import DataConfig
from fleetx.config.fields import (
    NO_EFFECT,
    BelowOne,
    Count,
    Duration,
    Limit,
    Natural,
    NonNegative,
    Origins,
    Positive,
    Section,
    Timeout,
    as_list,
    key,
    seconds_in,
    spelt,
)
from fleetx.config.model_section import OBJECTIVES, LinearName, ModelConfig

ScheduleName = Literal[
    "CosineAnnealingWithWarmupDecay", "LinearDecayWithWarmup", "Constant", "WarmupStableDecay"
]


class GlobalConfig(Section):
    device: Literal["auto", "cpu", "gpu"] = key("auto", "`auto` takes a GPU if there is one.")
    seed: Natural = key(1024, "Decides the initial weights, the sample order and dropout.")
    deterministic: bool = key(
        False, "On GPUs, use slower kernels that give the same bits in every run. CPUs always do."
    )
    global_batch_size: Count | None = key(
        None, "Samples per update over the whole job. If unset, the other sizes give it, or 8."
    )
    local_batch_size: Count | None = key(None, "Samples per update on one data-parallel rank.")
    micro_batch_size: Count | None = key(
        None,
        "Samples per forward pass. Lower it to save memory; the result stays the same. `auto` "
        "takes the largest that [fits](planning.md). If unset, it is the local batch, or in a "
        "pipeline a size that makes four passes per stage.",
    )
    _chooses_micro_batch: bool = False

    @property
    def chooses_micro_batch(self) -> bool:
        """Whether the size was `auto`. Until a run chooses it, it counts as unset."""
        return self._chooses_micro_batch

    @model_validator(mode="wrap")
    @classmethod
    def _take_auto(cls, given: Any, validate: Callable[[Any], "GlobalConfig"]) -> "GlobalConfig":
        if not isinstance(given, dict) or spelt(given.get("micro_batch_size"), ["auto"]) != "auto":
            return validate(given)
        section = validate(given | {"micro_batch_size": None})
        section._chooses_micro_batch = True
        return section


class MixedPrecisionConfig(Section):
    enable: bool = key(
        False, "Compute in 16 bits. A CPU can [only in bfloat16](training.md#mixed-precision)."
    )
    dtype: Literal["float16", "bfloat16"] = key("float16", "Only float16 needs loss scaling.")
    level: Literal["O1", "O2"] = key(
        "O2",
        "`O1` casts inside ops. `O2` keeps 16-bit weights beside float32 masters; on a CPU it "
        "only keeps LoRA's frozen base in 16 bits.",
    )
    scale_loss: Positive = key(32768.0, "The first loss scale.")
    custom_black_list: list[str] = key([], "On a GPU, Paddle ops that always run in float32.")
    custom_white_list: list[str] = key([], "On a GPU, Paddle ops that always run in 16 bits.")
    use_pure_fp16: bool = key(False, "PaddleFleetX's older name for `enable`.")
    use_fp16_guard: bool = key(False, NO_EFFECT)


class SaveLoadConfig(Section):
    output_dir: str = key("output", "Where the run writes, and what a rerun resumes from.")
    ckpt_dir: str | None = key(
        None,
        "A checkpoint or output folder elsewhere to resume from. For `eval`, `generate` and "
        "`export`, any weights.",
    )
    new_data: bool = key(
        False,
        "Resume [with other training data](checkpoints.md#changing-the-data), and keep the "
        "optimizer, the schedule and the step.",
    )
    save_steps: Limit = key(1000, "Steps between checkpoints; -1 for never.")
    save_epoch: Limit = key(1, "In epoch mode, epochs between checkpoints; -1 for never.")
    keep_last: Limit = key(3, "Checkpoints to keep beside the best; -1 keeps all.")
    background: bool = key(
        True, "Write checkpoints from a copy in host memory, while training goes on."
    )


class SwanLabConfig(Section):
    enable: bool = key(False, "Also send the reports to SwanLab, which is the `swanlab` extra.")
    mode: Literal["offline", "online"] = key(
        "offline", "`online` takes your SwanLab login, and has not been run."
    )
    project: str = key("fleetx", "The experiment in it is named after the output folder.")


class TensorBoardConfig(Section):
    enable: bool = key(False, "Also write the reports for TensorBoard: the `tensorboard` extra.")


class WandbConfig(Section):
    enable: bool = key(False, "Also send the reports to Weights & Biases: the `wandb` extra.")
    mode: Literal["offline", "online"] = key(
        "offline", "`online` takes your W&B login, and has not been run."
    )
    project: str = key("fleetx", "The run in it is named after the output folder.")


class EarlyStoppingConfig(Section):
    patience: Count | None = key(
        None, "End the run after so many validations in a row without a new best."
    )


class EngineConfig(Section):
    run_mode: Literal["step", "epoch"] | None = key(
        None,
        "If unset, it is `epoch` for finetuning or with `num_train_epochs`, unless `max_steps` "
        "limits the run. Otherwise it is `step`.",
    )
    max_steps: Limit | None = key(
        None, "Stop after this step; -1 for no limit. If unset, 1000, or no limit in epoch mode."
    )
    max_time: Duration | None = key(
        None, "Save and end within this time from the command's start, such as `90m` or `12h`."
    )
    num_train_epochs: Positive = key(1.0, "In epoch mode, passes over the data; may be fractional.")
    accumulate_steps: Count | None = key(None, "Micro-batches per update.")
    logging_freq: Limit = key(10, "Steps between reports; -1 reports only the last.")
    eval_freq: Limit | None = key(
        None,
        "Steps between validations (500 if unset), or epochs in epoch mode (1 if unset). The last "
        "step is validated too. -1 for never.",
    )
    eval_iters: Limit = key(
        10, "Batches per validation; -1 for all, 0 for none. Finetuning sets are scored whole."
    )
    test_iters: Limit = key(100, "The same for the test pass after the last step.")
    max_skipped_steps: Limit = key(
        20, "Stop when so many steps in a row have a loss or gradient that is not finite; -1 never."
    )
    balance_loss_weight: NonNegative | None = key(
        None,
        "Of an MoE's [balance loss](mixtures.md#the-balance-loss). If unset, 0.01, or with "
        "`Model.pretrained` what its `config.json` turns on. No effect on a dense model.",
    )
    router_aux_loss_coef: NonNegative | None = key(
        None,
        "That weight as `transformers` has it, `top_k` times smaller. Set only one.",
    )
    sample_prompts: Annotated[list[str], BeforeValidator(as_list)] = key(
        [],
        "Texts that the model continues, or answers, at each validation, by `Generation`'s keys.",
    )
    mix_precision: MixedPrecisionConfig = MixedPrecisionConfig()
    save_load: SaveLoadConfig = SaveLoadConfig()
    early_stopping: EarlyStoppingConfig = EarlyStoppingConfig()
    tensorboard: TensorBoardConfig = TensorBoardConfig()
    wandb: WandbConfig = WandbConfig()
    swanlab: SwanLabConfig = SwanLabConfig()

    @property
    def max_seconds(self) -> float | None:
        return seconds_in(self.max_time) if self.max_time else None


class ScheduleConfig(Section):
    name: ScheduleName | None = key(
        None, "If unset, the schedule whose keys are given, or else the cosine."
    )
    max_lr: NonNegative | None = key(None, "Cosine: the peak. If unset, 3e-4.")
    min_lr: NonNegative | None = key(
        None, "Cosine and WSD: the floor. If unset, a tenth of the peak, or 0 for WSD."
    )
    warmup_rate: Annotated[float, Field(ge=0, le=1)] | None = key(
        None, "Cosine: the share of `decay_steps` spent warming up. If unset, 0.01."
    )
    decay_steps: Count | None = key(
        None, "Cosine: the step that reaches the floor. If unset, the last step."
    )
    learning_rate: NonNegative | None = key(None, "All but the cosine: the peak. If unset, 3e-4.")
    warmup: NonNegative | None = key(
        None,
        "Linear and WSD: warm-up steps or, below 1, their share of the run, rounded down. If "
        "unset, 0.",
    )
    decay: NonNegative | None = key(
        None, "WSD: likewise the last steps, in which the rate falls. If unset, 0.2."
    )
    use_increments: bool = key(False, f"{NO_EFFECT} Schedules always count steps.")


class ClipConfig(Section):
    name: Literal["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"] = key(
        "ClipGradByGlobalNorm", "The two are the same."
    )
    clip_norm: NonNegative = key(
        1.0, "The largest norm of all gradients together. 0, or no `grad_clip`, for no clipping."
    )


class OptimizerConfig(Section):
    name: Literal["FusedAdamW", "AdamW", "Adam", "SGD", "Muon"] = key(
        "FusedAdamW",
        "The first two are the same. `Adam` adds the decay to the gradient. `Muon` updates the "
        "blocks' matrices, and leaves the rest to AdamW.",
    )
    weight_decay: NonNegative = key(0.01, "Applies to matrices and embeddings only.")
    beta1: BelowOne = key(0.9, "Adam's decay of the mean gradient.")
    beta2: BelowOne = key(0.95, "Adam's decay of the mean squared gradient.")
    epsilon: Positive = key(1e-8, "Added to Adam's denominator.")
    momentum: BelowOne = key(
        0.0, "For SGD, which holds no state while this is 0. For Muon, 0 means 0.95."
    )
    multi_precision: bool = key(True, f"{NO_EFFECT} 16-bit weights always have float32 masters.")
    tensor_fusion: bool = key(False, f"{NO_EFFECT} Gradients are always reduced in flat buckets.")
    lr: ScheduleConfig = ScheduleConfig()
    grad_clip: ClipConfig | None = None


class ShardingConfig(Section):
    sharding_degree: Count = key(1, "ZeRO: data-parallel ranks that shard the training state.")
    sharding_stage: Annotated[int, Field(ge=1, le=3)] = key(
        1, "ZeRO-1 shards the optimizer state, 2 also the gradients, and 3 (FSDP) also the weights."
    )
    sharding_offload: bool = key(False, "Must be false: state stays on the device.")
    reduce_overlap: bool = key(
        True, "Overlap the gradient reduction with backward, with or without ZeRO."
    )
    broadcast_overlap: bool = key(
        True, "ZeRO: all-gather the weights while the layers before them compute."
    )
    comm_overlap: bool = key(False, "True has the effect of `reduce_overlap: true`.")


class DistributedConfig(Section):
    dp_degree: Count | None = key(None, "Data parallelism. If unset, all remaining ranks.")
    mp_degree: Count = key(1, "Tensor parallelism.")
    pp_degree: Count = key(1, "Pipeline parallelism.")
    sep_degree: Count = key(1, "Context parallelism (Ulysses).")
    ep_degree: Count = key(
        1, "Expert parallelism. It divides `dp_degree` x `sharding_degree`, and adds no ranks."
    )
    start_timeout: Annotated[Positive, Field(le=1e6)] = key(
        120.0, "Seconds to wait for the next rank to start."
    )
    stall_timeout: Timeout = key(
        1800.0, "Seconds without progress on any rank after which the job ends; -1 for never."
    )
    hcg: Literal["HybridCommunicateGroup", "HybridCommGroupForMoE"] | None = key(None, NO_EFFECT)
    fuse_sequence_parallel_allreduce: bool = key(False, NO_EFFECT)
    sharding: ShardingConfig = ShardingConfig()


class GenerationConfig(Section):
    decode_strategy: Literal["sampling", "greedy_search", "beam_search"] | None = key(
        None, "If unset, it is `sampling`, or `beam_search` when `num_beams` is above 1."
    )
    temperature: NonNegative = key(
        1.0, "Sampling: divides the logits. 0 takes the likeliest token."
    )
    top_k: Natural = key(0, "Sampling: keep this many tokens; 0 keeps all.")
    top_p: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "Sampling: then keep the fewest tokens that have this much of the probability."
    )
    repetition_penalty: Positive = key(
        1.0, "Above 1, lowers the tokens that the prompt and the text already have."
    )
    min_dec_len: Natural = key(0, "New tokens before end-of-text is allowed.")
    max_dec_len: Count = key(20, "The most new tokens. If unset, a chat's answer may have 1,024.")
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = key(
        [], "Texts that end a sequence. They are left out of it."
    )
    num_return_sequences: Count = key(1, "Samples, or best beams, per prompt.")
    num_beams: Count | None = key(None, "Beam search: its width. If unset, 4.")
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = key(
        1.0, "A score is the summed log-probability over the length to this power."
    )
    batch_size: Count = key(8, "Prompts, or a server's requests, that one rank decodes at once.")
    cached_tokens: Natural = key(
        4096, "On a CPU, the KV cache keeps so many tokens of earlier prompts for later ones."
    )
    weight_type: Literal["float32", "bfloat16", "int8"] = key(
        "float32", "The weights' type in memory, wherever a language model infers."
    )
    use_topp_sampling: bool = key(False, NO_EFFECT)
    inference: bool = key(False, NO_EFFECT)


class OfflineEvalConfig(Section):
    eval_path: str | None = key(None, "A text or, with `cloze_eval`, JSON Lines with `text`.")
    cloze_eval: bool = key(False, "Predict each text's last word, as in LAMBADA.")
    max_seq_len: Count | None = key(
        None, "Inputs per window. If unset, the model's positions; of rotary ones at most 2,048."
    )
    overlapping_eval: Count | None = key(
        None, "Perplexity: the tokens by which a window advances. If unset, half a window."
    )
    detokenize: bool | None = key(
        None, "Perplexity: undo WikiText's spacing and marks. If unset, only in text of that form."
    )
    batch_size: Count = key(8, "Windows or examples per batch on one data-parallel rank.")
    logging_freq: Limit = key(50, "Batches between log lines; -1 for none.")


LayerType = Literal[
    "Linear", "ColumnParallelLinear", "RowParallelLinear", "Conv2D", "Conv2DTranspose"
]


class QuantizationConfig(Section):
    enable: bool | None = key(
        None,
        "Train with [fake quantization](deployment.md). If unset, training does not quantize, and "
        "the other commands follow the weights.",
    )
    weight_bits: Annotated[int, Field(ge=2, le=8)] = key(8, "Weights are exported as int8.")
    activation_bits: Annotated[int, Field(ge=2, le=16)] = key(8, "For a linear layer's input.")
    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max"] = key(
        "channel_wise_abs_max", "One scale for a weight, or one for each output."
    )
    activation_quantize_type: Literal["moving_average_abs_max"] = key(
        "moving_average_abs_max", "The scale follows each step's largest input."
    )
    activation_preprocess_type: Literal["PACT"] | None = key(
        None, "Clip each input at a bound that is learnt."
    )
    pact_alpha: Positive = key(20.0, "The bound that PACT starts from.")
    quantizable_layer_type: Annotated[list[LayerType], BeforeValidator(as_list)] = key(
        ["Linear"],
        "In any layout, the first means a block's four layers, the second `qkv_proj` and "
        "`linear1`, and the third the other two. GPT has no convolutions.",
    )
    freeze_embedding: bool = key(False, "Do not train the token and position embeddings.")
    skip_tensor_map: dict[str, Annotated[list[LinearName], BeforeValidator(as_list)]] = key(
        {}, "Layers that stay in float, as in `block_3: [linear2]`. Blocks count from 0."
    )
    onnx_format: bool = key(True, NO_EFFECT)


class CompressConfig(Section):
    pretrained: str | None = key(None, "Another name for `Model.pretrained`.")
    quantization: QuantizationConfig = Field(default=QuantizationConfig(), alias="Quantization")


class InferenceConfig(Section):
    model_dir: str | None = key(
        None, "Where `export` writes and `inference` reads. If unset, `exported` in `output_dir`."
    )
    mp_degree: Count = key(1, "Must be 1: an exported model runs on one device.")


class ProfilerConfig(Section):
    enable: bool = key(False, "Record a trace, and print a summary of it.")
    scheduler: Annotated[list[Natural], Field(min_length=2, max_length=2)] = key(
        [1, 5], "Record from this many steps after the start until that many."
    )
    profiler_log: str = key("profiler_log", "The folder for the trace.")
    detailed: bool = key(False, "Also record shapes and memory, and print every table.")


class Config(Section):
    """A whole configuration. `load_config` returns one with its batch sizes filled in."""

    global_: GlobalConfig = Field(GlobalConfig(), alias="Global")
    engine: EngineConfig = Field(EngineConfig(), alias="Engine")
    model: ModelConfig = Field(ModelConfig(), alias="Model")
    data: DataConfig = Field(DataConfig(), alias="Data")
    optimizer: OptimizerConfig = Field(OptimizerConfig(), alias="Optimizer")
    distributed: DistributedConfig = Field(DistributedConfig(), alias="Distributed")
    generation: GenerationConfig = Field(GenerationConfig(), alias="Generation")
    offline_eval: OfflineEvalConfig = Field(OfflineEvalConfig(), alias="Offline_Eval")
    compress: CompressConfig = Field(default_factory=CompressConfig, alias="Compress")
    inference: InferenceConfig = Field(InferenceConfig(), alias="Inference")
    profiler: ProfilerConfig = Field(ProfilerConfig(), alias="Profiler")
    _origins: Origins = Origins()

    @property
    def origins(self) -> Origins:
        return self._origins

    def with_origins(self, origins: Origins) -> "Config":
        config = self.replace()
        config._origins = origins
        return config

    @property
    def objective(self) -> str:
        rows = self.data.train.dataset.rows
        return self.model.objective or next(name for name, x in OBJECTIVES.items() if x == rows)

    @property
    def balance_loss_weight(self) -> float:
        engine, moe = self.engine, self.model.moe
        if engine.router_aux_loss_coef is not None:
            return engine.router_aux_loss_coef * (moe.top_k if moe else 0)
        if engine.balance_loss_weight is not None:
            return engine.balance_loss_weight
        return 0.0 if self.model.pretrained else 0.01

    @property
    def output_folder(self) -> Path:
        return Path(self.engine.save_load.output_dir).expanduser()

    @property
    def quantization(self) -> QuantizationConfig | None:
        return self.compress.quantization if self.compress.quantization.enable else None

    def as_dict(self) -> dict[str, Any]:
        """The YAML form, without unset keys."""
        return self.model_dump(by_alias=True, exclude_none=True)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_dict(), sort_keys=False, allow_unicode=True)
