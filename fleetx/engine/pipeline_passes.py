"""One batch's passes through a pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from paddle import Tensor

from fleetx.config.parallel import passes_to_run
from fleetx.data.windows import TokenBatch
from fleetx.distributed.pipeline import Pipeline
from fleetx.engine.module import Losses, Module
from fleetx.engine.passes import MicroBatch, OnPass, Passes, Tally, scaled
from fleetx.engine.precision import Precision


class PipelinePasses(Passes):
    def __init__(self, module: Module, precision: Precision) -> None:
        super().__init__(module, precision)
        self._pipeline = Pipeline(module.layout)

    def train(self, batches: Sequence[MicroBatch], scale: Tensor, on_pass: OnPass) -> Tally:
        return self._run(batches, scale, on_pass)

    def count(self, batches: Sequence[MicroBatch]) -> int:
        return sum(map(len, self._runs(batches)))

    def evaluate(self, batches: Sequence[MicroBatch]) -> Tally:
        return self._run(batches, None, lambda done: None)

    def _run(self, batches: Sequence[MicroBatch], scale: Tensor | None, on_pass: OnPass) -> Tally:
        layout, runs = self.module.layout, list(self._runs(batches))
        tally, ordered = Tally(layout), [batch for run in runs for batch in run]
        done = dict.fromkeys(layout.own_chunks, 0)  # each chunk meets the micro-batches in order

        def run_chunk(chunk: int, hidden: Tensor | None) -> Tensor:
            on_pass(sum(done.values()) / len(done) / len(ordered))
            batch = ordered[done[chunk]]
            done[chunk] += 1
            with self.forward_of(batch):
                result = self.module.step_chunk(batch.data, chunk, hidden)
            if not isinstance(result, Losses):
                return result
            tally.add(result, batch.share)
            return result.total if scale is None else scaled(result, batch.share, scale)

        for run in runs:
            shape = data.tokens.shape if isinstance(data := run[0].data, TokenBatch) else None
            self._pipeline.run(run_chunk, len(run), scale is not None, shape)
        on_pass(1.0)
        return tally

    def _runs(self, batches: Sequence[MicroBatch]) -> Iterator[list[MicroBatch]]:
        """A schedule takes micro-batches of one size, so a short batch may need several."""
        layout = self.module.layout
        for _, same_size in groupby(batches, lambda batch: len(batch.share.samples)):
            run = list(same_size)
            filler = MicroBatch(replace(run[0].share, counts=False), run[0].data)
            passes = passes_to_run(len(run), layout.pp.size, layout.chunks_per_stage)
            yield run + [filler] * (passes - len(run))
