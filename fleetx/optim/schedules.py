"""Learning rates as a function of the step, which counts from 1."""

import math

from fleetx.config.resolve import CONSTANT, LINEAR
from fleetx.config.schema import ScheduleConfig


def learning_rate(config: ScheduleConfig, step: int, last_step: int | None) -> float:
    """`last_step` is None in a run without an end."""
    if config.name == CONSTANT:
        return config.learning_rate or 0.0
    if config.name == LINEAR:
        assert last_step is not None
        return _linear(config.learning_rate or 0.0, config.warmup or 0.0, step - 1, last_step)
    horizon = config.decay_steps or last_step
    assert horizon is not None
    warmup = (config.warmup_rate or 0.0) * horizon
    return _cosine(config.max_lr or 0.0, config.min_lr or 0.0, warmup, step, horizon)


def _linear(peak: float, warmup: float, done: int, total: int) -> float:
    """Rises from 0 and falls to 0, as in transformers and PaddleNLP."""
    steps = int(warmup * total + 1e-9) if warmup < 1 else warmup
    return peak * (done / steps if done < steps else (total - done) / (total - steps))


def _cosine(peak: float, floor: float, warmup: float, step: int, horizon: int) -> float:
    if step <= warmup:
        return peak * step / warmup
    if step >= horizon:
        return floor
    return (
        floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (horizon - warmup))) / 2
    )
