"""Direct preference optimization (Rafailov et al., 2023)."""

import paddle.nn.functional as F
from paddle import Tensor

from fleetx.data.finetuning.packing import PackedBatch
from fleetx.engine.module import Losses
from fleetx.objectives.objective import Objective


class Dpo(Objective):
    rows = "preferences"
    has_reference = True
    reads_only_targets = True

    @property
    def beta(self) -> float:
        assert self.config.model.dpo
        return self.config.model.dpo.beta

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        log_ratios = self.log_probs(batch, hidden) - self.reference_log_probs(batch)
        chosen, rejected = self.beta * log_ratios
        margin = chosen - rejected
        return self.mean_of(
            -F.log_sigmoid(margin),
            reward_accuracy=margin > 0,
            reward_margin=margin,
            reward_chosen=chosen,
            reward_rejected=rejected,
        )

    def describe(self) -> dict[str, str]:
        return super().describe() | {"task": f"DPO, beta {self.beta:g}"}
