"""This rank's part of a module's model: its first values, and its passes without an update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from fleetx.checkpoint.source import TensorSource, load_shards
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed import weights as weight_tools
from fleetx.distributed.device import on_gpu
from fleetx.engine.findings import Findings, merged
from fleetx.engine.module import Module
from fleetx.engine.passes import MicroBatch, Passes
from fleetx.engine.pipeline_passes import PipelinePasses
from fleetx.engine.precision import Precision
from fleetx.ops import randomness


@dataclass(frozen=True)
class Scores:
    loss: float | None  # the mean per target; None if there is no target
    terms: dict[str, float]
    predictions: np.ndarray | None


class Network:
    def __init__(self, module: Module) -> None:
        config, self.layout, self.module = module.config, module.layout, module
        self.precision = Precision(config.engine.mix_precision, on_gpu())
        randomness.seed_paddle(config.global_.seed)
        module.model = module.build_model()
        cast = self.precision.cast_weights if self.precision.has_masters else None
        self.weights = weight_tools.collect_weights(module.model, self.layout, cast)
        self.passes = (PipelinePasses if self.layout.pp.size > 1 else Passes)(
            module, self.precision
        )

    def initialise(self, only_borrowed: bool = False) -> TensorSource | None:
        """From the module's initial weights, and at random where those need not have one.

        Returns those initial weights.
        """
        weights = [weight for weight in self.weights if weight.spec.borrowed or not only_borrowed]
        if not weights:
            return None
        source = self.module.initial_weights()
        new: list[weight_tools.Weight] = []
        stored: list[weight_tools.Weight] = []
        for weight in weights:
            lacks = source is None or (weight.spec.added and weight.shard.name not in source.shapes)
            (new if lacks else stored).append(weight)
        weight_tools.initialise(new, self.module.config.global_.seed)
        if source:
            load_shards(source, [(weight.shard, weight.values) for weight in stored])
        weight_tools.require_equal_replicas(weights, self.layout)
        weight_tools.refresh_parameters(weights, self.layout)
        return source

    @paddle.no_grad()
    def evaluate(self, batches: Iterable[Sequence[MicroBatch]], phase: str) -> Scores:
        """All ranks must be in the same `phase` before the first collective."""
        heartbeat.begin(phase)
        self.layout.control.barrier(phase)
        sums = paddle.zeros([2], "float64")
        findings = Findings()
        self.module.model.eval()
        try:
            for tally in map(self.passes.evaluate, batches):
                sums += tally.sums()
                findings.absorb(tally.findings)
        finally:
            self.module.model.train()
        loss, count = self.layout.world.sum_(sums).tolist()
        terms, rows = self.layout.control.decide(f"the end of {phase}", findings.own_part, merged)
        return Scores(loss / count if count else None, terms, np.array(rows) if rows else None)
