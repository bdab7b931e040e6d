"""A step's time and traffic, with the overlap of communication and computation on GPUs."""

from dataclasses import dataclass

import numpy as np

from fleetx.config.parallel import overlaps_gradients
from fleetx.planner.candidates import CORE_ATTN, FULL, FULL_ATTN, Candidates, Column
from fleetx.planner.workload import GRADIENT_BYTES, Stage, Workload


@dataclass(frozen=True)
class _Efficiency:
    """How near a kind of device comes to its peak rates."""

    half_rate_rows: float  # a matmul of so few rows, or columns, reaches half of a large one's rate
    streamed: float  # values read or written outside the matmuls, per token and unit of width
    launch: float  # the seconds that the host takes for one block's forward and backward
    latency: float  # the seconds of an empty collective


_CPU = _Efficiency(half_rate_rows=20, streamed=60, launch=1e-3, latency=4e-4)
_GPU = _Efficiency(half_rate_rows=100, streamed=220, launch=1.5e-3, latency=2e-5)
_ROUTING = 4e-10  # seconds in which the host passes over one probability, while the device waits
_LINK_SHARE = 0.8  # of its nominal speed
_OVERLAP_COST = 0.25  # the share of a hidden collective's time that the kernels beside it lose
_FORWARD, _BACKWARD = 1 / 3, 2 / 3  # of a pass's computation
_WEIGHT_GRADIENTS = 0.15  # likewise, those of the column-parallel layers


@dataclass(frozen=True)
class Timing:
    seconds: Column
    bubble: Column  # the share of the passes' time in which a stage waits
    sent: Column  # bytes, by the busiest rank


@dataclass(frozen=True)
class _Cost:
    seconds: Column
    sent: Column | float = 0.0

    def __add__(self, other: "_Cost") -> "_Cost":
        return _Cost(self.seconds + other.seconds, self.sent + other.sent)

    def behind(self, window: Column | float, share: Column | float) -> "_Cost":
        """What is left if up to `share` of it runs beside `window` seconds of computation."""
        hidden = np.minimum(share * self.seconds, window)
        return _Cost(self.seconds - (1 - _OVERLAP_COST) * hidden, self.sent)


def timing_of(work: Workload, layouts: Candidates) -> Timing:
    stages, passes, virtual = layouts.pp, work.passes(layouts), layouts.virtual
    ends = Stage.ends(work, layouts)
    computed = [(stage, _compute(stage)) for stage in ends]
    first, last = (_Cost(x) + _traffic_of_a_pass(stage, x) for stage, x in computed)
    update = [_update(stage, x) for stage, x in computed]
    # The slowest stage sets the pace, and the others' time shows while the pipeline fills.
    slowest, fastest = (
        np.maximum(first.seconds, last.seconds),
        np.minimum(first.seconds, last.seconds),
    )
    seconds = passes * slowest + (stages - 1) * fastest / virtual
    return Timing(
        seconds + np.maximum(update[0].seconds, update[1].seconds),
        (stages - 1) / (virtual * passes + stages - 1),
        np.maximum(passes * first.sent + update[0].sent, passes * last.sent + update[1].sent),
    )


def _efficiency(work: Workload) -> _Efficiency:
    return _GPU if work.device.is_gpu else _CPU


def _recomputed(stage: Stage, level: int) -> Column:
    """The share of blocks whose forward pass runs again at this level or above."""
    return np.where(stage.layouts.recompute >= level, stage.work.recomputed_share, 0.0)


def _compute(stage: Stage) -> Column:
    work, layouts, efficiency = stage.work, stage.layouts, _efficiency(stage.work)
    device, width, tokens = work.device, work.spec.hidden_size, work.tokens(layouts)
    # Forward, the input's gradient, and the weight's gradient unless it is frozen.
    matmuls = 2 + any(weight.trained for weight in work.spec.block_matrices())
    projections = stage.attention_matrices
    per_token = projections * (matmuls + _recomputed(stage, FULL_ATTN))
    per_token += (stage.active_matrices - projections) * (matmuls + _recomputed(stage, FULL))
    # Fused attention skips the future, and computes its scores again in backward.
    span = 2 * work.span if work.keeps_scores else work.spec.attended_span(work.span)
    attention = work.spec.attention_width * span / layouts.mp
    attention *= device.matmul_share / device.attention_share
    per_token += attention * (3.5 + _recomputed(stage, CORE_ATTN))
    flops = 2 * tokens * (stage.layers * per_token + matmuls * stage.logits * width)
    narrowness = efficiency.half_rate_rows * (1 / tokens + layouts.mp / width)
    seconds = flops / (work.peak_flops * device.matmul_share) * (1 + narrowness)

    # Half of what is streamed lies around the matmuls, where all ranks may have all tokens.
    streamed = efficiency.streamed * width * (1 / layouts.token_split + 1 / layouts.mp) / 2
    streamed += 20 * work.keeps_scores * work.spec.num_attention_heads * work.span / layouts.mp
    passes = 1 + _recomputed(stage, FULL) / 3
    logits = stage.logits * (20 if device.is_gpu else 4)
    bytes_ = tokens * work.hidden_bytes * (stage.layers * streamed * passes + logits)
    seconds += bytes_ / device.bandwidth
    # A GPU computes while its host launches the next kernels.
    launches = stage.layers * efficiency.launch * (passes + 0.1 * _recomputed(stage, CORE_ATTN))
    routing: Column | float = 0.0
    if moe := work.spec.moe:
        launches += stage.layers * passes * moe.num_experts / layouts.ep * efficiency.launch / 3
        # An expert's matmuls have fewer rows than a dense layer's.
        rows = tokens * moe.top_k * layouts.ep / moe.num_experts
        share = (stage.active_matrices - projections) * matmuls / per_token
        seconds *= 1 + share * efficiency.half_rate_rows * (1 / rows - 1 / tokens)
        routing = stage.layers * tokens * moe.num_experts * (moe.top_k + 8) * _ROUTING
        routing *= 1 + _recomputed(stage, FULL)
    return routing + (np.maximum(seconds, launches) if device.is_gpu else seconds + launches)


def _overlapping(stage: Stage) -> tuple[Column, Column]:
    """The shares of the gradients' and the weights' collectives that may be hidden.

    One bucket has nothing to hide behind. A CPU does its collectives itself.
    """
    config, share = stage.work.config, (1 - 1 / stage.buckets) * stage.work.device.is_gpu
    return share * overlaps_gradients(config), share * config.distributed.sharding.broadcast_overlap


def _traffic_of_a_pass(stage: Stage, computing: Column) -> _Cost:
    work, layouts, spec = stage.work, stage.layouts, stage.work.spec
    hidden = work.tokens(layouts) * spec.hidden_size * work.hidden_bytes
    attended = hidden * spec.attention_width / spec.hidden_size
    # An all-reduce counts as a reduce-scatter and an all-gather.
    all_reduces = 4 + _recomputed(stage, FULL_ATTN) + _recomputed(stage, FULL)
    gathers = stage.layers * (2 * all_reduces + 2 * layouts.sequence_parallel) + 4 * (
        stage.largest_table > 0
    )
    cost = _gather(work, layouts, "mp", gathers * hidden, gathers / 2)
    cost = cost.behind(_WEIGHT_GRADIENTS * computing, work.device.is_gpu * 2 / all_reduces)
    # Ranks that share key heads reduce-scatter QKV, and all-gather its gradient.
    projections = (
        stage.layers * (2 + _recomputed(stage, FULL_ATTN)) * (spec.key_value_heads % layouts.mp > 0)
    )
    cost += _gather(work, layouts, "mp", projections * 3 * attended, projections)
    all_to_alls = stage.layers * (
        2 + _recomputed(stage, FULL_ATTN)
    )  # of QKV, and of attention's result
    cost += _gather(work, layouts, "sep", all_to_alls * 4 * attended / layouts.mp, 2 * all_to_alls)
    if spec.moe:  # to the experts and back, each way
        exchanges = stage.layers * (4 + 2 * _recomputed(stage, FULL))
        cost += _gather(work, layouts, "ep", exchanges * spec.moe.top_k * hidden, 1.5 * exchanges)
    # To two neighbours, but for the ends of two stages. Tensor-parallel ranks each send a part.
    sends = layouts.virtual * np.minimum(layouts.pp - 1, 2)
    cost += _send(work, layouts, "pp", sends * hidden / layouts.mp, sends)

    # ZeRO-2 reduces the gradients in every pass. ZeRO-3 also gathers the weights, each way.
    reduces, gathers = layouts.zero_stage >= 2, 2 * (layouts.zero_stage == 3)
    sharded = _shared(stage, layouts.sharding / layouts.ep_of_sharding)
    gradients = sharded * GRADIENT_BYTES
    weights = stage.bytes_of_weights - (stage.trained - sharded) * work.weight_bytes
    reduced = _gather(work, layouts, "sharding", reduces * gradients, reduces * stage.buckets)
    gathered = _gather(work, layouts, "sharding", gathers * weights, gathers * stage.buckets)
    of_gradients, of_weights = _overlapping(stage)
    cost += reduced.behind(_BACKWARD * computing, of_gradients)
    cost += gathered.behind(
        np.maximum(computing - reduced.seconds, _FORWARD * computing), of_weights
    )
    # A pass's gradient is added to the earlier ones.
    return cost + _Cost(3 * reduces * gradients / layouts.sharding / work.device.bandwidth)


def _update(stage: Stage, computing: Column) -> _Cost:
    """With the collectives of the whole step, which only one pass can hide."""
    work, layouts = stage.work, stage.layouts
    sharded = _shared(stage, layouts.sharding / layouts.ep_of_sharding)
    gradients, (of_gradients, of_weights) = sharded * GRADIENT_BYTES, _overlapping(stage)
    own = stage.held(True, 1) * GRADIENT_BYTES
    replicated = _shared(stage, layouts.dp * layouts.sep * layouts.ep_of_sharding / layouts.ep)
    reduces, gathers = layouts.zero_stage == 1, np.isin(layouts.zero_stage, (1, 2))
    reduced = _gather(work, layouts, "sharding", reduces * gradients, reduces * stage.buckets)
    cost = reduced.behind(_BACKWARD * computing, of_gradients)
    reduced = _gather(
        work,
        layouts,
        "replicas",
        2 * own * replicated / np.maximum(stage.trained, 1),
        stage.buckets,
    )
    cost += reduced.behind(_BACKWARD * computing, of_gradients * (layouts.zero_stage == 0))
    weights = sharded * work.weight_bytes
    gathered = _gather(work, layouts, "sharding", gathers * weights, gathers * stage.buckets)
    cost += gathered.behind(_FORWARD * computing, of_weights)
    tied = stage.tied * GRADIENT_BYTES / layouts.sharded_from(1)
    cost += _send(work, layouts, "pp", tied, np.sign(tied))
    touched = own / GRADIENT_BYTES * (8 * work.optimizer_values + 8 + 2 * work.weight_bytes)
    return cost + _Cost(touched / work.device.bandwidth) + _orthogonalization(stage, own)


def _shared(stage: Stage, holders_of_an_expert: Column) -> Column:
    """The trained values that take part in an axis's collectives."""
    return stage.trained - stage.trained_experts * (holders_of_an_expert == 1)


def _orthogonalization(stage: Stage, own_bytes: Column) -> _Cost:
    """Muon's fifteen float32 matmuls for each matrix, and the way to its owner and back."""
    work, layouts, device = stage.work, stage.layouts, stage.work.device
    # Nearly all have the width as their shorter side.
    values = sum(matrix.size for matrix in work.muon_matrices)
    flops = 25 * stage.layers * values * work.spec.hidden_size * layouts.pp / layouts.ranks
    rate = (device.float32_flops or device.flops) * device.matmul_share
    is_spread = np.where(layouts.ranks > layouts.pp, float(bool(values)), 0.0)
    return _Cost(flops / rate) + _transfer(
        work, is_spread * own_bytes, 2.0 * is_spread, layouts.ranks, 1
    )


def _size_and_reach(layouts: Candidates, group: str) -> tuple[Column, Column]:
    """A group's ranks, and how far apart its ends lie. fleet numbers mp first, and dp last."""
    if group == "ep":
        near = layouts.mp * layouts.sep * layouts.sharding
        is_near = layouts.ep == layouts.ep_of_sharding
        return layouts.ep, np.where(
            is_near, near, near * layouts.pp * layouts.ep / layouts.ep_of_sharding
        )
    reach = np.ones_like(layouts.dp)
    for name in ("mp", "sep", "sharding", "pp"):
        reach = reach * getattr(layouts, name)
        if name == group:
            return getattr(layouts, name), reach
    return layouts.dp * layouts.sep, np.where(
        layouts.dp > 1, layouts.ranks, layouts.mp * layouts.sep
    )


def _gather(work: Workload, layouts: Candidates, group: str, whole: Column, calls: Column) -> _Cost:
    """All-gathers, reduce-scatters or all-to-alls of `whole` bytes in all."""
    (size, reach), device = _size_and_reach(layouts, group), work.device
    # A ring leaves a node once, and may use the adapters of all its members there.
    together = np.clip(device.per_node * size / reach, 1, size) if group not in ("sep", "ep") else 1
    return _transfer(work, whole * (size - 1) / size, calls * (size > 1), reach, together)


def _send(work: Workload, layouts: Candidates, group: str, sent: Column, calls: Column) -> _Cost:
    return _transfer(work, sent, calls, _size_and_reach(layouts, group)[1], 1)


def _transfer(
    work: Workload, sent: Column, calls: Column, reach: Column, adapters: Column | int
) -> _Cost:
    device = work.device
    is_near = reach <= device.per_node
    speed = np.where(is_near, device.link, np.minimum(device.link, device.network * adapters))
    waits = calls * _efficiency(work).latency * np.where(is_near, 1, 2)
    return _Cost(sent / (speed * _LINK_SHARE) + waits, sent)
