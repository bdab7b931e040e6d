"""Learning rates as a function of the step, which counts from 1."""

import math

from fleetx.config.optimizer_section import ScheduleConfig
from fleetx.config.resolve import CONSTANT, LINEAR, STABLE


def learning_rate(
    config: ScheduleConfig, step: int, last_step: int | None, first_plan: int | None = None
) -> float:
    """`last_step` is None in a run without an end. `first_plan` is what it was at first."""
    if config.name == STABLE:
        return _stable(config, step, last_step, first_plan or last_step or 0)
    if config.name == CONSTANT:
        return config.learning_rate or 0.0
    if config.name == LINEAR:
        assert last_step is not None
        return _linear(config.learning_rate or 0.0, config.warmup or 0.0, step - 1, last_step)
    horizon = config.decay_steps or last_step
    assert horizon is not None
    warmup = (config.warmup_rate or 0.0) * horizon
    return _cosine(config.max_lr or 0.0, config.min_lr or 0.0, warmup, step, horizon)


def last_stable_step(config: ScheduleConfig, last_step: int | None) -> int | None:
    """After it a WSD schedule decays."""
    if config.name != STABLE or last_step is None:
        return None
    return max(0, last_step - math.ceil(_steps(config.decay, last_step)))


def _stable(config: ScheduleConfig, step: int, last_step: int | None, first_plan: int) -> float:
    """Rises, stays, and falls linearly. The step after the last would have `min_lr`."""
    peak, floor = config.learning_rate or 0.0, config.min_lr or 0.0
    warmup = _steps(config.warmup, first_plan)
    rate, stable = peak * min(1, step / (warmup or 1)), last_stable_step(config, last_step)
    if stable is None or last_step is None or step <= stable:
        return rate
    return min(rate, floor + (peak - floor) * (last_step - step + 1) / (last_step - stable))


def _steps(steps_or_share: float | None, total: int) -> float:
    given = steps_or_share or 0
    return int(given * total + 1e-9) if given < 1 else given


def _linear(peak: float, warmup: float, done: int, total: int) -> float:
    """Rises from 0 and falls to 0, as in transformers and PaddleNLP."""
    steps = _steps(warmup, total)
    return peak * (done / steps if done < steps else (total - done) / (total - steps))


def _cosine(peak: float, floor: float, warmup: float, step: int, horizon: int) -> float:
    if step <= warmup:
        return peak * step / warmup
    if step >= horizon:
        return floor
    angle = math.pi * (step - warmup) / (horizon - warmup)
    return floor + (peak - floor) * (1 + math.cos(angle)) / 2
