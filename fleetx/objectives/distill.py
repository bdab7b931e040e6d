"""Knowledge distillation (Hinton et al., 2015), also on the student's own samples (GKD)."""

from dataclasses import replace
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.config import Config
from fleetx.config.data_section import RowKind
from fleetx.config.objective_sections import DistillConfig
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.engine.module import Losses
from fleetx.objectives.objective import Objective


class Distill(Objective):
    rows: RowKind = "chats"
    reads_only_targets = True

    def __init__(self, config: Config, *others: Any) -> None:
        self.rows = config.data.train.dataset.rows  # it also takes prompts and plain text
        super().__init__(config, *others)

    @property
    def keys(self) -> DistillConfig:
        assert self.config.model.distill
        return self.config.model.distill

    @property
    def on_policy(self) -> float:
        """Validation keeps the given answers, so that its losses are comparable."""
        return self.keys.on_policy if self.model.training or self.rows == "prompts" else 0

    def prepare(self, batches: list[Any]) -> list[Any]:
        if self.on_policy:
            batches = self.generate(batches, share=self.on_policy)
            lengths = [x for batch in batches for x in _generated_lengths(batch)]
            self.report(completion_length=lengths)
        for batch in batches:
            batch.values["teacher"] = self.teacher.predictions(batch)
        return batches

    def loss(self, batch: Any, hidden: Tensor) -> Losses:
        keys, teacher = self.keys, batch.values["teacher"]
        weight: float | np.ndarray = keys.label_weight
        if self.on_policy:  # the student's own tokens are no labels
            weight = keys.label_weight * ~batch.values["generated"]
        is_reverse = keys.divergence == "reverse"
        losses = self.divergence(batch, hidden, teacher, keys.temperature, is_reverse, weight)
        terms = dict(losses.terms)
        if self.on_policy:
            del terms["cross_entropy"]
        if not keys.label_weight:  # it is the loss
            del terms["divergence"]
        return replace(losses, terms=terms)

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        return {"loss": None, "divergence": scores["loss"]} | scores

    def scoring(self) -> dict[str, Any]:
        return super().scoring() | self.keys.model_dump(exclude={"on_policy"})

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"Model.objective": self.config.objective}

    def describe(self) -> dict[str, str]:
        keys = self.keys
        task = f"distillation, {keys.divergence} KL at temperature {keys.temperature:g}"
        if keys.label_weight:
            task += f", label weight {keys.label_weight:g}"
        if keys.on_policy:
            task += f", the student writes {keys.on_policy:.0%} of the samples"
        return super().describe() | {"task": task}


def _generated_lengths(batch: PackedBatch) -> np.ndarray:
    """Of each answer that the student wrote."""
    examples = batch.examples[0, batch.scored[batch.values["generated"]]]
    return np.unique(examples, return_counts=True)[1]
