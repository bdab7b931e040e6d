"""The keys within `Model` that belong to an objective: its options, losses and metrics."""

from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from fleetx.config.data_section import RowKind
from fleetx.config.fields import Count, Listed, NonNegative, Positive, Section, key, spelt

LossName = Literal["CrossEntropyLoss", "MSELoss", "L1Loss"]
MetricName = Literal["Accuracy", "AccuracyAndF1", "Mcc", "PearsonAndSpearman"]
METRIC_NAMES = [*get_args(MetricName), "ExactMatch"]
# Each of ours, with the rows that it reads.
OBJECTIVES: dict[str, RowKind] = {
    "pretrain": "text",
    "sft": "chats",
    "dpo": "preferences",
    "classify": "labelled",
    "grpo": "prompts",
    "distill": "chats",
}
DISTILLED: tuple[RowKind, ...] = ("chats", "prompts", "text")  # all that distill reads
EXACT_MATCH = "exact_match"  # the built-in reward
Share = Annotated[float, Field(ge=0, le=1)]


class DpoConfig(Section):
    beta: Positive = key(0.1, "Higher values keep the model closer to its reference.")


def reward_name(given: Any) -> Any:
    is_ours = isinstance(given, str) and given.lower().replace("_", "") == "exactmatch"
    return EXACT_MATCH if is_ours else given


def _scaling(given: Any) -> Any:
    """TRL also takes true and false."""
    return {"true": "group", "false": "none"}.get(str(given).lower(), given)


class GrpoConfig(Section):
    rewards: Annotated[
        Listed[Annotated[str, BeforeValidator(reward_name)]], Field(min_length=1)
    ] = key([EXACT_MATCH], "[Reward functions](rl.md#rewards), each as `package.file.function`.")
    reward_weights: Listed[float] | None = key(None, "One for each function. If unset, 1.")
    num_generations: Annotated[Count, Field(ge=2)] = key(8, "Completions in a prompt's group.")
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = key(
        "dapo", "Averages over the step's tokens, over each completion's, or over `max_dec_len`."
    )
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = key(
        "group", "Divides advantages by the standard deviation of these rewards."
    )
    beta: NonNegative = key(0.0, "Weighs the KL divergence from the initial model.")
    epsilon: Positive = key(0.2, "Clips the ratio of new to old probability at 1 - `epsilon`.")
    epsilon_high: Positive | None = key(None, "Clips it at 1 + this. If unset, `epsilon`.")
    num_iterations: Count = key(1, "Steps that learn from each batch of completions.")
    importance_sampling_level: Literal["token", "sequence"] = key(
        "token", "Takes that ratio for each token, or one for the completion (GSPO)."
    )
    mask_truncated_completions: bool = key(False, "Gives no loss to those that reach the limit.")

    @model_validator(mode="after")
    def _check(self) -> "GrpoConfig":
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"needs one of reward_weights for each of {len(self.rewards)} rewards")
        if len(set(self.rewards)) < len(self.rewards):
            raise ValueError("should name each of its rewards once")
        return self


class TeacherConfig(Section):
    pretrained: str | None = key(
        None, "The [teacher](distillation.md): any `Model.pretrained` with the same tokenizer."
    )
    revision: str | None = key(None, "Its branch, tag or commit on the hub.")
    weight_type: Literal["float32", "bfloat16", "int8", "int4"] | None = key(
        None, "The type in which its weights are held. If unset, as stored."
    )


class DistillConfig(Section):
    temperature: Positive = key(1.0, "Divides both models' logits.")
    divergence: Literal["forward", "reverse"] = key(
        "forward", "KL(teacher, student), or in `reverse` KL(student, teacher)."
    )
    label_weight: Share = key(0.0, "The share of the loss that is the data's cross entropy.")
    on_policy: Share = key(0.0, "The share of samples whose answers the student writes.")


class LossChoice(Section):
    name: LossName | None = key(None, "A classifier's loss. If unset, the other split's or task's.")


class LossConfig(Section):
    train: LossChoice = LossChoice()
    eval: LossChoice = LossChoice()


class MetricChoice(Section):
    name: Annotated[str, BeforeValidator(partial(spelt, words=METRIC_NAMES))] | None = key(
        None,
        "A classifier's `Accuracy`, `AccuracyAndF1`, `Mcc` or `PearsonAndSpearman`. `eval` may "
        "[score generated answers](evaluation.md#generated-answers) by `ExactMatch` or a reward "
        "function. If unset, for `eval`, that of `train` or the task.",
    )


class MetricConfig(Section):
    train: MetricChoice = MetricChoice()
    eval: MetricChoice = MetricChoice()
