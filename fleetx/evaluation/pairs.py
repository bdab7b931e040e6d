"""Scores of pairs, for any language model."""

from dataclasses import replace
from typing import Any

from paddle import Tensor

from fleetx.data.finetuning.packing import PackedBatch
from fleetx.engine.module import Losses
from fleetx.objectives.dpo import Dpo
from fleetx.objectives.objective import Objective


class Preferences(Objective):
    """How often the model finds the chosen answer the likelier."""

    rows = "preferences"

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        return _preferences(self, batch, hidden)

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        return scores | {"loss": None}


class Rewards(Dpo):
    """The same, with DPO's loss and rewards."""

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        losses = super().loss(batch, hidden)
        return replace(losses, terms={**_preferences(self, batch, hidden).terms, **losses.terms})


def _preferences(objective: Objective, batch: PackedBatch, hidden: Tensor) -> Losses:
    chosen, rejected = sums = objective.log_probs(batch, hidden)
    means = sums / objective.lengths(batch)  # sums favour short answers
    return objective.mean_of(
        -chosen,
        accuracy=chosen > rejected,
        normalized_accuracy=means[0] > means[1],
        log_prob_chosen=chosen,
        log_prob_rejected=rejected,
    )
