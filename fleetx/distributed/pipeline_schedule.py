"""fleet's 1F1B and interleaved schedules, run over plain functions."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from fleetx.distributed.mesh import Layout

# Takes a chunk's number and the hidden states before it, or None. The last chunk returns the loss.
RunChunk = Callable[[int, Tensor | None], Tensor]
AroundBackward = Callable[[int], AbstractContextManager[None]]  # takes a chunk's number


class PipelineSchedule:
    """fleet sees no parameter, so it orders the passes and moves activations, and does no more."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._run_chunk: RunChunk | None = None
        self._around: AroundBackward | None = None
        self._latest: dict[bool, tuple[object, Any]] = {}  # for training, and for evaluation
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No shared comm")  # GradientReducer ties the ends
            self._layers = meta_parallel.PipelineLayer(
                [self._function_of(number) for number in range(layout.chunk_count)],
                topology=layout.hybrid_groups.topology(),
                loss_fn=lambda loss, _: loss,
                seg_method="layer:chunk",
                num_virtual_pipeline_stages=layout.chunks_per_stage,
            )

    def run(
        self, run_chunk: RunChunk, passes: int, around: AroundBackward | None, shape: object
    ) -> None:
        """Calls each of this rank's chunks `passes` times. All passes have one shape.

        Each backward pass runs within `around`. With None there are only forward passes.
        A schedule remembers its count, and the shapes that the hosts exchanged in its first pass.
        It serves again while `shape`, which is None if unknown, stays the same.
        """
        self._run_chunk, self._around, backward = run_chunk, around, around is not None
        unused = repeat((paddle.zeros([1]), None))  # chunks fetch their own data
        kind, schedule = self._latest.get(backward, (None, None))
        if shape is None or kind != (passes, shape):
            schedule = self._new_schedule(passes)
            self._latest[backward] = (passes, shape), schedule
        try:
            if backward:
                schedule.forward_backward_pipeline(unused, None)
            else:
                schedule.eval_batch(unused, compute_loss=True)
        finally:
            self._run_chunk = self._around = None

    def strategy(self, passes: int) -> Any:
        strategy = fleet.DistributedStrategy()
        strategy.pipeline_configs = {
            "accumulate_steps": passes,
            # Partial sends take it that all tensor-parallel ranks hold the same activations.
            "enable_partial_send_recv": not self._layout.sequence_parallel,
        }
        strategy.hybrid_configs = {"pp_configs": {"delay_scale_loss": True}}  # we divide later
        return strategy

    def _new_schedule(self, passes: int) -> Any:
        groups = self._layout.hybrid_groups
        schedule = self._schedule_type(passes)(self._layers, groups, self.strategy(passes))
        schedule._broadcast_final_loss = lambda *_: None  # unused, and the hosts would wait for it
        schedule._backward_step = partial(self._backward_step, schedule, schedule._backward_step)
        return schedule

    def _backward_step(self, schedule: Any, step: Any, *arguments: Any, **options: Any) -> Any:
        """The gradients' collectives must start before fleet waits for a neighbouring stage."""
        assert self._around
        with self._around(self._layout.own_chunks[schedule._virtual_pp_rank or 0]):
            return step(*arguments, **options)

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
