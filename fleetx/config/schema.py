"""The configuration's keys. paddlefleetx.py translates other spellings of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, ValidationError, WrapValidator, model_validator

from fleetx.common.urls import output_path
from fleetx.config.compress_section import CompressConfig, PruneConfig, QuantizationConfig
from fleetx.config.data_section import DEFAULT_LENGTH, DataConfig
from fleetx.config.fields import (
    Count,
    Duration,
    Limit,
    Listed,
    Location,
    Natural,
    NonNegative,
    Origins,
    Positive,
    PositiveLimit,
    Section,
    Timeout,
    key,
    seconds_in,
    spelt,
)
from fleetx.config.generation_section import GenerationConfig
from fleetx.config.model_section import ModelConfig
from fleetx.config.objective_sections import OBJECTIVES
from fleetx.config.optimizer_section import OptimizerConfig


class GlobalConfig(Section):
    device: Literal["auto", "cpu", "gpu"] = key(
        "auto", "`cpu`, `gpu`, or `auto` for a GPU if there is one."
    )
    seed: Natural = key(1024, "Decides the initial weights, the sample order and dropout.")
    deterministic: bool = key(False, "Uses slower GPU kernels that give the same bits every time.")
    global_batch_size: Count | None = key(
        None, "Samples per update over all ranks. If unset, from the other sizes, or 8."
    )
    local_batch_size: Count | None = key(None, "Samples per update on one data-parallel rank.")
    micro_batch_size: Count | None = key(
        None,
        "Samples per forward pass. `auto` takes the largest that [fits](planning.md). If unset, "
        "the local batch, or four passes per pipeline stage.",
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
    enable: bool = key(False, "Computes in [16 bits](training.md#mixed-precision).")
    dtype: Literal["float16", "bfloat16"] = key("float16", "A CPU can use only `bfloat16`.")
    level: Literal["O1", "O2"] = key("O2", "`O1` casts inside ops. `O2` also keeps 16-bit weights.")
    scale_loss: Positive = key(32768.0, "The initial loss scale for float16.")
    custom_black_list: list[str] = key([], "Paddle's GPU ops to keep in float32.")
    custom_white_list: list[str] = key([], "Paddle's GPU ops to run in 16 bits.")


class SaveLoadConfig(Section):
    output_dir: str = key("output", "The run writes here, and a rerun resumes from here.")
    ckpt_dir: str | None = key(
        None, "A checkpoint or run to resume from, or weights for inference."
    )
    new_data: bool = key(False, "Resumes [on other data](checkpoints.md#changing-the-data).")
    save_steps: Limit = key(1000, "Steps between checkpoints; -1 for never.")
    save_epoch: Limit = key(1, "Epochs between checkpoints in epoch mode; -1 for never.")
    keep_last: PositiveLimit = key(3, "Checkpoints to keep besides the best; -1 for all.")
    background: bool = key(True, "Saves from a copy in host memory while training continues.")


class TrackerConfig(Section):
    enable: bool = key(False, "Sends the reports to [this tracker](experiments.md).")


class HostedTrackerConfig(TrackerConfig):
    mode: Literal["offline", "online"] = key("offline", "`online` uses your login; it is untested.")
    project: str = key("fleetx", "The tracker's project.")


class EarlyStoppingConfig(Section):
    patience: Count | None = key(None, "Stops after this many validations without a new best.")


class EngineConfig(Section):
    run_mode: Literal["step", "epoch"] | None = key(
        None,
        "`step` or `epoch`: the unit of the run. If unset, `epoch` for finetuning or with "
        "`num_train_epochs`, unless `max_steps` is set.",
    )
    max_steps: Limit | None = key(
        None, "Stops after this step; -1 for never. If unset, 1000, or -1 in epoch mode."
    )
    max_time: Duration | None = key(None, "Saves and stops within this time, such as `90m`.")
    num_train_epochs: Positive = key(1.0, "Passes over the data in epoch mode.")
    accumulate_steps: Count | None = key(None, "Micro-batches per update.")
    logging_freq: Limit = key(10, "Steps between reports; -1 reports only the last.")
    eval_freq: Limit | None = key(
        None, "Steps or epochs between validations; -1 for never. If unset, 500 steps, or 1 epoch."
    )
    eval_iters: Limit = key(
        10, "Batches per validation; -1 for all, 0 for none. Finetuning sets are scored whole."
    )
    test_iters: Limit = key(100, "Like `eval_iters`, for the test after the last step.")
    max_skipped_steps: PositiveLimit = key(
        20, "Stops after this many non-finite steps in a row; -1 for never."
    )
    balance_loss_weight: NonNegative | None = key(
        None,
        "Weighs an MoE's [balance loss](moe.md#the-balance-loss). If unset, 0.01, or the "
        "pretrained model's.",
    )
    router_aux_loss_coef: NonNegative | None = key(
        None, "The same weight on the scale of `transformers`: `top_k` times smaller."
    )
    selection_bias_rate: NonNegative | None = key(
        None,
        "How far each step moves an MoE's [selection bias](moe.md#the-selection-bias). If unset, "
        "0.001, or 0 with pretrained weights.",
    )
    sample_prompts: Listed[str] = key([], "The model completes these prompts at each validation.")
    share_prefixes: bool = key(
        True, "Finetuning computes [a prefix that examples share](chats.md#shared-prefixes) once."
    )
    mix_precision: MixedPrecisionConfig = MixedPrecisionConfig()
    save_load: SaveLoadConfig = SaveLoadConfig()
    early_stopping: EarlyStoppingConfig = EarlyStoppingConfig()
    tensorboard: TrackerConfig = TrackerConfig()
    wandb: HostedTrackerConfig = HostedTrackerConfig()
    swanlab: HostedTrackerConfig = HostedTrackerConfig()

    @property
    def max_seconds(self) -> float | None:
        return seconds_in(self.max_time) if self.max_time else None


class ShardingConfig(Section):
    sharding_degree: Count = key(1, "Data-parallel ranks that shard the training state (ZeRO).")
    sharding_stage: Annotated[int, Field(ge=1, le=3)] = key(
        1, "1 shards the optimizer state, 2 also gradients, and 3 also weights."
    )
    reduce_overlap: bool = key(True, "Reduces gradients during backward, even without ZeRO.")
    broadcast_overlap: bool = key(True, "Gathers weights while earlier layers compute.")
    sharding_offload: bool = key(
        False, "Keeps gradients and the optimizer's state in a GPU's host, and updates there."
    )


def _chunk_sizes(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(spelt(given, ["auto"]))
    except ValidationError:
        raise ValueError("should be a list of numbers of blocks, each 1 or more, or auto") from None


class DistributedConfig(Section):
    dp_degree: Count | None = key(None, "Data parallelism. If unset, all remaining ranks.")
    mp_degree: Count = key(1, "Tensor parallelism.")
    pp_degree: Count = key(1, "Pipeline parallelism.")
    pp_layers: Annotated[list[Count] | Literal["auto"], WrapValidator(_chunk_sizes)] | None = key(
        None,
        "The [blocks of each pipeline chunk](parallelism.md#pipeline-borders), as in `[13, 22]`. "
        "`auto` is as even as the model allows. If unset, even.",
    )
    sep_degree: Count = key(1, "Context parallelism (Ulysses).")
    ep_degree: Count = key(1, "Expert parallelism, among the data-parallel ranks.")
    start_timeout: Annotated[Positive, Field(le=1e6)] = key(
        120.0, "Seconds to wait for the next rank to start."
    )
    stall_timeout: Timeout = key(1800.0, "Seconds without progress that end the job; -1 for never.")
    sharding: ShardingConfig = ShardingConfig()


class OfflineEvalConfig(Section):
    eval_path: Location | None = key(None, "The file to [score](evaluation.md).")
    cloze_eval: bool = key(False, "Predicts each text's last word, as in LAMBADA.")
    max_seq_len: Count | None = key(None, f"Tokens per window. If unset, {DEFAULT_LENGTH}.")
    overlapping_eval: Count | None = key(
        None, "A window advances by this many tokens. If unset, half a window."
    )
    detokenize: bool | None = key(None, "Undoes WikiText's spacing and marks. If unset, detected.")
    batch_size: Count = key(8, "Windows or examples per batch on one rank.")
    logging_freq: Limit = key(50, "Batches between log lines; -1 for none.")


class InferenceConfig(Section):
    model_dir: str | None = key(None, "The exported model. If unset, `exported` in `output_dir`.")


class ProfilerConfig(Section):
    enable: bool = key(False, "Records a trace, and prints its summary.")
    scheduler: Annotated[list[Natural], Field(min_length=2, max_length=2)] = key(
        [1, 5], "Records between these steps, counted from the launch."
    )
    profiler_log: str = key("profiler_log", "The trace's folder.")
    detailed: bool = key(False, "Also records shapes and memory.")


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
    def rows_follow_data(self) -> bool:
        """Distillation reads several kinds of rows. Unless the keys name one, the files tell."""
        is_named = "name" in self.data.train.dataset.model_fields_set
        return self.model.objective == "distill" and not is_named

    @property
    def balance_loss_weight(self) -> float:
        engine, moe = self.engine, self.model.moe
        if engine.router_aux_loss_coef is not None:
            return engine.router_aux_loss_coef * (moe.top_k if moe else 0)
        if engine.balance_loss_weight is not None:
            return engine.balance_loss_weight
        return 0.0 if self.model.pretrained else 0.01

    @property
    def selection_bias_rate(self) -> float:
        model, rate = self.model, self.engine.selection_bias_rate
        if not (model.moe and model.moe.has_selection_bias) or model.lora:
            return 0.0
        if rate is not None:
            return rate
        return 0.0 if model.pretrained else 0.001

    @property
    def output_folder(self) -> Path:
        return output_path(self.engine.save_load.output_dir)

    @property
    def pruning(self) -> PruneConfig | None:
        return self.compress.prune if self.compress.prune.enable else None

    @property
    def quantization(self) -> QuantizationConfig | None:
        return self.compress.quantization if self.compress.quantization.enable else None

    def as_dict(self) -> dict[str, Any]:
        """The YAML form, without unset keys."""
        keys = self.model_dump(by_alias=True, exclude_none=True)
        if self.rows_follow_data:  # the defaults would decide
            keys["Data"] = self.data.model_dump(by_alias=True, exclude_unset=True)
        return keys

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_dict(), sort_keys=False, allow_unicode=True)
