"""Scores a model by its own answers to held-out prompts."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from fleetx.common.console import log
from fleetx.common.errors import counted
from fleetx.common.files import write_keeping
from fleetx.config.generation_section import GenerationConfig
from fleetx.data.finetuning.packing import Prompt
from fleetx.data.finetuning.prompts import PromptSamples
from fleetx.engine.evaluation import of_source
from fleetx.engine.module import Progress
from fleetx.objectives.rewards import Rewards
from fleetx.objectives.rollouts import Answer, metrics_of, roll_out
from fleetx.objectives.sampler import Sampler

_BATCHES_PER_ROUND = 4
_FIRST_FIELD = b'{"row": '  # tells our files, which may be replaced, from the user's


def score_answers(
    sampler: Sampler,
    samples: PromptSamples,
    config: GenerationConfig,
    rewards: Rewards,
    at: Progress,
    file: Callable[[], Path],
    on_progress: Callable[[float], None],
) -> dict[str, float | None]:
    """Each prompt gets the likeliest tokens, so that only the weights move the score."""
    config = config.replace(decode_strategy="greedy_search", num_return_sequences=1, num_beams=None)
    layout, everything, answers = sampler.layout, range(len(samples)), list[Answer]()
    size = _BATCHES_PER_ROUND * config.batch_size * layout.data_ranks
    for start in everything[::size]:
        on_progress(start / len(samples))
        shared = everything[start : start + size]
        own = samples.prompts(shared[layout.data_rank :: layout.data_ranks])
        groups = roll_out(sampler, own, config, rewards, at, is_training=False, shares_all=True)
        answers += [answer for (answer,) in groups.values()]

    def write() -> None:
        line = partial(_line, has_total=rewards.has_total)
        lines = map(line, samples.prompts(everything).values(), answers)
        (path := file()).parent.mkdir(exist_ok=True)
        path = write_keeping(path, b"".join(lines), lambda head: head.startswith(_FIRST_FIELD))
        log.info(f"wrote {counted(len(answers), 'answer')} to {path}")

    layout.control.on_first("the writing of the answers", write)
    scores, rest = _means(answers, rewards), iter(answers)
    for part in samples.source_parts:
        source_means = _means([*islice(rest, len(part.samples))], rewards)
        scores |= of_source(part.name, source_means, rewards.headline)
    return scores


def _means(answers: list[Answer], rewards: Rewards) -> dict[str, float | None]:
    means = {name: fmean(x) if x else None for name, x in metrics_of(answers).items()}
    if not rewards.has_total:
        del means["reward"]
    return {rewards.headline: None} | means


def _line(prompt: Prompt, answer: Answer, has_total: bool) -> bytes:
    record: dict[str, object] = {"row": prompt.where, "prompt": prompt.given, "answer": answer.text}
    record |= {"reference": prompt.reference, "scores": answer.scores}
    record |= {"reward": answer.reward} if has_total else {}
    record |= {"truncated": answer.is_truncated} | ({"notes": answer.notes} if answer.notes else {})
    return (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
