"""The keys of `Optimizer`, with its learning rate schedule."""

from typing import Annotated, Literal

from pydantic import Field

from fleetx.config.fields import BelowOne, Count, NonNegative, Positive, Section, key

ScheduleName = Literal[
    "CosineAnnealingWithWarmupDecay", "LinearDecayWithWarmup", "Constant", "WarmupStableDecay"
]


class ScheduleConfig(Section):
    name: ScheduleName | None = key(None, "If unset, the first that has the given keys.")
    max_lr: NonNegative | None = key(None, "The cosine's peak. If unset, 3e-4.")
    min_lr: NonNegative | None = key(
        None, "The floor of the cosine or WSD. If unset, peak / 10, or 0 for WSD."
    )
    warmup_rate: Annotated[float, Field(ge=0, le=1)] | None = key(
        None, "The cosine's warm-up, as a share of `decay_steps`. If unset, 0.01."
    )
    decay_steps: Count | None = key(
        None, "The cosine reaches its floor at this step. If unset, the last."
    )
    learning_rate: NonNegative | None = key(None, "The other schedules' peak. If unset, 3e-4.")
    warmup: NonNegative | None = key(
        None, "Linear or WSD warm-up steps. Below 1, a share of the run. If unset, 0."
    )
    decay: NonNegative | None = key(None, "WSD's decay, counted like `warmup`. If unset, 0.2.")


class ClipConfig(Section):
    clip_norm: NonNegative = key(1.0, "Limits the gradient norm, if `grad_clip` is given.")


class OptimizerConfig(Section):
    name: Literal["AdamW", "Adam", "SGD", "Muon"] = key(
        "AdamW", "[Training](training.md) compares them."
    )
    weight_decay: NonNegative = key(0.01, "Applies to matrices and embeddings only.")
    beta1: BelowOne = key(0.9, "Adam's first-moment decay.")
    beta2: BelowOne = key(0.95, "Adam's second-moment decay.")
    epsilon: Positive = key(1e-8, "Added to Adam's denominator.")
    momentum: BelowOne = key(0.0, "For SGD and Muon. Muon takes 0 as 0.95.")
    lr: ScheduleConfig = ScheduleConfig()
    grad_clip: ClipConfig | None = None
