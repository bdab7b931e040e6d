"""A rank's peak memory in training."""

from dataclasses import dataclass

import numpy as np

from fleetx.planner.candidates import CORE_ATTN, FULL, FULL_ATTN, NONE, Candidates, Column, Flags
from fleetx.planner.stages import Stages
from fleetx.planner.workload import GRADIENT_BYTES, PerKind, Workload

ERROR = 0.15  # by which an estimate may be off
CPU_LOGITS = 1 << 25  # the most that the head's kernel holds at once
GPU_LOGITS = 1 << 27  # likewise in float32 on a GPU, where each has three copies
CPU_RUNTIME = 0.35 * 2**30  # Python, Paddle and the libraries
_GPU_RUNTIME = 2 * 2**30  # CUDA's context, NCCL's buffers and the matmuls' workspaces
_DEQUANTIZING = 0.3 * 2**30  # the float32 pieces of a matrix that a GPU unpacks
_CACHE_GROWTH = 1.25  # a KV cache grows in steps, and is copied when it does
_HOLES = 0.03  # the share of the tensors' memory that the allocator cannot hand out again


@dataclass(frozen=True)
class Memory:
    """Bytes at the peak, on the fullest rank."""

    weights: Column  # with those of a reference model or a teacher
    gradients: Column
    optimizer: Column  # with the masters of 16-bit weights
    activations: Column  # or the KV cache of rollouts, if that is larger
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


def host_memory_of(work: Workload, layouts: Candidates) -> Column:
    """The bytes that the fullest rank offloads."""
    if not work.offloads:
        return np.zeros_like(layouts.dp)
    stages = Stages.of(work, layouts)
    return stages.worst((GRADIENT_BYTES + 4 * stages.optimizer_values) * stages.held(True, 1))


def fits(work: Workload, layouts: Candidates, peaks: Column) -> Flags:
    has_room_on_host = host_memory_of(work, layouts) <= work.device.host_memory
    return (peaks <= work.device.memory) & has_room_on_host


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
    work, layouts = stage.work, stage.layouts
    weights = stage.own_weight_bytes + _reference_model(stage)
    gradients = GRADIENT_BYTES * stage.held(True, 2)
    optimizer = 4 * stage.optimizer_values * stage.held(True, 1)
    if work.offloads:
        gradients, optimizer = 0 * gradients, 0 * optimizer

    whole = block_activations(work, layouts, NONE)
    recomputed = block_activations(work, layouts, layouts.recompute)
    kept = whole + stage.recomputable * (recomputed - whole)
    blocks = passes_in_flight(stage) * stage.total(kept)
    # Backward takes a recomputed block whole, and about half as much again for gradients.
    extra = whole / 2
    if work.device.is_gpu:
        extra = extra + _passing(work, layouts)
    else:
        extra = np.maximum(extra, _inner_gradients(work) * work.tokens(layouts) / layouts.mp)
    head = _head_activations(stage) + _unshared_states(stage)
    activations = blocks + np.maximum(head, stage.largest(whole + extra - kept))

    # In a step of one pass, gradients that need no bucket take the place of freed activations.
    needs_buckets = (layouts.dp * layouts.sharding * layouts.sep > 1) | work.precision.has_masters
    early = np.minimum(gradients, GRADIENT_BYTES * stage.one_trained_table)
    lasts = needs_buckets | (work.passes(layouts) > 1)
    gradients = np.where(lasts, gradients, np.maximum(early, gradients - blocks))

    if work.rollouts:  # they end before the passes, and before gradients without buckets exist
        activations = np.maximum(activations, _decoding(stage) - ~needs_buckets * gradients)

    if teacher := stage.teacher:  # likewise, and it leaves its states
        weights = weights + teacher.worst(teacher.own_weight_bytes)
        passing = teacher.worst(_forward_pass(teacher)) - ~needs_buckets * gradients
        activations = np.maximum(activations, passing) + _teachers_states(stage)

    other = _buffers(stage) + _HOLES * (weights + gradients + optimizer + activations)
    other += _GPU_RUNTIME if work.device.is_gpu else CPU_RUNTIME
    return Memory(weights, gradients, optimizer, activations, other)


def _inner_gradients(work: Workload) -> PerKind:
    """On a CPU, the most bytes that backward adds for a token within a branch.

    An MLP has the gradients of the gate, `up` and their product. A mixer has float32 ones of all
    that it kept, but by then the MLP's values are gone.
    """
    kept = work.activations
    return np.maximum(1.5 * kept.mlp, 4 / work.activation_bytes * kept.attention - kept.mlp)


def _passing(work: Workload, layouts: Candidates) -> PerKind:
    """What a GPU's mixer holds only while it runs. Scores that are kept are counted as that."""
    how = work.tokens(layouts) / layouts.mp, work.span, work.activation_bytes
    mixers = (kind.block.mixer for kind in work.spec.block_kinds)
    passing = np.array([mixer.passing_bytes(*how) for mixer in mixers], np.float64)
    return np.where(work.keeps_scores & (work.activations.scores > 0), 0.0, passing)


def _reference_model(stage: Stages) -> Column:
    """A wholly frozen base serves as it is. A copy is divided as the model is."""
    work, lora = stage.work, stage.work.config.model.lora
    has_copy = work.asks_reference and not (lora and not lora.train_embeddings)
    return has_copy * work.weight_bytes * stage.held(False, 3)


def _forward_pass(stage: Stages) -> Column:
    """Without gradients, one block's activations exist at a time."""
    work, layouts = stage.work, stage.layouts
    passing = _passing(work, layouts) if work.device.is_gpu else 0
    return stage.largest(block_activations(work, layouts, NONE) + passing)


def _teachers_states(stage: Stages) -> Column:
    """The input of its head, for all of a step's targets."""
    work = stage.work
    assert work.teacher
    tokens = work.own_samples(stage.layouts) * work.length
    return (stage.logits > 0) * tokens * work.teacher.spec.hidden_size * work.hidden_bytes


def _decoding(stage: Stages) -> Column:
    """The cache, and a step's logits. Only a CPU's cache holds a group's prompt once."""
    work, rollouts = stage.work, stage.work.rollouts
    assert rollouts
    logits = 12 * rollouts.completions * stage.logits * stage.layouts.mp
    cache = rollouts.tokens(shares_prompt=not work.device.is_gpu) * stage.cached_bytes
    cache = cache + rollouts.completions * stage.state_bytes
    return work.prompts_at_once(stage.layouts) * (_CACHE_GROWTH * cache + logits)


def _unshared_states(stage: Stages) -> Column | float:
    """The head gets each completion's hidden states with its prompt's, and gives them gradients."""
    work = stage.work
    if not work.rollouts:
        return 0
    tokens = stage.layouts.micro * work.rollouts.tokens(shares_prompt=False)
    return (stage.logits > 0) * 2 * tokens * work.spec.hidden_size * work.hidden_bytes


def _head_activations(stage: Stages) -> Column:
    work = stage.work
    logits = work.tokens(stage.layouts) * stage.logits
    if work.teacher and work.device.is_gpu:  # seven copies of half a chunk
        return 28 * np.minimum(logits, GPU_LOGITS / 2) + 4 * stage.one_trained_table
    if work.device.is_gpu:
        return work.activation_bytes * logits + 12 * np.minimum(logits, GPU_LOGITS)
    logits = 2 * logits if work.teacher else logits
    chunks = np.maximum(np.ceil(logits / CPU_LOGITS), 1)
    # The earlier chunks' gradient of the table waits in a buffer, which the first pass then keeps.
    waits = (chunks > 1) & (work.passes(stage.layouts) > 1)
    return 4 * (logits / chunks + waits * stage.one_trained_table)


def _buffers(stage: Stages) -> Column:
    """ZeRO-2 and offload hold a table's and two buckets' gradients, and ZeRO-3 their weights."""
    work, zero_stage, two = stage.work, stage.layouts.zero_stage, 2 * stage.bucket
    gradients = GRADIENT_BYTES * np.minimum(stage.largest_trained_table + two, stage.trained)
    buffers = ((zero_stage >= 2) | work.offloads) * gradients + _whole_weights(stage)
    return buffers + (stage.teacher.worst(_whole_weights(stage.teacher)) if stage.teacher else 0)


def _whole_weights(stage: Stages) -> Column:
    work, gathered = stage.work, stage.largest_table + 2 * stage.bucket
    weights = stage.bytes_of_weights / np.maximum(stage.values, 1) * gathered
    buffers = (stage.layouts.zero_stage == 3) * weights
    if work.device.is_gpu:  # it unpacks one quantized matrix at a time
        pieces = np.minimum(_DEQUANTIZING, 10 * stage.largest_packed)
        buffers += work.activation_bytes * stage.largest_packed + pieces
    return buffers
