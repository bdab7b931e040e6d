"""fleet's 1F1B and interleaved schedules, run over plain functions."""

import warnings
from collections.abc import Callable
from itertools import repeat
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from fleetx.distributed.layout import Layout

# Takes a chunk's number and the hidden states before it, or None. The last chunk returns the loss.
RunChunk = Callable[[int, Tensor | None], Tensor]


class Pipeline:
    """fleet sees no parameter, so it orders the passes and moves activations, and does no more."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._run_chunk: RunChunk | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No shared comm")  # GradientReducer ties the ends
            self._layers = meta_parallel.PipelineLayer(
                [self._function_of(number) for number in range(layout.chunk_count)],
                topology=layout.hybrid_groups.topology(),
                loss_fn=lambda loss, _: loss,
                seg_method="layer:chunk",
                num_virtual_pipeline_stages=layout.chunks_per_stage,
            )

    def run(self, run_chunk: RunChunk, passes: int, backward: bool) -> None:
        """Calls each of this rank's chunks `passes` times. All passes have one shape."""
        self._run_chunk = run_chunk
        unused = repeat((paddle.zeros([1]), None))  # chunks fetch their own data
        # A new schedule each time, because one remembers its count and its shapes.
        schedule = self._schedule_type(passes)(
            self._layers, self._layout.hybrid_groups, self.strategy(passes)
        )
        try:
            if backward:
                schedule.forward_backward_pipeline(unused, None)
            else:
                schedule.eval_batch(unused, compute_loss=True)
        finally:
            self._run_chunk = None

    def strategy(self, passes: int) -> Any:
        strategy = fleet.DistributedStrategy()
        strategy.pipeline_configs = {
            "accumulate_steps": passes,
            # Partial sends take it that all tensor-parallel ranks hold the same activations.
            "enable_partial_send_recv": not self._layout.sequence_parallel,
        }
        strategy.hybrid_configs = {"pp_configs": {"delay_scale_loss": True}}  # we divide later
        return strategy

    def _schedule_type(self, passes: int) -> Any:
        if self._layout.chunks_per_stage == 1:
            return meta_parallel.PipelineParallel
        if passes == self._layout.pp.size:
            return meta_parallel.PipelineParallelWithInterleaveFthenB
        return meta_parallel.PipelineParallelWithInterleave

    def _function_of(self, number: int) -> Callable[[Tensor], Tensor]:
        def chunk(hidden: Tensor) -> Tensor:
            assert self._run_chunk
            return self._run_chunk(number, hidden if number else None)

        return chunk
