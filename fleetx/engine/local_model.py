"""This rank's part of a module's model, and its forward and backward passes over a batch."""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleetx.checkpoint.loading import load_weight, packing_of, random_source
from fleetx.checkpoint.source import TensorSource
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.config.data_section import Split
from fleetx.config.parallel import batch_sizes, passes_to_run
from fleetx.data.batching import Share, prefetched, shares_of
from fleetx.data.samples import Samples
from fleetx.distributed import balance
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters import weights as weight_tools
from fleetx.distributed.parameters.placement import held_as, packed_weights
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.distributed.pipeline_schedule import PipelineSchedule
from fleetx.distributed.precision import settle_precision
from fleetx.engine.metrics import BatchMetrics
from fleetx.engine.module import Filler, Losses, Module
from fleetx.ops.runtime import amp, randomness
from fleetx.spec.tensor import Origin

OnPass = Callable[[float], None]  # is told the fraction of this rank's work that is done


@dataclass(frozen=True)
class MicroBatch:
    share: Share
    data: Any
    shape: Hashable | None


@dataclass(frozen=True)
class Backward:
    scale: Tensor  # of the summed loss
    around: Callable[[int], AbstractContextManager[None]]  # each pass, by its chunk


Batches = Generator[tuple[range, list[MicroBatch]], None, None]


def read_batches(
    module: Module, split: Split, samples: Samples, batches: Iterable[range], prepares: bool = True
) -> Batches:
    """Each batch, with this rank's micro-batches of it."""
    config, layout, size = module.config, module.layout, batch_sizes(module.config, split).micro

    def read(batch: range) -> tuple[range, list[Share], list[Any]]:
        shares = shares_of(batch, size, layout.data_rank, layout.data_ranks)
        return batch, shares, [samples.batch(share.samples) for share in shares]

    workers = config.data.section(split).loader.num_workers
    with closing(prefetched(read, batches, workers)) as ahead:
        for batch, shares, data in ahead:
            with paddle.no_grad():
                data = module.prepare(data) if prepares else data
            if not isinstance(data, list) or len(data) != len(shares):
                name = type(module).__name__
                raise InputError(f"{name}.prepare must return a list of as many batches as it gets")
            if module.prepares_batches:
                shares, data = _without_fillers(shares, data, layout.control)
            data = samples.same_shape(data) if layout.pp.size > 1 else data
            yield batch, list(map(MicroBatch, shares, data, map(samples.shape_of, data)))


def _without_fillers(
    shares: list[Share], data: list[Any], control: ControlPlane
) -> tuple[list[Share], list[Any]]:
    """Ranks make the same passes, so one is left out only if it teaches none of them anything."""
    counts = [x.counts and not isinstance(own, Filler) for x, own in zip(shares, data, strict=True)]
    needed = control.decide("the passes", lambda: counts, lambda ranks: np.any(ranks, 0).tolist())
    kept = np.flatnonzero(needed).tolist() or [0]
    batches = [x.batch if isinstance(x, Filler) else x for x in data]
    return [replace(shares[n], counts=counts[n]) for n in kept], [batches[n] for n in kept]


class LocalModel:
    def __init__(self, module: Module, offloads: bool = False, updates: bool = True) -> None:
        """Only if the run `updates` them do 16-bit weights get masters."""
        config, self.layout, self.module = module.config, module.layout, module
        wish, spec = config.engine.mix_precision, module.model_spec(config)
        self.precision = module.precision = settle_precision(wish, spec, self.layout.control)
        randomness.seed_paddle(config.global_.seed)
        base_type = config.model.lora.base_type if config.model.lora else None
        # It is opened early, since a file's own types have a say in the packed ones.
        self._source = module.initial_weights() if base_type else None
        with held_as(WeightTypes(self.precision, packing_of(base_type, self._source))):
            module.model = module.build_model()
        if updates:
            self.store = ParameterStore(module.model, self.layout, self.precision, offloads)
        else:
            amp.cast_weights(module.model, self.precision)
            self.store = ParameterStore(module.model, self.layout)
        self.weights = self.store.weights
        has_experts = bool(spec and spec.expert_counts)  # perhaps only in other stages
        if self.layout.ep.size > 1 and not has_experts:
            raise InputError(
                f"Distributed.ep_degree is {self.layout.ep.size}, but the model has no experts"
            )
        self._balance_weight = config.balance_loss_weight if has_experts else 0.0
        self._pipeline = PipelineSchedule(self.layout) if self.layout.pp.size > 1 else None

    def initialize(self, only_frozen_base: bool = False) -> TensorSource | None:
        """Loads and returns the module's initial weights. What those need not have is random."""
        if only_frozen_base and not self.store.has_frozen_base:
            return None
        weights = [
            x for x in self.weights if x.info.origin is Origin.FROZEN_BASE or not only_frozen_base
        ]
        source, self._source = self._source or self.module.initial_weights(), None
        seed, packed, new = self.module.config.global_.seed, packed_weights(self.module.model), []
        for weight in weights:
            is_optional = weight.info.origin is Origin.ADDED
            if source is None or (is_optional and weight.shard.name not in source.shapes):
                new.append(weight)
            else:
                load_weight(weight, source)
        weight_tools.initialize(new, seed)
        for matrix in packed:
            load_weight(matrix, source or random_source(matrix.info, seed))
        weight_tools.require_equal_replicas(weights, self.layout)
        self.store.refresh()
        return source

    def run_passes(
        self, batches: Sequence[MicroBatch], backward: Backward | None, on_pass: OnPass
    ) -> BatchMetrics:
        """Accumulates the gradient of the scaled loss. With None it runs only forward."""
        if self._pipeline:
            return self._run_pipeline(batches, backward, on_pass)
        metrics = BatchMetrics(self.layout)
        for done, batch in enumerate(batches):
            with self._forward_of(batch, backward, metrics):
                losses = self._checked(self.module.step(batch.data), "step")
            if backward:
                heartbeat.beat()
                on_pass((done + 1 / 3) / len(batches))
                with backward.around(0):
                    _scaled(losses, batch.share, backward.scale).backward()
            metrics.add(losses, batch.share)
            on_pass((done + 1) / len(batches))
        return metrics

    def backward_passes(self, batches: Sequence[MicroBatch]) -> int:
        return sum(map(len, self._groups(batches))) if self._pipeline else len(batches)

    @contextmanager
    def _forward_of(
        self, batch: MicroBatch, backward: Backward | None, metrics: BatchMetrics, chunk: int = 0
    ) -> Iterator[None]:
        heartbeat.beat()
        place = randomness.Place(self.module.config.global_.seed, batch.share.samples.start)
        randomness.seed_paddle(place.seed, place.first_sample)  # for a module's stock dropout
        is_training = self.module.model.training
        weight = self._balance_weight if batch.share.counts else 0.0
        scale = backward.scale * weight if backward and weight else None
        with (
            randomness.at(place),
            amp.autocast(self.precision),
            self.store.running(("forward", chunk, is_training)),
            balance.collecting(scale, is_training) as found,
        ):
            yield
        metrics.add_balance(found, batch.share)

    def _checked(self, losses: object, method: str) -> Losses:
        if not isinstance(losses, Losses):
            name = f"{type(self.module).__name__}.{method}"
            raise InputError(f"{name} must return fleetx.Losses, not {type(losses).__name__}")
        return losses

    def _run_pipeline(
        self, batches: Sequence[MicroBatch], backward: Backward | None, on_pass: OnPass
    ) -> BatchMetrics:
        """Leaves the order of the passes to the schedule."""
        assert self._pipeline
        layout, groups = self.layout, list(self._groups(batches))
        metrics, ordered = BatchMetrics(layout), [batch for group in groups for batch in group]
        done = dict.fromkeys(layout.own_chunks, 0)  # each chunk meets the micro-batches in order

        def run_chunk(chunk: int, hidden: Tensor | None) -> Tensor:
            on_pass(sum(done.values()) / len(done) / len(ordered))
            batch = ordered[done[chunk]]
            done[chunk] += 1
            with self._forward_of(batch, backward, metrics, chunk):
                result = self.module.step_chunk(batch.data, chunk, hidden)
            if not layout.is_last_chunk(chunk):
                return result
            metrics.add(losses := self._checked(result, "step_chunk"), batch.share)
            return _scaled(losses, batch.share, backward.scale) if backward else losses.total

        for group in groups:
            around = backward.around if backward else None
            self._pipeline.run(run_chunk, len(group), around, group[0].shape)
        on_pass(1.0)
        return metrics

    def _groups(self, batches: Sequence[MicroBatch]) -> Iterator[list[MicroBatch]]:
        """A schedule takes micro-batches of one size, so a short batch may need several."""
        for _, same_size in groupby(batches, lambda batch: len(batch.share.samples)):
            group = list(same_size)
            filler = replace(group[0], share=replace(group[0].share, counts=False))
            passes = passes_to_run(len(group), self.layout.pp.size, self.layout.chunks_per_stage)
            yield group + [filler] * (passes - len(group))


def _scaled(losses: Losses, share: Share, scale: Tensor) -> Tensor:
    """What backward starts from. A filler's gradient is zero."""
    total = losses.total.astype("float32").reshape([]) * scale
    return total if share.counts else total * 0
