"""A rank's peak memory in training."""

from dataclasses import dataclass

import numpy as np

from fleetx.planner.candidates import CORE_ATTN, FULL, FULL_ATTN, NONE, Candidates, Column
from fleetx.planner.workload import GRADIENT_BYTES, PerKind, Stages, Workload

CPU_LOGITS = 1 << 25  # the most that the head's kernel holds at once
GPU_LOGITS = 1 << 27  # likewise in float32 on a GPU, where each has three copies
CPU_RUNTIME = 0.35 * 2**30  # Python, Paddle and the libraries
_GPU_RUNTIME = 2 * 2**30  # CUDA's context, NCCL's buffers and the matmuls' workspaces
_HOLES = 0.03  # the share of the tensors' memory that the allocator cannot hand out again


@dataclass(frozen=True)
class Memory:
    """Bytes at the peak, on the fullest rank."""

    weights: Column
    gradients: Column
    optimizer: Column  # with the masters of 16-bit weights
    activations: Column
    other: Column  # the runtime, and short-lived buffers

    @property
    def peak(self) -> Column:
        return self.weights + self.gradients + self.optimizer + self.activations + self.other


def memory_of(work: Workload, layouts: Candidates) -> Memory:
    each = _stage_memory(stages := Stages.of(work, layouts))
    peaks = each.peak
    highest = np.flatnonzero(peaks == stages.worst(peaks).repeat(stages.per_layout))
    fullest = highest[highest.searchsorted(stages.firsts)]
    return Memory(*(column[fullest] for column in vars(each).values()))


def block_activations(work: Workload, layouts: Candidates, recompute: Column | int) -> PerKind:
    """The bytes that one block keeps for backward, for one micro-batch."""
    kept = work.activations
    # Under context parallelism, a CPU keeps attention's result on both sides of the all-to-all.
    exchanged = 0 if work.device.is_gpu else (layouts.sep > 1) * kept.input
    scores = kept.scores * work.span if work.keeps_scores else 0
    inside = kept.mlp + (kept.attention + exchanged) * (recompute < FULL_ATTN)
    inside = inside + scores * (recompute < CORE_ATTN)
    per_token = kept.routed + kept.outside / layouts.token_split + inside / layouts.mp
    only_input = kept.input / layouts.token_split
    return work.tokens(layouts) * np.where(recompute == FULL, only_input, per_token)


def passes_in_flight(stage: Stages) -> Column:
    """The micro-batches that await their backward pass. With interleaving, the chunks' mean."""
    stages, virtual = stage.layouts.pp, stage.layouts.virtual
    passes, after = stage.work.passes(stage.layouts), stages - 1 - stage.index
    chunks = np.where(virtual > 1, 2 * after + (virtual - 1) * stages, after) + 1
    all_forward_first = (virtual > 1) & (passes == stages)
    chunks = np.where(all_forward_first, passes * virtual, np.minimum(chunks, passes * virtual))
    return chunks / virtual


def _stage_memory(stage: Stages) -> Memory:
    work, layouts, size = stage.work, stage.layouts, stage.work.weight_bytes
    weights = stage.bytes_of_weights * stage.held(False, 3) / np.maximum(stage.values, 1)
    gradients = GRADIENT_BYTES * stage.held(True, 2)
    optimizer = 4 * stage.optimizer_values * stage.held(True, 1)

    whole = block_activations(work, layouts, NONE)
    recomputed = block_activations(work, layouts, layouts.recompute)
    kept = whole + stage.recomputable * (recomputed - whole)
    blocks = passes_in_flight(stage) * stage.total(kept)
    # Backward takes a recomputed block whole, and about half as much again for gradients.
    extra = whole / 2
    if not work.device.is_gpu:  # its MLP has the gradients of the gate, `up` and their product
        extra = np.maximum(extra, 1.5 * work.activations.mlp * work.tokens(layouts) / layouts.mp)
    activations = blocks + np.maximum(_head_activations(stage), stage.largest(whole + extra - kept))

    # In a step of one pass, gradients that need no bucket take the place of freed activations.
    needs_buckets = (layouts.dp * layouts.sharding * layouts.sep > 1) | work.precision.has_masters
    early = np.minimum(gradients, GRADIENT_BYTES * stage.one_trained_table)
    lasts = needs_buckets | (work.passes(layouts) > 1)
    gradients = np.where(lasts, gradients, np.maximum(early, gradients - blocks))

    tensors = weights + gradients + optimizer + activations
    # But for ZeRO-3, the model is built in float32, which lasts until its masters are copied.
    copies = work.precision.has_masters * size * stage.trained
    building = (layouts.zero_stage < 3) * (4 * stage.values + copies)
    other = np.maximum(_buffers(stage) + _HOLES * tensors, building - tensors)
    other += _GPU_RUNTIME if work.device.is_gpu else CPU_RUNTIME
    return Memory(weights, gradients, optimizer, activations, other)


def _head_activations(stage: Stages) -> Column:
    work = stage.work
    logits = work.tokens(stage.layouts) * stage.logits
    if work.device.is_gpu:
        return work.activation_bytes * logits + 12 * np.minimum(logits, GPU_LOGITS)
    chunks = np.maximum(np.ceil(logits / CPU_LOGITS), 1)
    # The earlier chunks' gradient of the table waits in a buffer, which the first pass then keeps.
    waits = (chunks > 1) & (work.passes(stage.layouts) > 1)
    return 4 * (logits / chunks + waits * stage.one_trained_table)


def _buffers(stage: Stages) -> Column:
    """ZeRO-2 holds a table's gradient and two buckets' whole, and ZeRO-3 also their weights."""
    zero_stage, two = stage.layouts.zero_stage, 2 * stage.bucket
    gradients = GRADIENT_BYTES * np.minimum(stage.one_trained_table + two, stage.trained)
    weights = stage.work.weight_bytes * (stage.largest_table + two)
    return (zero_stage >= 2) * gradients + (zero_stage == 3) * weights
