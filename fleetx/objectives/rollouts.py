"""Answers by the current weights, with their rewards: for a step to learn from, or to validate."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fleetx.common.console import log
from fleetx.common.errors import BetweenStepsError, InputError
from fleetx.common.files import refuse_newer
from fleetx.common.hashing import key_of
from fleetx.common.heartbeat import heartbeat
from fleetx.config.generation_section import GenerationConfig
from fleetx.data.finetuning.packing import Example, PackedBatch, Prompt
from fleetx.engine.module import Progress
from fleetx.inference.completions import Completer, EncodedPrompt, Rollout
from fleetx.objectives.rewards import Group, Rewards, Scores, question_of, shown
from fleetx.objectives.sampler import Sampler

KEPT_ROLLOUTS = "rollouts.json"  # in a checkpoint
_VERSION = 1


@dataclass(frozen=True)
class Answer:
    """Unless `roll_out` shares all, a rank has only its own answers' tokens and text."""

    reward: float | None  # None if no function applies
    scores: dict[str, float | None]  # each function's
    length: int
    entropy: float  # summed over its tokens
    is_truncated: bool
    tokens: Sequence[int] = ()
    log_probs: Sequence[float] = ()  # the sampler's
    text: str = ""
    notes: Mapping[str, str] | None = None  # that the functions logged


Groups = dict[int, list[Answer]]  # by their prompt's position in the run


def roll_out(
    sampler: Sampler,
    prompts: Mapping[int, Prompt],
    config: GenerationConfig,
    rewards: Rewards,
    at: Progress,
    is_training: bool,
    shares_all: bool = False,
) -> Groups:
    """All ranks call this with their own prompts, and get the answers to those of all ranks."""
    layout, seed = sampler.layout, key_of(sampler.seed, "rollouts", is_training)
    heartbeat.begin(phase := f"the answers after step {at.step}")
    asked = {key_of(seed, n): EncodedPrompt("", x.ids, x.is_chat) for n, x in prompts.items()}
    found = sampler.answer(asked, config, Completer.rollouts)
    groups = [Group(*pair) for pair in zip(prompts.values(), found, strict=True)]

    def score() -> list[Any]:
        # One rank for each copy of the model, since a reward need not be the same twice.
        if layout.mp.rank or layout.sep.rank or layout.pp.rank:
            return []
        answer = partial(_answer, rewards=rewards, has_tokens=shares_all)
        own = zip(prompts, found, rewards.score(groups, at, is_training), strict=True)
        return [[position, [*map(vars, map(answer, x, scores))]] for position, x, scores in own]

    try:
        parts = layout.control.decide(phase, score, list)
    except InputError as error:
        raise BetweenStepsError(str(error)) from None
    # A rank without a prompt of its own repeats the first rank's, whose answers then count.
    everyones = _groups(item for part in reversed(parts) for item in part)
    if not shares_all:
        for position, own in zip(prompts, found, strict=True):
            everyones[position] = [*map(_with_tokens, everyones[position], own)]
    return everyones


def _answer(rollout: Rollout, scores: Scores, rewards: Rewards, has_tokens: bool) -> Answer:
    reward, is_truncated = rewards.total(scores.values), rollout.finish_reason == "length"
    length, entropy = len(rollout.token_ids), sum(rollout.entropies)
    answer = Answer(reward, scores.values, length, entropy, is_truncated, notes=scores.notes)
    return _with_tokens(answer, rollout) if has_tokens else answer


def _with_tokens(answer: Answer, rollout: Rollout) -> Answer:
    tokens, log_probs = rollout.token_ids, rollout.log_probs
    return replace(answer, tokens=tokens, log_probs=log_probs, text=rollout.plain_text)


def with_generated_answers(
    sampler: Sampler,
    batches: list[PackedBatch],
    config: GenerationConfig,
    share: float,
    has_chats: bool,
    is_training: bool,
    unit: int,
) -> list[PackedBatch]:
    """The choice of the samples and their draws follow from each one's place in the run."""
    seed = key_of(sampler.seed, "generate", is_training)

    def is_chosen(position: int) -> bool:
        """Evenly spread, so that each step has nearly its share."""
        return int((position + 1) * share) > int(position * share)

    asked = {
        key_of(seed, position, number): EncodedPrompt("", _prompt_of(example), has_chats)
        for batch in batches
        for position, sample in batch.contents.items()
        for number, example in enumerate(sample if is_chosen(position) else ())
    }
    found = dict(zip(asked, sampler.answer(asked, config, Completer.complete), strict=True))

    def examples(position: int, sample: Sequence[Example]) -> Sequence[Example]:
        if not is_chosen(position):
            return sample
        keys = (key_of(seed, position, number) for number in range(len(sample)))
        return [Example.answering(asked[key].ids, x.token_ids) for key in keys for x in found[key]]

    def with_answers(given: PackedBatch) -> PackedBatch:
        contents = {position: examples(position, x) for position, x in given.contents.items()}
        batch = PackedBatch.of(contents, unit, given.group_size * config.num_return_sequences)
        chosen = np.array([*map(is_chosen, contents)])
        return replace(batch, values={"generated": chosen[batch.samples[batch.scored]]})

    return [*map(with_answers, batches)]


def metrics_of(answers: Sequence[Answer]) -> dict[str, Sequence[float]]:
    """For a report, which takes the mean of each."""
    listed = defaultdict[str, list[float]](list)
    for answer in answers:
        for name, value in {"reward": answer.reward, **answer.scores}.items():
            listed[name] += [] if value is None else [value]
    lengths, truncated = [x.length for x in answers], [x.is_truncated for x in answers]
    return {**listed, "completion_length": lengths, "truncated": truncated}


def show(prompt: Prompt, answers: Sequence[Answer], step: int) -> None:
    """The best, a middling and the worst of a group."""
    ranked = sorted(answers, key=lambda x: (x.reward is None, -(x.reward or 0)))
    lines = [f"[sample] step {step}, {prompt.where}: {shown(question_of(prompt))}"]
    for answer in (ranked[n] for n in sorted({0, len(ranked) // 2, len(ranked) - 1})):
        reward = "none" if answer.reward is None else f"{answer.reward:.3g}"
        notes = "".join(f", {name} {shown(x)}" for name, x in (answer.notes or {}).items())
        lines.append(f"  reward {reward}: {shown(answer.text)}{notes}")
    log.info("\n".join(lines))


def stored(groups: Groups) -> bytes:
    listed = [[position, [*map(asdict, answers)]] for position, answers in groups.items()]
    return json.dumps({"version": _VERSION, "groups": listed}).encode()


def read_stored(checkpoint: Path) -> Groups:
    if not (path := checkpoint / KEPT_ROLLOUTS).exists():
        return {}
    content = json.loads(path.read_bytes())
    refuse_newer(path, content["version"], _VERSION)
    return _groups(content["groups"])


def _prompt_of(example: Example) -> list[int]:
    return example.tokens[: example.scored[0] + 1].tolist()


def _groups(listed: Any) -> Groups:
    groups = {position: [Answer(**fields) for fields in own] for position, own in listed}
    return dict(sorted(groups.items()))
