"""The formulas against the paper, against built models, and against counted traffic."""

import math
from dataclasses import replace

import pytest

from fleetx import load_config
from fleetx.cli.plan import describe_workload
from fleetx.config.parallel import Degrees
from fleetx.distributed.mesh import Layout
from fleetx.objectives import module_class
from fleetx.ops import loss
from fleetx.ops.gpu import loss as gpu_loss
from fleetx.planner import devices, memory
from fleetx.planner.candidates import Candidate, Candidates
from fleetx.planner.search import estimates
from fleetx.planner.stages import Stages
from tests import finetuning
from tests.helpers import small_config, tensors, train

A100 = devices.GPUS["A100"]
# The paper's 175B: length, micro-batch, width, heads, layers, and its tensor-parallel degree.
S, B, H, A, L, T = 2048, 2, 12288, 96, 96, 8


def gpt_3(*overrides):
    config = load_config("gpt_175B", [f"Model.max_position_embeddings={S}", *overrides], ranks=128)
    return describe_workload(config, A100)


def one(recompute=None, sequence=False, stage=0, micro=B, **degrees):
    return Candidates.of([Candidate(Degrees(**degrees), stage, sequence, micro, recompute)])


@pytest.mark.parametrize(
    ("layout", "factor"),
    [  # Table 2 of Korthikanti et al., in units of s b h bytes
        (one(), 34 + 5 * A * S / H),
        (one(mp=T), 10 + 24 / T + 5 * A * S / (H * T)),
        (one(mp=T, sequence=True), 34 / T + 5 * A * S / (H * T)),
        (one("core_attn", mp=T), 10 + 24 / T),
        (one("core_attn", mp=T, sequence=True), 34 / T),
        (one("full", mp=T), 2),
    ],
)
def test_a_gpus_block_keeps_what_the_paper_says(layout, factor):
    found = memory.block_activations(gpt_3("Model.use_flash_attn=false"), layout, layout.recompute)
    assert found.ravel() == pytest.approx([S * B * H * factor])


def test_flash_attention_keeps_no_scores():
    assert memory.block_activations(gpt_3(), one(), 0).ravel() == pytest.approx([34 * S * B * H])


@pytest.mark.parametrize(("virtual", "factor"), [(1, 1), (3, 1 + (8 - 1) / (8 * 3))])
def test_the_first_stage_keeps_as_many_blocks_as_the_paper_says(virtual, factor):
    stages = Stages.of(gpt_3(), one(pp=8, virtual=virtual))
    assert (memory.passes_in_flight(stages) * stages.total(1))[0] == pytest.approx(L * factor)


@pytest.mark.parametrize(("stage", "each"), [(1, 6 + 12 / 64), (2, 2 + 16 / 64), (3, 18 / 64)])
def test_sharding_divides_the_18_bytes_of_a_weight(stage, each):
    (estimate,) = estimates(gpt_3(), one("full", stage=stage, micro=1, sharding=64))
    state = sum(estimate.memory[part] for part in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(174.6e9 * each, rel=1e-3)


def test_the_bubble_and_the_traffic_follow_their_formulas():
    work, passes = gpt_3(), 1536 // B
    (piped,) = estimates(work, one(pp=8, virtual=2))
    assert piped.bubble == pytest.approx(7 / (2 * passes + 7))
    (replicated,) = estimates(work, one(dp=4))
    assert replicated.sent == pytest.approx(2 * 3 / 4 * 4 * 174.6e9, rel=1e-3)
    (split,) = estimates(work, one(mp=T))  # four all-reduces per block, and two at the ends
    assert split.sent == pytest.approx(passes * (4 * L + 2) * 2 * 7 / 8 * 2 * S * B * H)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_overlap_hides_most_of_the_time_of_a_gpus_collectives(stage):
    layout = one(stage=stage, micro=4, **{"sharding" if stage else "dp": 16})
    work, keys = gpt_3(), "Distributed.sharding={reduce_overlap: false, broadcast_overlap: false}"
    instant = replace(work, device=replace(A100, link=1e18, network=1e18))
    free, hidden, shown = (estimates(x, layout)[0].seconds for x in (instant, work, gpt_3(keys)))
    assert 0 < hidden - free < 0.5 * (shown - free)


def test_slower_links_cost_only_the_layouts_that_use_them():
    work, layouts = gpt_3(), [one(mp=8), one(mp=16)]
    slow = replace(work, device=replace(A100, network=A100.network / 10))
    ratios = [estimates(slow, x)[0].seconds / estimates(work, x)[0].seconds for x in layouts]
    assert ratios[0] == 1 < 1.5 < ratios[1]


@pytest.mark.parametrize(
    "options", [[], ["Optimizer.name=SGD"], [*finetuning.INSTRUCT, "Model.lora.rank=3"]]
)
def test_the_counts_are_those_of_the_built_model(options):
    finetuning.prepare()
    config = small_config(*options, "Model.vocab_size_divisible_unit=1")
    train(*options, "Model.vocab_size_divisible_unit=1", "Engine.max_steps=1")
    work = describe_workload(config, devices.cpu(1))
    (estimate,) = estimates(work, Candidates.of([Candidate.of(config)]))
    model = module_class(config)(config, Layout()).build_model()
    built = sum(math.prod(parameter.shape) for parameter in model.parameters())
    assert estimate.memory["weights"] == 4 * built
    state = sum(values.nbytes for name, values in tensors().items() if "/" in name)
    assert estimate.memory["optimizer"] == state


def test_the_head_holds_as_many_logits_as_its_kernel():
    assert (memory.CPU_LOGITS, memory.GPU_LOGITS) == (loss.CHUNK_VALUES, gpu_loss.CHUNK_VALUES)


def test_an_unknown_gpu_is_scaled_from_a_preset():
    names = ["H100 80GB HBM3", "H200", "A800-SXM4-80GB", "A100-PCIE-40GB", "RTX A1000"]
    links = [devices.gpu(f"NVIDIA {name}", 80 * 2**30, 8, (8, 0)).link / 1e9 for name in names]
    assert links == [450, 450, 300, 25, 25]
    small = devices.gpu("Tesla T4", 16 * 2**30, 4, (7, 5))
    assert (small.flops, small.link, small.per_node) == (65e12, 25e9, 4)
