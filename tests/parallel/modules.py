"""Modules that look at a parallel run from inside."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetx import Losses, nn
from fleetx.distributed.parameters.placement import Placement, placements_of
from fleetx.distributed.parameters.weights import read_values
from fleetx.objectives.pretrain import Pretrain
from tests.toy_module import Rows, Weighted


class Uneven(Pretrain):
    """Digits are no targets, so counts differ between samples, ranks and stretches."""

    def step_chunk(self, batch, chunk, hidden):
        is_digit = (batch.labels >= ord("0")) & (batch.labels <= ord("9"))
        uneven = replace(batch, labels=np.where(is_digit, -1, batch.labels))
        return super().step_chunk(uneven, chunk, hidden)


class ShowsReplicas(Uneven):
    def assets(self):  # every rank is asked at each save
        whole = [
            p for p in self.model.parameters() if placements_of(p)["mp"] is not Placement.SHARDED
        ]
        values = {p.info.shard.name: read_values(p, p.info.shard).tolist() for p in whole}
        out = self.config.engine.save_load.output_dir
        Path(out, f"replicas-{self.layout.world.rank}.json").write_text(json.dumps(values))
        return {}


class OverflowsOnOneRank(Pretrain):
    """In the second step, one gradient of the last rank is infinite."""

    passes = 0

    def build_model(self):
        model = super().build_model()
        if self.layout.world.rank == self.layout.world.size - 1:
            model.norm.bias.register_hook(self._spoil)
        return model

    def _spoil(self, gradient):
        self.passes += 1
        spoils = self.passes == self.config.engine.accumulate_steps + 1
        return gradient + float("inf") if spoils else gradient


class KnownNorms(Weighted):
    """Two shards with gradients 3 and 4, and a replicated weight with 12."""

    splits_model = True

    def build_model(self):
        return nn.Linear(nn.TensorSpec("split.weight", (2, 1), "mlp", 0, 0, True), self.layout)

    def step(self, batch):
        total = (3 + self.layout.mp.rank) * self.model.weight.sum() + 12 * self.model.bias.sum()
        return Losses(total, 1)


class Five(Rows):
    def __len__(self):
        return 5


class ScoresFive(Weighted):
    def build_data(self, split):
        return Five() if split != "test" else None

    def values(self, position):
        return [10.0**position]


class Sleeps(Pretrain):
    """Each rank in turn keeps the others waiting for SLEEP_SECONDS."""

    passes = 0

    def step_chunk(self, batch, chunk, hidden):
        if self.passes == self.layout.world.rank * self.config.engine.accumulate_steps:
            time.sleep(float(os.environ["SLEEP_SECONDS"]))
        self.passes += 1
        return super().step_chunk(batch, chunk, hidden)
