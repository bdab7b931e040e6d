"""The table that a run starts with."""

import paddle

from fleetx.common.machine import thread_count
from fleetx.config import Config
from fleetx.config.resolve import SCHEDULE_KEYS
from fleetx.distributed.startup import on_gpu
from fleetx.ops import native


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    lines = [f"{name:<{width}}  {value}" for name, value in rows.items()]
    rule = "-" * min(100, max(map(len, lines)))
    return "\n".join([rule, *lines, rule])


def describe_batch(config: Config, tokens_per_sample: int) -> str:
    whole, micro = config.global_.global_batch_size or 0, config.global_.micro_batch_size or 0
    passes = config.engine.accumulate_steps or 1
    return (
        f"{whole} samples ({whole * tokens_per_sample:,} tokens) = micro-batch {micro} x "
        f"accumulation {passes} x data ranks {whole // (micro * passes)}"
    )


def describe_optimizer(config: Config) -> dict[str, str]:
    optimizer, lr = config.optimizer, config.optimizer.lr
    if optimizer.name == "SGD":
        moments = f"momentum {optimizer.momentum:g}"
    else:
        moments = f"betas {optimizer.beta1:g} and {optimizer.beta2:g}"
    limit = optimizer.grad_clip.clip_norm if optimizer.grad_clip else 0
    clip = f"clip norm {limit:g}" if limit else "no clipping"
    values = {key: getattr(lr, key) for key in SCHEDULE_KEYS[lr.name or ""]}
    settings = [f"{key} {value:g}" for key, value in values.items() if value is not None]
    return {
        "optimizer": f"{optimizer.name}, {moments}, weight decay {optimizer.weight_decay:g}, {clip}",
        "schedule": ", ".join([lr.name or "", *settings]),
    }


def describe_device(precision: str) -> str:
    kernels = "fleetx kernels" if native.available() else "plain Paddle ops"
    if on_gpu():
        return f"{paddle.device.cuda.get_device_name()}, {precision}, {kernels}"
    threads = f"{thread_count()} thread{'s' * (thread_count() > 1)}"
    return f"CPU, {threads}, {precision}, {kernels}"
