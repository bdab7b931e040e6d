"""Supervised finetuning: the cross entropy of the answers."""

from paddle import Tensor

from fleetx.data.finetuning.packing import PackedBatch
from fleetx.engine.module import Losses
from fleetx.objectives.objective import Objective


class Sft(Objective):
    rows = "chats"
    reads_only_targets = True

    def loss(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        return self.cross_entropy(batch, hidden)
