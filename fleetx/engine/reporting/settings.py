"""The table that a run starts with."""

import paddle

from fleetx.common.console import log, table
from fleetx.common.errors import counted
from fleetx.common.machine import has_bfloat16, thread_count, uses_kernels
from fleetx.config.optimizer_section import OptimizerConfig, ScheduleConfig
from fleetx.config.parallel import layout_in_words
from fleetx.config.resolve import SCHEDULE_KEYS
from fleetx.config.schema import Config
from fleetx.data.samples import in_epochs
from fleetx.distributed.device import on_gpu
from fleetx.engine.schedule import TrainingSchedule
from fleetx.engine.train_step import TrainStep
from fleetx.ops import gpu
from fleetx.ops.runtime import native
from fleetx.optim.muon import MOMENTUM

_RULE = "-" * 80


def log_settings(schedule: TrainingSchedule, train_step: TrainStep, estimate: str | None) -> None:
    config, count = train_step.module.config, train_step.trained_values
    is_partial = bool(config.model.lora or config.quantization)
    sources = schedule.data["train"].describe_sources(schedule.samples_in_all())
    rows = {
        **train_step.module.describe(),
        **({"estimate": estimate} if estimate else {}),
        "parameters": f"{count:,} ({count / 1e6:,.1f}M)" + (" trained" if is_partial else ""),
        **{f"{split} data": samples.describe() for split, samples in schedule.data.items()},
        **{f"source {n}" if len(sources) > 1 else "source": x for n, x in enumerate(sources, 1)},
        "batch": _batch(config, schedule.data["train"].tokens_per_sample),
        **({"layout": layout_in_words(config)} if train_step.layout.world.size > 1 else {}),
        "steps": _steps(config, schedule) + _limits(config),
        "optimizer": _optimizer(config.optimizer),
        "schedule": _rate_schedule(config.optimizer.lr),
        "device": _device(str(train_step.precision)),
        "seed": str(config.global_.seed),
        "output": str(config.output_folder),
    }
    log.info("\n".join([_RULE, table([(x, str(text)) for x, text in rows.items()]), _RULE]))


def _batch(config: Config, tokens_per_sample: int) -> str:
    whole, micro = config.global_.global_batch_size or 0, config.global_.micro_batch_size or 0
    passes = config.engine.accumulate_steps or 1
    tokens = f" ({whole * tokens_per_sample:,} tokens)" if tokens_per_sample > 1 else ""
    return (
        f"{whole} samples{tokens} = micro-batch {micro} x "
        f"accumulation {passes} x data-parallel ranks {whole // (micro * passes)}"
    )


def _steps(config: Config, schedule: TrainingSchedule) -> str:
    if schedule.last_step is None:
        return "no limit"
    if schedule.timeline.epochs is None:
        epochs = (schedule.samples_in_all() or 0) / schedule.timeline.epoch_size
        return f"{schedule.last_step:,} ({in_epochs(epochs)})"
    if schedule.last_step == config.engine.max_steps:
        return f"{schedule.last_step:,} (Engine.max_steps ends the epochs)"
    return f"{schedule.last_step:,} (epochs: {schedule.timeline.epochs:g})"


def _limits(config: Config) -> str:
    time, patience = config.engine.max_time, config.engine.early_stopping.patience
    limit = f", for at most {time}" if time else ""
    return f"{limit}, patience {patience}" if patience else limit


def _optimizer(config: OptimizerConfig) -> str:
    betas = f"betas {config.beta1:g} and {config.beta2:g}"
    moments = f"momentum {config.momentum:g}" if config.name == "SGD" else betas
    if config.name == "Muon":
        moments = f"momentum {config.momentum or MOMENTUM:g}, the rest by AdamW with {betas}"
    limit = config.grad_clip.clip_norm if config.grad_clip else 0
    clip = f"clip norm {limit:g}" if limit else "no clipping"
    return f"{config.name}, {moments}, weight decay {config.weight_decay:g}, {clip}"


def _rate_schedule(config: ScheduleConfig) -> str:
    assert config.name
    values = {key: getattr(config, key) for key in SCHEDULE_KEYS[config.name]}
    return ", ".join([config.name, *(f"{k} {v:g}" for k, v in values.items() if v is not None)])


def _device(precision: str) -> str:
    if on_gpu():
        replaced = f", without {', '.join(sorted(gpu.replaced))}" if gpu.replaced else ""
        kernels = f"fused ops{replaced}" if uses_kernels() else "stock Paddle ops"
        return f"{paddle.device.cuda.get_device_name()}, {precision}, {kernels}"
    kernels = "fleetx kernels" if native.available() else "stock Paddle ops"
    if precision == "bfloat16" and not has_bfloat16():
        precision = "emulated bfloat16"
    return f"CPU, {counted(thread_count(), 'thread')}, {precision}, {kernels}"
