"""Group relative policy optimization (Shao et al., 2024), with TRL's keys and results.

A step samples a group of answers to each prompt, and scores them. It then makes the answers that
beat their group's mean likelier, and the others less likely.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import counted
from fleetx.config.data_section import Split
from fleetx.config.objective_sections import GrpoConfig
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.packing import Example, PackedBatch, Prompt
from fleetx.data.samples import Samples
from fleetx.engine.module import Filler, Losses
from fleetx.objectives import rollouts
from fleetx.objectives.objective import Objective
from fleetx.objectives.rollouts import KEPT_ROLLOUTS, Answer, Groups
from fleetx.ops import to_device

_EPSILON = 1e-4  # added to the rewards' standard deviation
_STEPS_BETWEEN_SAMPLES = 10  # in the log
_MOST_IDLE_STEPS = 3  # in a row, before a warning


class _Weighted(NamedTuple):
    answer: Answer
    advantage: float
    weight: float  # of each of its tokens


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Of rewards[prompts, answers], against their group's mean. NaN stands for no reward."""
    known = np.ma.masked_invalid(rewards)
    advantages = known - known.mean(1, keepdims=True)
    if scale != "none":
        advantages /= known.std(1 if scale == "group" else None, ddof=1, keepdims=True) + _EPSILON
    # The mean of equal rewards may differ from them in its last digit.
    return np.where(_are_equal(rewards)[:, None], 0, advantages.filled(0))


def _are_equal(rewards: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(rewards).ptp(1).filled(0) == 0


class Grpo(Objective):
    rows = "prompts"
    reads_only_targets = True
    reports_loss = False  # it is near 0 however well the run goes

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        assert self.config.model.grpo
        self.keys: GrpoConfig = self.config.model.grpo
        self.iterations = self.keys.num_iterations
        self.temperature = self.config.generation.temperature
        self._groups: Groups = {}  # of the latest batch, on all ranks
        self._idle_steps, self._has_warned = 0, False

    def prepare(self, batches: list[PackedBatch]) -> list[PackedBatch | Filler]:
        groups = self._groups_for(batches)
        rewards = _table(groups, lambda answer: answer.reward)
        advantages = advantages_of(rewards, self.keys.scale_rewards)
        self._report(groups, rewards)

        lengths = _table(groups, lambda answer: answer.length)
        weights = self._token_weights(lengths, _table(groups, lambda answer: answer.is_truncated))
        # Without the KL term, an answer that is as good as its group has no gradient.
        is_trained = (weights > 0) & ((advantages != 0) | (self.keys.beta > 0))
        is_trained |= self.has_dropout  # a mask depends on the answers before its own
        weights *= lengths[is_trained].sum()  # by which the engine divides

        trained = {
            position: [
                _Weighted(answer, advantages[row, column], weights[row, column])
                for column, answer in enumerate(group)
                if is_trained[row, column]
            ]
            for row, (position, group) in enumerate(groups.items())
        }
        return [self._micro_batch(batch.prompts, trained) for batch in batches]

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        keys, values = self.keys, batch.values
        log_probs = self.token_log_probs(batch, hidden, self.temperature)
        is_first = self.progress.iteration == 0  # then the weights are still the sampler's
        log_ratios = log_probs - (log_probs.detach() if is_first else values["sampled"])
        ratios = log_ratios.exp()
        if keys.importance_sampling_level == "sequence":
            ratios = _mean_of_each_answer(log_ratios, values["lengths"]).exp()

        clipped = ratios.clip(1 - keys.epsilon, 1 + (keys.epsilon_high or keys.epsilon))
        gains, clipped_gains = ratios * values["advantages"], clipped * values["advantages"]
        is_clipped = clipped_gains < gains
        losses = -paddle.where(is_clipped, clipped_gains, gains)
        terms = {"clipped": is_clipped} if self.iterations > 1 else {}
        if is_first:
            terms["sampling_gap"] = (log_probs - values["sampled"]).abs()
        if keys.beta:  # Schulman's k3 estimator, weighted by the importance ratio
            to_reference = values["reference"] - log_probs
            terms["kl"] = (to_reference.exp() - to_reference - 1) * log_ratios.exp()
            losses += keys.beta * terms["kl"]
        return self.mean_of(losses * values["weights"], **terms)

    def _groups_for(self, batches: list[PackedBatch]) -> Groups:
        at = self.progress
        if at.iteration and [*self._groups] == [*at.batch]:
            self.generated_tokens = 0
            return self._groups
        # Later iterations may be resumed in another layout, so rank 0 must have all answers.
        groups = self.roll_out(batches, self.keys.num_generations, shares_all=self.iterations > 1)
        self.generated_tokens = sum(x.length for group in groups.values() for x in group)
        if self.layout.world.rank == 0 and at.step % _STEPS_BETWEEN_SAMPLES < self.iterations:
            position, prompt = next(iter(batches[0].prompts.items()))
            rollouts.show(prompt, groups[position], at.step + 1)
        self._groups = groups
        return groups

    def _token_weights(self, lengths: np.ndarray, is_truncated: np.ndarray) -> np.ndarray:
        """For each answer, the share of the step's loss that one of its tokens has."""
        mask = 1 - is_truncated * self.keys.mask_truncated_completions
        match self.keys.loss_type:
            case "dapo":
                return mask / max((mask * lengths).sum(), 1)
            case "grpo":
                return mask / (lengths * lengths.size)
            case "dr_grpo":
                return mask / (self.config.generation.max_dec_len * lengths.size)

    def _micro_batch(
        self, prompts: Mapping[int, Prompt], trained: Mapping[int, list[_Weighted]]
    ) -> PackedBatch | Filler:
        if own := {position: trained[position] for position in prompts if trained[position]}:
            return self._packed(own, {position: prompts[position].ids for position in own})
        # Other ranks may need this pass, so it gets one token that weighs nothing.
        position, token = min(prompts), [self.tokenizer.start_of_text]
        answer = Answer(None, {}, 1, entropy=0, is_truncated=False, tokens=token, log_probs=[0])
        nothing = _Weighted(answer, advantage=0, weight=0)
        return Filler(self._packed({position: [nothing]}, {position: token}))

    def _packed(
        self, trained: Mapping[int, list[_Weighted]], prompts: Mapping[int, list[int]]
    ) -> PackedBatch:
        """The answers share their prompt's tokens, as any examples with one prefix do."""
        examples = {
            position: [x for one in group for x in self._examples(prompts[position], one.answer)]
            for position, group in trained.items()
        }
        batch = PackedBatch.of(examples, token_unit(self.config), group_size=1)
        answers, advantages, weights = zip(*chain(*trained.values()), strict=True)
        lengths = batch.values["lengths"] = [len(answer.tokens) for answer in answers]
        for name, of_tokens in (
            ("advantages", np.repeat(advantages, lengths)),
            ("weights", np.repeat(weights, lengths)),
            ("sampled", np.concatenate([answer.log_probs for answer in answers])),
        ):
            batch.values[name] = to_device(of_tokens.astype(np.float32))
        if self.keys.beta:
            batch.values["reference"] = self.initial_log_probs(batch, self.temperature)
        return batch

    def _examples(self, prompt: list[int], answer: Answer) -> list[Example]:
        """Under LongRoPE, the sampler changed its frequencies where the text passed a border."""
        scaling = self.model.spec.rope_scaling
        whole = Example.answering(prompt, answer.tokens)
        return whole.parted(scaling.border if scaling else None)

    def _report(self, groups: Groups, rewards: np.ndarray) -> None:
        answers, known = [*chain(*groups.values())], rewards[~np.isnan(rewards)]
        self._warn(rewards)
        self.report(**rollouts.metrics_of(answers))
        self.report(
            reward_std=[known.std(ddof=1)] if len(known) > 1 else [],
            equal_rewards=_are_equal(rewards),
            entropy=[sum(x.entropy for x in answers) / sum(x.length for x in answers)],
        )

    def _warn(self, rewards: np.ndarray) -> None:
        if self.layout.world.rank > 0:
            return
        if (count := np.isnan(rewards).sum()) and not self._has_warned:
            log.warning(f"no function gave a reward to {counted(count, 'answer')} of this step")
            self._has_warned = True
        self._idle_steps = self._idle_steps + 1 if _are_equal(rewards).all() else 0
        if self._idle_steps == _MOST_IDLE_STEPS:
            log.warning(
                f"for {_MOST_IDLE_STEPS} steps, all answers of each group have had the same "
                "reward, which teaches nothing. Unless they are all right, reward partial success"
            )

    def use_initial_weights(
        self,
        data: Mapping[Split, Samples],
        predict: Callable[[Samples], np.ndarray],
        resumed: Path | None,
    ) -> None:
        super().use_initial_weights(data, predict, resumed)
        if self.keys.beta and self.trains:
            self.keep_base()
        if resumed and self.progress.iteration:
            self._groups = rollouts.read_stored(resumed)

    def assets(self) -> dict[str, bytes]:
        """The weights that wrote a batch's answers are gone after its first step."""
        kept = {KEPT_ROLLOUTS: rollouts.stored(self._groups)} if self.progress.iteration else {}
        return super().assets() | kept

    def flops_per_token(self) -> float:
        return 0  # no one figure suits decoding and training

    def describe(self) -> dict[str, str]:
        keys, limit = self.keys, self.config.generation.max_dec_len
        groups = f"groups of {keys.num_generations} answers of up to {limit:,} tokens"
        task = f"GRPO ({keys.loss_type}), {groups}, beta {keys.beta:g}"
        return super().describe() | {"task": task}


def _table(groups: Groups, value: Callable[[Answer], float | None]) -> np.ndarray:
    """[prompts, answers], with NaN for None."""
    return np.array([[*map(value, group)] for group in groups.values()], float)


def _mean_of_each_answer(of_tokens: Tensor, lengths: list[int]) -> Tensor:
    """[tokens]: each token gets the mean of its answer."""
    is_its_token = to_device(np.eye(len(lengths), dtype=np.float32).repeat(lengths, 1))
    means = (of_tokens * is_its_token).sum(1) / is_its_token.sum(1)
    return (means.unsqueeze(1) * is_its_token).sum(0)
