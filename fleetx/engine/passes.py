"""Forward and backward passes over one batch's micro-batches."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.config.batches import batch_sizes
from fleetx.config.data_section import Split
from fleetx.data.batching import Share, shares_of
from fleetx.data.prefetch import prefetched
from fleetx.data.samples import Samples
from fleetx.distributed.layout import Layout
from fleetx.engine.findings import Findings
from fleetx.engine.module import Losses, Module
from fleetx.engine.precision import Precision
from fleetx.ops import randomness

OnPass = Callable[[float], None]  # is told the part of this rank's work that is done


@dataclass(frozen=True)
class MicroBatch:
    share: Share
    data: Any


Batches = Generator[tuple[range, list[MicroBatch]], None, None]


def read_batches(
    module: Module, split: Split, samples: Samples, batches: Iterable[range]
) -> Batches:
    """Each batch, with this rank's micro-batches of it."""
    config, layout, size = module.config, module.layout, batch_sizes(module.config, split).micro

    def read(batch: range) -> tuple[range, list[MicroBatch]]:
        shares = shares_of(batch, size, layout.data_rank, layout.data_ranks)
        data = [samples.batch(share.samples) for share in shares]
        data = samples.same_shape(data) if layout.pp.size > 1 else data
        return batch, list(map(MicroBatch, shares, data))

    return prefetched(read, batches, config.data.section(split).loader.num_workers)


class Tally:
    """This rank's terms of the job's summed loss and count of targets."""

    def __init__(self, layout: Layout) -> None:
        self._speaks = layout.mp.rank == 0  # the other tensor-parallel ranks have the same loss
        self._totals: list[Tensor] = [paddle.zeros([])]
        self._count, self._predicts = 0, layout.sep.rank == 0
        self.findings = Findings()

    def add(self, losses: Losses, share: Share) -> None:
        if self._speaks and share.counts:
            self._totals.append(losses.total.detach().astype("float32").reshape([]))
            self._count += losses.count
            self.findings.add_terms(losses)
            if self._predicts and losses.predictions is not None:
                self.findings.add_predictions(share.samples.start, losses.predictions)

    def sums(self) -> Tensor:
        total = paddle.stack(self._totals).astype("float64").sum(keepdim=True)
        return paddle.concat([total, paddle.full([1], self._count, "float64")])


class Passes:
    """One micro-batch after the other, for every layout without a pipeline."""

    def __init__(self, module: Module, precision: Precision) -> None:
        self.module, self.precision = module, precision

    def train(self, batches: Sequence[MicroBatch], scale: Tensor, on_pass: OnPass) -> Tally:
        """Adds the gradient of `scale` x the summed loss to the parameters."""
        tally = Tally(self.module.layout)
        for done, batch in enumerate(batches):
            with self.forward_of(batch):
                losses = self._step(batch)
            heartbeat.beat()
            on_pass((done + 1 / 3) / len(batches))
            scaled(losses, batch.share, scale).backward()
            tally.add(losses, batch.share)
            on_pass((done + 1) / len(batches))
        return tally

    def count(self, batches: Sequence[MicroBatch]) -> int:
        """The backward passes of `train`."""
        return len(batches)

    def evaluate(self, batches: Sequence[MicroBatch]) -> Tally:
        tally = Tally(self.module.layout)
        for batch in batches:
            with self.forward_of(batch):
                tally.add(self._step(batch), batch.share)
        return tally

    def _step(self, batch: MicroBatch) -> Losses:
        if not isinstance(losses := self.module.step(batch.data), Losses):
            name = type(self.module).__name__
            raise InputError(f"{name}.step must return fleetx.Losses, not {type(losses).__name__}")
        return losses

    @contextmanager
    def forward_of(self, batch: MicroBatch) -> Iterator[None]:
        heartbeat.beat()
        place = randomness.Place(self.module.config.global_.seed, batch.share.samples.start)
        randomness.seed_paddle(place.seed, place.first_sample)  # for a module's stock dropout
        with randomness.at(place), self.precision.autocast():
            yield


def scaled(losses: Losses, share: Share, scale: Tensor) -> Tensor:
    """What backward starts from. A filler's gradient is zero."""
    total = losses.total.astype("float32").reshape([]) * scale
    return total if share.counts else total * 0
