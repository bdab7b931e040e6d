"""Calls reward functions as TRL does. They are the user's code, so any of them may fail."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Thread
from types import SimpleNamespace
from typing import Any, NamedTuple

from fleetx.common.errors import InputError, counted
from fleetx.common.heartbeat import heartbeat
from fleetx.config.model_section import ModelConfig
from fleetx.config.objective_sections import EXACT_MATCH
from fleetx.config.objectives import METRIC, REWARDS, import_named
from fleetx.data.finetuning.packing import Prompt
from fleetx.data.finetuning.prompts import PromptSamples
from fleetx.data.readers.chats import split_at_reasoning
from fleetx.data.readers.fields import find_name
from fleetx.engine.module import Progress
from fleetx.engine.preemption import StoppedError
from fleetx.engine.reporting.records import OWN_FIELDS
from fleetx.inference.completions import Rollout

# Names in GRPO's and validation's reports, which a function's mean must not replace
_RESERVED = {"reward", "reward_std", "entropy", "completion_length", "truncated", "equal_rewards"}
_RESERVED |= {"kl", "clipped", "sampling_gap", "ppl", "examples", *OWN_FIELDS}
_SHOWN = 300  # characters of a text in a message


def exact_match(completions: list[Any], reference: list[str | None]) -> list[float | None]:
    """Spaces around an answer, and reasoning before it, do not count."""

    def final(text: str) -> str:
        return split_at_reasoning(text)[1].strip()

    texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    return [
        None if right is None else float(final(text) == final(str(right)))
        for text, right in zip(texts, reference, strict=True)
    ]


class Group(NamedTuple):
    prompt: Prompt
    completions: Sequence[Rollout]


@dataclass
class Scores:
    """Of one completion."""

    values: dict[str, float | None] = field(default_factory=dict)  # by function, and `log_metric`
    notes: dict[str, str] = field(default_factory=dict)  # from `log_extra`


class RewardFunction:
    def __init__(self, key: str, path: str, others: Sequence[str] = ()) -> None:
        """It is reported under the last word of its import `path`, if that name is free."""
        self._function: Callable[..., Any] = (
            exact_match if path == EXACT_MATCH else import_named(key, path, [], "function")
        )
        self.path, name = path, _last_word(path)
        is_taken = name in _RESERVED or any(name == _last_word(x) for x in others if x != path)
        self.name = path if is_taken else name
        self._parameters = inspect.signature(self._function).parameters

    def score(self, groups: Sequence[Group], scores: list[list[Scores]], at: Progress) -> None:
        """Each call gets one group, so no result depends on how ranks divide the prompts."""
        calls = [self._begin(group, own, at) for group, own in zip(groups, scores, strict=True)]
        for group, own, result in zip(groups, scores, calls, strict=True):
            heartbeat.begin(f"the reward function {self.path}, on {group.prompt.where}")
            try:
                values = result()
            except StoppedError:
                raise
            except (Exception, SystemExit) as error:  # it may have run the model's own code
                raise self._fault(group, self._culprit(group, at), _raised(error)) from None
            for completion, value in zip(own, self._numbers(group, values), strict=True):
                completion.values[self.name] = value

    def _begin(self, group: Group, scores: list[Scores], at: Progress) -> Callable[[], Any]:
        """Returns what gives the result. An async function works on all groups at once."""
        call = partial(self._function, **self._arguments(group, scores, at))
        parts = self._function, type(self._function).__call__
        return _started(call).result if any(map(inspect.iscoroutinefunction, parts)) else call

    def _arguments(self, group: Group, scores: list[Scores], at: Progress) -> dict[str, Any]:
        def log_metric(name: str, value: float) -> None:
            for own in scores:
                own.values[f"{self.name}/{name}"] = float(value)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for own, value in zip(scores, values, strict=True):
                own.notes[column] = str(value)

        prompt = group.prompt
        texts: list[Any] = [x.plain_text for x in group.completions]
        if prompt.is_chat:
            texts = [[{"role": "assistant", "content": text}] for text in texts]
        row = {"reference": prompt.reference} | prompt.columns | {"prompts": prompt.given}
        if self.path == EXACT_MATCH:  # ours never reads a column that merely has this name
            row["reference"] = prompt.reference
        state = SimpleNamespace(global_step=at.step, max_steps=at.last_step, epoch=at.epoch)
        given: dict[str, Any] = {name: [deepcopy(x) for _ in texts] for name, x in row.items()}
        given |= {
            "completions": texts,
            "completion_ids": [list(x.token_ids) for x in group.completions],
            "trainer_state": state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        named = {name: given[own] for name in self._parameters if (own := find_name(given, name))}
        takes_all = any(x.kind is x.VAR_KEYWORD for x in self._parameters.values())
        return given | named if takes_all else named

    def _culprit(self, group: Group, at: Progress) -> int | None:
        """The first completion on which the function also fails alone."""
        for number, completion in enumerate(group.completions):
            try:
                self._begin(Group(group.prompt, [completion]), [Scores()], at)()
            except StoppedError:
                raise
            except (Exception, SystemExit):
                return number
        return None

    def _numbers(self, group: Group, values: Any) -> list[float | None]:
        values = values.tolist() if hasattr(values, "tolist") else values
        count = len(group.completions)
        if not isinstance(values, list | tuple) or len(values) != count:
            given = counted(len(values), "reward") if isinstance(values, list) else shown(values)
            wanted = f"a list of {counted(count, 'reward')}, one for each completion"
            raise self._fault(group, None, f"returned {given}, but should return {wanted}")
        for number, value in enumerate(values):
            if value is not None and not _is_finite(value):
                complaint = f"returned {shown(value)}; a reward is a finite number, or None"
                raise self._fault(group, number, complaint)
        return [None if value is None else float(value) for value in values]

    def _fault(self, group: Group, number: int | None, complaint: str) -> InputError:
        prompt, title = group.prompt, "the first completion" if number is None else "the completion"
        lines = [
            f"the reward function {self.path} {complaint}",
            f"the row: {prompt.where}, with the columns {', '.join(prompt.columns) or '(none)'}",
            f"the prompt: {shown(question_of(prompt))}",
            f"{title}: {shown(group.completions[number or 0].plain_text)}",
        ]
        return InputError("\n  ".join(lines))


class Rewards:
    """`Model.grpo.rewards` with their weights. Validation adds `Model.metric.eval.name`."""

    def __init__(self, model: ModelConfig) -> None:
        paths = model.grpo.rewards if model.grpo else []
        weights = (model.grpo and model.grpo.reward_weights) or [1.0] * len(paths)
        self.functions = [RewardFunction(REWARDS, path, paths) for path in paths]
        self.weights = {x.name: weight for x, weight in zip(self.functions, weights, strict=True)}
        if (metric := model.answer_metric) and metric not in paths:
            self.functions.append(RewardFunction(METRIC, metric, paths))
        # Under another name, an exact match could pass for the reward of a run's own functions.
        self.has_total = bool(paths) and self.weights != {EXACT_MATCH: 1}
        usual = "reward" if self.has_total else EXACT_MATCH
        self.headline = next((x.name for x in self.functions if x.path == metric), usual)

    def check(self, samples: PromptSamples, is_training: bool) -> None:
        if any(function.path == EXACT_MATCH for function in self._used(is_training)):
            samples.check_references()

    def score(self, groups: Sequence[Group], at: Progress, is_training: bool) -> list[list[Scores]]:
        """For each completion of each group."""
        scores = [[Scores() for _ in group.completions] for group in groups]
        for function in self._used(is_training):
            function.score(groups, scores, at)
        return scores

    def total(self, values: dict[str, float | None]) -> float | None:
        """The weighted sum of those that are not None, if there is any."""
        terms = [w * x for name, w in self.weights.items() if (x := values[name]) is not None]
        return math.fsum(terms) if terms else None

    def _used(self, is_training: bool) -> list[RewardFunction]:
        return [x for x in self.functions if x.name in self.weights or not is_training]


def question_of(prompt: Prompt) -> str:
    return prompt.given if isinstance(prompt.given, str) else str(prompt.given[-1]["content"])


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"


def _last_word(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _raised(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if last.filename == __file__ else f" ({last.filename}:{last.lineno})"
    return f"raised {type(error).__name__}: {error}{place}"


def _started(call: Callable[[], Coroutine[Any, Any, Any]]) -> Future[Any]:
    async def run() -> Any:
        try:
            return await call()
        except SystemExit as error:  # it would end the loop
            raise RuntimeError(f"it called exit({error.code})") from error

    return asyncio.run_coroutine_threadsafe(run(), _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a function's client may be bound to it. A notebook has its own."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
