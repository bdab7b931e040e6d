"""Modules in which something goes wrong at a known place."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle

from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.runtime.randomness import current_place
from tests.parallel.processes import wait_until
from tests.toy_module import Weighted, WithStockLayers


class Faulty(Pretrain):
    """In step 3 the last rank does what the file `fault` says: raise, die, wait or sleep."""

    updates = -1

    def after_update(self, applied):
        self.updates += 1

    def step_chunk(self, batch, chunk, hidden):
        is_last = self.layout.world.rank == self.layout.world.size - 1
        if is_last and self.updates == 2 and Path("fault").exists():
            fault = Path("fault").read_text()
            Path("fault").rename("struck")
            if fault == "raise":
                raise ZeroDivisionError("a planted fault")
            if fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "wait":
                wait_until(lambda: not Path("struck").exists())
            else:
                time.sleep(600)
        return super().step_chunk(batch, chunk, hidden)


class Diverges(Pretrain):
    """The last rank's loss is NaN in the steps that the file `bad_steps` lists."""

    def step_chunk(self, batch, chunk, hidden):
        losses = super().step_chunk(batch, chunk, hidden)
        step = current_place().first_sample // self.config.global_.global_batch_size + 1
        is_last = self.layout.world.rank == self.layout.world.size - 1
        if is_last and str(step) in Path("bad_steps").read_text().split():
            return replace(losses, total=losses.total * float("nan"))
        return losses


class StopsItself(WithStockLayers):
    """After the forward pass that the file `stop_at` names, it gets SIGTERM and takes very long."""

    def step(self, batch):
        losses = super().step(batch)
        place = f"{'train' if self.model.training else 'eval'} {batch[0]}"
        if Path("stop_at").exists() and Path("stop_at").read_text() == place:
            Path("stop_at").unlink()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return losses


class Unseeded(Weighted):
    def build_model(self):
        layer = paddle.nn.Linear(1, 1)
        layer.bias.set_value(np.random.default_rng().random(1, np.float32))
        return layer


class ScoresByRank(Weighted):
    """Each validation is the best so far on rank 0, and the worst on the others."""

    best_metric, validations = "score", 0

    def step(self, batch):
        losses = super().step(batch)
        return replace(losses, predictions=losses.total.reshape([1, 1]))

    def metrics(self, split, predictions):
        self.validations += split == "eval"
        return {"score": self.validations * (-1 if self.layout.world.rank else 1)}


class Prints(Weighted):
    def step(self, batch):
        print(batch, flush=True)
        return super().step(batch)


class OddNames(Weighted):
    def step(self, batch):
        losses = super().step(batch)
        return replace(losses, terms=dict.fromkeys(["top1%", "$\\x$", "a/b"], losses.count))
