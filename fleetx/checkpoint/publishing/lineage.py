"""Where weights come from, and what was done to them, in terms that anyone may read."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

FILE_NAME = "lineage.json"
HUB = "https://huggingface.co"
_MOST_STAGES = 32  # a loop of runs and merges may go on for ever

Item = TypeVar("Item")
Value = bool | int | float | str | list[float] | list[str]
Sampling = dict[str, bool | int | float]  # by the keys of generation_config.json

TITLES = {
    "pretrain": "pretraining",
    "sft": "supervised finetuning",
    "dpo": "DPO",
    "grpo": "GRPO",
    "classify": "training as a classifier",
    "distill": "distillation",
    "custom": "training with a custom objective",
    "merge": "merging",
    "prune": "pruning",
}


class Licence(BaseModel):
    ids: list[str] = Field(min_length=1)  # the hub's, such as apache-2.0 or other
    name: str | None = None
    link: str | None = None


class Ancestor(BaseModel):
    """A model that was made elsewhere. A local one has no name."""

    name: str | None = Field(default=None, pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")  # on the hub
    revision: str | None = Field(default=None, pattern=r"^\w+$")
    licence: Licence | None = None


class Stage(BaseModel):
    method: str  # an objective, or a command
    step: int | None = None
    inputs: list[str] = []  # the titles of the models that were merged
    settings: dict[str, Value] = {}
    results: dict[str, dict[str, float]] = {}  # by when they were measured, and then by metric

    @property
    def title(self) -> str:
        return TITLES.get(self.method, self.method)


class Lineage(BaseModel):
    version: Literal[1] = 1
    bases: list[Ancestor] = []  # none, if training began with random weights
    teachers: list[Ancestor] = []
    stages: list[Stage] = []  # oldest first
    sampling: Sampling = {}  # if no generation_config.json has it

    @classmethod
    def unknown(cls) -> "Lineage":
        return cls(bases=[Ancestor()])

    @classmethod
    def after(cls, sources: Sequence["Lineage"], stage: Stage) -> "Lineage":
        stages = distinct(earlier for source in sources for earlier in source.stages)
        return cls(
            bases=distinct(base for source in sources for base in source.bases),
            teachers=distinct(teacher for source in sources for teacher in source.teachers),
            stages=[*stages, stage][-_MOST_STAGES:],
            sampling=next((source.sampling for source in sources if source.sampling), {}),
        )

    @property
    def licence(self) -> Licence | None:
        """The one that all bases have, and all teachers, whose terms may bind their students."""
        found = distinct(model.licence for model in (*self.bases, *self.teachers))
        return found[0] if self.bases and len(found) == 1 else None

    @property
    def title(self) -> str:
        if not self.stages:
            return next((base.name for base in self.bases if base.name), "a local model")
        last = self.stages[-1]
        return last.title if last.step is None else f"{last.title}, step {last.step:,}"

    def as_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True)


def distinct(items: Iterable[Item]) -> list[Item]:
    return [*{repr(item): item for item in items}.values()]
