"""A step's time and traffic, with the overlap of communication and computation on GPUs."""

from dataclasses import dataclass

import numpy as np

from fleetx.planner.candidates import CORE_ATTN, FULL, FULL_ATTN, Candidates, Column, Flags
from fleetx.planner.stages import Stages
from fleetx.planner.workload import GRADIENT_BYTES, PerKind, Workload


@dataclass(frozen=True)
class _Efficiency:
    """How near a kind of device comes to its peak rates."""

    half_rate_rows: float  # a matmul of so few rows, or columns, reaches half of a large one's rate
    streamed: float  # values read or written outside the matmuls, per token and unit of width
    launch: float  # the seconds that the host takes for one block's forward and backward
    latency: float  # the seconds of an empty collective


_CPU = _Efficiency(half_rate_rows=20, streamed=60, launch=1e-3, latency=4e-4)
_GPU = _Efficiency(half_rate_rows=100, streamed=220, launch=1.5e-3, latency=2e-5)
_UNPACKING = 20  # bytes read or written for each weight
_REREADING = 3  # a forward pass of stock ops moves so many times the bytes of their intermediates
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
    computing = _compute(stage := Stages.of(work, layouts))
    one_pass = _Cost(computing) + _traffic_of_a_pass(stage, computing)
    update = _update(stage, computing)
    # The slowest stage sets the pace, and the others' time shows while the pipeline fills.
    slowest = stage.worst(one_pass.seconds)
    others = np.add.reduceat(one_pass.seconds, stage.firsts) - slowest
    filling = (stages - 1) * others / np.maximum(stage.per_layout - 1, 1) / virtual
    rollouts = layouts.pp * stage.worst(_rollouts(stage)) if work.rollouts else 0
    teaching = _teaching(stage)  # its stages take turns
    teacher = passes * stages * stage.worst(teaching.seconds)
    return Timing(
        passes * slowest + filling + stage.worst(update.seconds) + rollouts + teacher,
        (stages - 1) / (virtual * passes + stages - 1),
        stage.worst(work.passes(stage.layouts) * (one_pass + teaching).sent + update.sent),
    )


def _efficiency(work: Workload) -> _Efficiency:
    return _GPU if work.device.is_gpu else _CPU


def _recomputed(stage: Stages, level: int) -> PerKind:
    """The share of blocks whose forward pass runs again at this level or above."""
    return np.where(stage.layouts.recompute >= level, stage.recomputable, 0.0)


def _experts(work: Workload) -> tuple[PerKind, PerKind]:
    """A block's experts, and those that a token is sent to."""
    count = work.per_kind(lambda block: block.moe.num_experts if block.moe else 0)
    return count, work.per_kind(lambda block: block.moe.top_k if block.moe else 0)


def _compute(stage: Stages) -> Column:
    work, layouts, efficiency = stage.work, stage.layouts, _efficiency(stage.work)
    device, width, tokens = work.device, work.spec.hidden_size, work.tokens(layouts)
    core, mixer, block = (_recomputed(stage, level) for level in (CORE_ATTN, FULL_ATTN, FULL))
    # Forward, the input's gradient, and the weight's gradient unless it is frozen.
    is_trained = any(x.trained and x.is_block_matrix for own in work.block_tensors for x in own)
    matmuls = (3 if is_trained else 2) + work.asks_reference
    in_a_block = stage.active(lambda tensor: tensor.role == "attention") * (matmuls + mixer)
    in_a_block += stage.active(lambda tensor: tensor.role == "mlp") * (matmuls + block)
    # Fused attention computes its scores again in backward.
    mixing = work.per_kind(lambda x: x.mixer.products(work.span, not work.keeps_scores))
    attending = 3.5 + core + work.asks_reference
    in_a_block += mixing / layouts.mp * device.matmul_share / device.attention_share * attending
    per_token = stage.total(in_a_block)
    flops = 2 * tokens * (per_token + matmuls * stage.logits * width)
    narrowness = efficiency.half_rate_rows * (1 / tokens + layouts.mp / width)
    seconds = flops / (work.peak_flops * device.matmul_share) * (1 + narrowness)

    # Half of what is streamed lies around the matmuls, where all ranks may have all tokens.
    streamed = efficiency.streamed * width * (1 / layouts.token_split + 1 / layouts.mp) / 2
    if work.keeps_scores:
        streamed = streamed + 20 * work.per_kind(lambda x: x.mixer.scores(work.span)) / layouts.mp
    passes = 1 + (block + work.asks_reference) / 3
    logits = stage.logits * (20 if device.is_gpu else 4)
    bytes_ = tokens * work.hidden_bytes * (stage.total(streamed * passes) + logits)
    if device.is_gpu:  # it unpacks a quantized matrix for each use
        bytes_ += _UNPACKING * stage.packed * (matmuls + (layouts.recompute == FULL))
        unfused = work.per_kind(lambda x: x.mixer.intermediate_bytes) * tokens / layouts.mp
        # Backward runs those ops' forward pass again.
        bytes_ += _REREADING * stage.total(unfused * (4 + core + work.asks_reference))
    seconds += bytes_ / device.bandwidth

    # An expert's matmuls have fewer rows than a dense layer's.
    experts, top_k = _experts(work)
    routed = stage.active(lambda tensor: tensor.expert is not None) * matmuls
    fewer_rows = stage.total(routed * (experts / np.maximum(top_k, 1) / layouts.ep - 1) / tokens)
    seconds *= 1 + efficiency.half_rate_rows * fewer_rows / np.maximum(per_token, 1)
    # The router passes over its float32 scores several times.
    seconds += 4 * tokens * stage.total(experts * (top_k + 8) * (1 + block)) / device.bandwidth
    # A GPU computes while its host launches the next kernels.
    launches = efficiency.launch * stage.total(passes * (1 + experts / layouts.ep / 3) + 0.1 * core)
    return np.maximum(seconds, launches) if device.is_gpu else seconds + launches


def _rollouts(stage: Stages) -> Column:
    """A stage's seconds of decoding for each step. One token follows another through the stages."""
    work, layouts = stage.work, stage.layouts
    device, rollouts = work.device, work.rollouts
    assert rollouts
    own, at_once = work.own_samples(layouts), work.prompts_at_once(layouts)
    rows, blocks, efficiency = at_once * rollouts.completions, stage.total(1), _efficiency(work)
    in_blocks = stage.total(stage.active(lambda _: True))
    head = stage.logits * work.spec.hidden_size
    # A CPU decodes in float32.
    rate = (work.peak_flops if device.is_gpu else device.float32_flops) * device.matmul_share
    prefill = 2 * own * rollouts.prompt * in_blocks / rate

    cache = rows * (rollouts.prompt + rollouts.new_tokens / 2) * stage.cached_bytes
    cache = cache + 2 * rows * stage.state_bytes  # it is written too
    read = stage.bytes_of_weights + cache + device.is_gpu * _UNPACKING * stage.packed
    token = 2 * rows * (in_blocks + head) / rate + read / device.bandwidth
    if device.is_gpu:  # a CPU replays its kernels
        token = np.maximum(token, efficiency.launch * _FORWARD * blocks)
    hidden = rows * work.spec.hidden_size * work.hidden_bytes
    token += _gather(stage, "mp", 4 * blocks * hidden, 2 * blocks).seconds
    gathers = layouts.zero_stage == 3
    token += _gather(stage, "sharding", gathers * stage.bytes_of_weights, gathers * blocks).seconds
    decoding = np.ceil(own / at_once) * rollouts.new_tokens * token
    return (prefill + decoding) * rollouts.share


def _teaching(of_student: Stages) -> _Cost:
    """The teacher's forward pass over a micro-batch, in its slowest stage."""
    if not (stage := of_student.teacher):
        return _Cost(0 * of_student.index)
    work, layouts, blocks = stage.work, stage.layouts, stage.total(1)
    channel = work.tokens(layouts) * work.hidden_bytes
    exchanged = stage.total(work.per_kind(lambda block: block.mixer.exchanged_size)) / layouts.mp
    gathers, computing = layouts.zero_stage == 3, _FORWARD * _compute(stage)
    cost = _Cost(computing) + _gather(stage, "sep", exchanged * channel, 2 * blocks)
    cost += _gather(stage, "mp", 4 * blocks * channel * work.spec.hidden_size, 2 * blocks)
    _, top_k = _experts(work)
    routed = stage.total(2 * top_k) * channel * work.spec.hidden_size  # there and back
    cost += _gather(stage, "ep", routed, stage.total(3 * np.sign(top_k)))
    gathered = _gather(stage, "sharding", gathers * stage.bytes_of_weights, gathers * blocks)
    cost += gathered.behind(computing, _overlapping(stage)[1])
    return _Cost(stage.worst(cost.seconds), stage.worst(cost.sent + 0 * computing))


def _overlapping(stage: Stages) -> tuple[Column, Column]:
    """The shares of the gradients' and the weights' collectives that may be hidden.

    One bucket has nothing to hide behind. A CPU does its collectives itself.
    """
    keys = stage.work.config.distributed.sharding
    share = (1 - 1 / stage.buckets) * stage.work.device.is_gpu
    return share * keys.reduce_overlap, share * keys.broadcast_overlap


def _reduces_each_pass(stage: Stages) -> Flags:
    return stage.layouts.zero_stage >= (1 if stage.work.offloads else 2)


def _traffic_of_a_pass(stage: Stages, computing: Column) -> _Cost:
    work, layouts = stage.work, stage.layouts
    channel = work.tokens(layouts) * work.hidden_bytes  # the bytes of one, over the micro-batch
    hidden = channel * work.spec.hidden_size
    mixed = channel * work.per_kind(lambda block: block.mixer.inner_size)
    mixer, block = _recomputed(stage, FULL_ATTN), _recomputed(stage, FULL)
    # An all-reduce counts as a reduce-scatter and an all-gather.
    all_reduces, blocks = stage.total(4 + mixer + block), stage.total(1)
    gathers = 2 * (all_reduces + blocks * layouts.sequence_parallel) + 4 * (stage.largest_table > 0)
    beside = (stage.index == 0) * (work.spec.stream_width - work.spec.hidden_size)  # embedded too
    cost = _gather(stage, "mp", gathers * hidden + 2 * beside * channel, gathers / 2)
    cost = cost.behind(_WEIGHT_GRADIENTS * computing, work.device.is_gpu * 2 * blocks / all_reduces)
    # Ranks that share key heads reduce-scatter QKV, and all-gather its gradient.
    shared = (2 + mixer) * (work.per_kind(lambda x: x.mixer.key_value_heads) % layouts.mp > 0)
    cost += _gather(stage, "mp", stage.total(shared * 3 * mixed), stage.total(shared))
    # The all-to-alls of the mixer's projections, and of its result.
    channels = work.per_kind(lambda block: block.mixer.exchanged_size)
    exchanged = stage.total((2 + mixer) * channels * channel) / layouts.mp
    cost += _gather(stage, "sep", exchanged, 2 * stage.total(2 + mixer))
    _, top_k = _experts(work)
    exchanges = (4 + 2 * block) * (top_k > 0)  # to the experts and back, each way
    routed = stage.total(exchanges * top_k) * hidden
    cost += _gather(stage, "ep", routed, 1.5 * stage.total(exchanges))
    # To two neighbours, but for the ends of two stages. Tensor-parallel ranks each send a part.
    sends = layouts.virtual * np.minimum(layouts.pp - 1, 2)
    cost += _send(stage, sends * channel * work.spec.stream_width / layouts.mp, sends)

    # ZeRO-2 reduces the gradients in every pass. ZeRO-3 also gathers the weights, each way.
    reduces, gathers = _reduces_each_pass(stage), 2 * (layouts.zero_stage == 3)
    sharded = _shared(stage, layouts.sharding / layouts.ep_of_sharding)
    gradients = sharded * GRADIENT_BYTES
    weights = stage.bytes_of_weights - (stage.trained - sharded) * work.weight_bytes
    reduced = _gather(stage, "sharding", reduces * gradients, reduces * stage.buckets)
    gathered = _gather(stage, "sharding", gathers * weights, gathers * stage.buckets)
    of_gradients, of_weights = _overlapping(stage)
    cost += reduced.behind(_BACKWARD * computing, of_gradients)
    window = np.maximum(computing - reduced.seconds, _FORWARD * computing)
    cost += gathered.behind(window, of_weights)
    if work.offloads:  # the earlier passes' sum comes up, and the new one goes down
        copied = (2 - 1 / work.passes(layouts)) * GRADIENT_BYTES * stage.held(True, 1)
        copying = _Cost(copied / (work.device.host_link * _LINK_SHARE))
        return cost + copying.behind(_BACKWARD * computing, of_gradients)
    # A pass's gradient is added to the earlier ones.
    return cost + _Cost(3 * reduces * gradients / layouts.sharding / work.device.bandwidth)


def _update(stage: Stages, computing: Column) -> _Cost:
    """With the collectives of the whole step, which only one pass can hide."""
    work, layouts = stage.work, stage.layouts
    sharded = _shared(stage, layouts.sharding / layouts.ep_of_sharding)
    gradients, (of_gradients, of_weights) = sharded * GRADIENT_BYTES, _overlapping(stage)
    own = stage.held(True, 1) * GRADIENT_BYTES
    replicated = _shared(stage, layouts.dp * layouts.sep * layouts.ep_of_sharding / layouts.ep)
    reduces = (layouts.zero_stage == 1) & ~_reduces_each_pass(stage)
    gathers = np.isin(layouts.zero_stage, (1, 2))
    reduced = _gather(stage, "sharding", reduces * gradients, reduces * stage.buckets)
    cost = reduced.behind(_BACKWARD * computing, of_gradients)
    both_ways = 2 * own * replicated / np.maximum(stage.trained, 1)
    reduced = _gather(stage, "replicas", both_ways, stage.buckets)
    cost += reduced.behind(_BACKWARD * computing, of_gradients * (layouts.zero_stage == 0))
    weights = sharded * work.weight_bytes
    gathered = _gather(stage, "sharding", gathers * weights, gathers * stage.buckets)
    cost += gathered.behind(_FORWARD * computing, of_weights)
    tied = stage.tied * GRADIENT_BYTES / layouts.sharded_from(1)
    cost += _send(stage, tied, np.sign(tied))
    touched = own / GRADIENT_BYTES * (8 * stage.optimizer_values + 8 + 2 * work.weight_bytes)
    bandwidth = work.device.host_bandwidth if work.offloads else work.device.bandwidth
    return cost + _Cost(touched / bandwidth) + _orthogonalization(stage, own)


def _shared(stage: Stages, holders_of_an_expert: Column) -> Column:
    """The trained values that take part in an axis's collectives."""
    return stage.trained - stage.trained_experts * (holders_of_an_expert == 1)


def _orthogonalization(stage: Stages, own_bytes: Column) -> _Cost:
    """Muon's fifteen float32 matmuls for each matrix, and the way to its owner and back."""
    work, layouts, device = stage.work, stage.layouts, stage.work.device
    # Nearly all have the width as their shorter side.
    sizes = [[sum(x.size for x in own if work.uses_muon(x))] for own in work.block_tensors]
    values = stage.total(np.array(sizes, np.float64))
    flops = 25 * values * work.spec.hidden_size * layouts.pp / layouts.ranks
    rate = device.float32_flops * device.matmul_share
    is_spread = np.where(layouts.ranks > layouts.pp, np.sign(values), 0.0)
    moved = _transfer(work, is_spread * own_bytes, 2.0 * is_spread, layouts.ranks)
    return _Cost(flops / rate) + moved


def _size_and_reach(layouts: Candidates, group: str) -> tuple[Column, Column]:
    """A group's ranks, and how far apart its ends lie. fleet numbers mp first, and dp last."""
    reach = np.ones_like(layouts.dp)
    for name in ("mp", "sep", "sharding", "pp"):
        reach = reach * getattr(layouts, name)
        if name == group:
            return getattr(layouts, name), reach
    near = layouts.mp * layouts.sep
    if group == "replicas":
        return layouts.dp * layouts.sep, np.where(layouts.dp > 1, layouts.ranks, near)
    ep_of_dp = layouts.ep / layouts.ep_of_sharding
    return layouts.ep, np.where(ep_of_dp > 1, reach * ep_of_dp, near * layouts.sharding)


def _gather(stage: Stages, group: str, whole: Column, calls: Column) -> _Cost:
    """All-gathers, reduce-scatters or all-to-alls of `whole` bytes in all."""
    (size, reach), per_node = _size_and_reach(stage.layouts, group), stage.work.device.per_node
    # A ring leaves a node once, and may use the adapters of all its members there.
    together = np.clip(per_node * size / reach, 1, size) if group not in ("sep", "ep") else 1
    return _transfer(stage.work, whole * (size - 1) / size, calls * (size > 1), reach, together)


def _send(stage: Stages, sent: Column, calls: Column) -> _Cost:
    """To another stage."""
    return _transfer(stage.work, sent, calls, _size_and_reach(stage.layouts, "pp")[1])


def _transfer(
    work: Workload, sent: Column, calls: Column, reach: Column, adapters: Column | int = 1
) -> _Cost:
    device = work.device
    is_near = reach <= device.per_node
    speed = np.where(is_near, device.link, np.minimum(device.link, device.network * adapters))
    waits = calls * _efficiency(work).latency * np.where(is_near, 1, 2)
    return _Cost(sent / (speed * _LINK_SHARE) + waits, sent)
