"""Finds the layouts that fit, and the number of devices on which one would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np

from fleetx.common.arithmetic import divisors, factorisations
from fleetx.config.layouts import chunk_sizes_for, expert_degrees, micro_sizes, model_faults
from fleetx.config.parallel import Degrees
from fleetx.planner.candidates import CORE_ATTN, FULL, FULL_ATTN, NONE, Candidate, Candidates
from fleetx.planner.memory import fits, host_memory_of, memory_of
from fleetx.planner.timing import timing_of
from fleetx.planner.workload import Workload


@dataclass(frozen=True)
class Estimate:
    candidate: Candidate
    memory: dict[str, float]  # bytes, by the fields of `Memory`
    seconds: float  # of a step
    bubble: float
    sent: float
    host: float  # the bytes that it offloads

    @property
    def peak(self) -> float:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Ranking:
    best: list[Estimate]
    fitting: int
    valid: int
    smallest: Estimate | None  # of the valid ones


def estimates(work: Workload, layouts: Candidates) -> list[Estimate]:
    memory, timing = vars(memory_of(work, layouts)), timing_of(work, layouts)
    others = timing.seconds, timing.bubble, timing.sent, host_memory_of(work, layouts)
    return [
        Estimate(
            _with_chunk_sizes(work, layouts.candidate(n)),
            {name: float(column[n]) for name, column in memory.items()},
            *(float(column[n]) for column in others),
        )
        for n in range(len(layouts.dp))
    ]


def _with_chunk_sizes(work: Workload, candidate: Candidate) -> Candidate:
    sizes = chunk_sizes_for(work.config, work.spec, candidate.degrees)
    return replace(candidate, chunk_sizes=sizes)


def rank_layouts(work: Workload, devices: int, count: int | None) -> Ranking:
    """The `count` fastest of those that fit; among equals, the smallest."""
    layouts = valid_layouts(work, devices)
    peaks = memory_of(work, layouts).peak
    fitting = np.flatnonzero(fits(work, layouts, peaks))
    order = np.lexsort([peaks[fitting], timing_of(work, layouts.take(fitting)).seconds])
    best = estimates(work, layouts.take(fitting[order[:count]]))
    smallest = estimates(work, layouts.take(np.argmin(peaks, keepdims=True))) if len(peaks) else []
    return Ranking(best, len(fitting), len(peaks), next(iter(smallest), None))


def devices_that_fit(
    work: Workload, tried: int, memory_among: Callable[[int], float]
) -> int | None:
    """The next larger number of devices, in whole nodes, on which a layout fits; else a smaller.

    `memory_among` gives one device's memory in a job of so many, since CPU ranks share a host's.
    """
    splits = [
        (mp, sep, options[-1])
        for mp, sep in product(divisors(work.spec.num_attention_heads), repeat=2)
        if (options := _sequence_options(work, mp, sep))
    ]
    # No layout takes less than ZeRO-3 with single samples that are recomputed.
    rows = [
        (1, sharding, mp, 1, sep, 1, 1, 3 if sharding > 1 else 0, sequence, 1, FULL)
        for sharding, (mp, sep, sequence) in product(divisors(work.batch), splits)
    ]
    stages = np.arange(1.0, min(_most_stages(work), 256) + 1)
    layouts = Candidates.of_rows(np.repeat(rows, len(stages), axis=0))
    layouts = replace(layouts, pp=np.tile(stages, len(rows)))
    counts, of_layout = np.unique(layouts.ranks.astype(np.int64), return_inverse=True)
    room = np.array([memory_among(int(count)) for count in counts])
    has_room = memory_of(work, layouts).peak <= room[of_layout]
    counts = counts[
        of_layout[has_room & (host_memory_of(work, layouts) <= work.device.host_memory)]
    ]
    if work.device.is_gpu:
        counts = counts[(counts <= work.device.per_node) | (counts % work.device.per_node == 0)]
    larger = counts[counts > tried]
    return int(larger.min()) if len(larger) else int(counts.max()) if len(counts) else None


def valid_layouts(work: Workload, devices: int) -> Candidates:
    sequence_options = cache(partial(_sequence_options, work))

    @cache
    def micro_batches(data_ranks: int, stages: int, virtual: int) -> list[int]:
        return micro_sizes(work.config, Degrees(dp=data_ranks, pp=stages, virtual=virtual))

    rows: list[tuple[int, ...]] = []
    for dp, sharding, mp, pp, sep in factorisations(devices, 5):
        for virtual in _interleavings(_most_stages(work), pp):
            rows += product(
                *([degree] for degree in (dp, sharding, mp, pp, sep, virtual)),
                expert_degrees(work.spec, dp * sharding),
                (1, 2, 3) if sharding > 1 else (0,),
                sequence_options(mp, sep),
                micro_batches(dp * sharding, pp, virtual),
            )
    # Computing fused attention again would save nothing.
    parts = [CORE_ATTN, FULL_ATTN] if work.keeps_scores else [FULL_ATTN]
    levels = [NONE, *parts, FULL] if work.spec.recomputes_attention else [NONE, FULL]
    table = np.repeat(np.array(rows, np.int32), len(levels), axis=0)
    return Candidates.of_rows(np.column_stack([table, np.tile(levels, len(rows))]))


def _interleavings(layers: int, stages: int) -> Iterator[int]:
    """Only those that cut equal chunks, which are all that could pay.

    Blocks that share keys and values count as one of the `layers`.
    """
    if stages <= layers:
        yield from divisors(layers // stages) if stages > 2 and layers % stages == 0 else [1]


def _most_stages(work: Workload) -> int:
    borders = (x.spec.last_border for x in (work, work.teacher) if x)
    return min(borders) + 1 if "pp" in work.axes else 1


def _sequence_options(work: Workload, mp: int, sep: int) -> list[bool]:
    """The settings of sequence parallelism, if any, with which these degrees divide the models."""
    degrees = Degrees(mp=mp, sep=sep)
    options = [] if degrees.beyond(work.axes) else [False, True] if mp > 1 else [False]
    for spec in (x.spec for x in (work, work.teacher) if x):
        options = [x for x in options if not any(model_faults(work.config, spec, degrees, x))]
    return options
