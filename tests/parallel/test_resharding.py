"""A checkpoint from any layout resumes in any other, and so do pretrained weights."""

from pathlib import Path

import pytest

from tests.helpers import column, relative_error, tensors
from tests.parallel.jobs import Case, run_cases
from tests.test_references import (
    FINETUNE,
    SMOLLM2_STEPS,
    assert_matches_pytorch,
    assert_smollm2_matches_pytorch,
    shakespeare,
)

pytestmark = pytest.mark.layouts

HYBRID = "Distributed={mp_degree: 2, pp_degree: 2}"


def until(step, *overrides, out="hops"):
    return Case(out, [f"Engine.max_steps={step}", *overrides], command="train")


def test_a_run_that_changes_its_layout_matches_an_unbroken_one():
    run_cases(2, [until(2, "Distributed.dp_degree=2")])
    run_cases(4, [until(4, HYBRID)])
    sharded = "Distributed.sharding={sharding_degree: 2, sharding_stage: 2}"
    run_cases(2, [until(6, sharded, "Model.fuse_attn_qkv=false")])
    run_cases(1, [until(8), until(8, out="unbroken")])

    log = Path("hops/train.log").read_text()
    assert log.count("resuming from") == 3
    assert "padded to 384" in log and "padded to 512" in log
    assert column("step", "hops") == list(range(1, 9))
    assert column("loss", "hops") == pytest.approx(column("loss", "unbroken"), abs=1e-4)
    found, expected = tensors("hops"), tensors("unbroken")
    assert found.keys() == expected.keys()
    for name in expected:
        # The keys' bias has no true gradient, so Adam steps it by the sign of rounding errors.
        if not name.endswith("qkv_proj.bias"):
            assert relative_error(found[name], expected[name]) < 1e-4, name


def test_an_moe_under_muon_changes_its_layout_three_times():
    model = ["Model={architecture: qwen3_moe, moe_configs: {num_experts: 4, top_k: 2}}"]
    model += ["Optimizer={name: Muon, epsilon: 1e-4}"]
    sharded = "Distributed={ep_degree: 4, sharding: {sharding_degree: 2, sharding_stage: 3}}"
    run_cases(2, [until(2, *model, "Distributed.ep_degree=2")])
    run_cases(4, [until(4, *model, HYBRID), until(6, *model, sharded)])
    run_cases(1, [until(8, *model), until(8, *model, out="unbroken")])
    for name in ("loss", "balance_loss"):
        assert column(name, "hops") == pytest.approx(column(name, "unbroken"), abs=1e-4)
    found = tensors("hops")
    for name, expected in tensors("unbroken").items():
        assert relative_error(found[name], expected) < 1e-4, name


def test_grouped_queries_move_between_more_and_fewer_ranks_than_key_heads():
    model = "Model={architecture: qwen3, num_key_value_heads: 2, head_dim: 6}"
    run_cases(4, [until(2, model, "Distributed.mp_degree=4")])
    run_cases(2, [until(4, model, "Distributed.mp_degree=2", "Model.fuse_attn_qkv=false")])
    run_cases(1, [until(6, model), until(6, model, out="unbroken")])
    assert column("loss", "hops") == pytest.approx(column("loss", "unbroken"), abs=1e-4)
    found = tensors("hops")
    for name, expected in tensors("unbroken").items():
        assert relative_error(found[name], expected) < 1e-4, name


@pytest.mark.slow
def test_smollm2_trains_as_in_pytorch_at_mp3_by_pp2(public_data):
    overrides = [
        *shakespeare(public_data),
        *SMOLLM2_STEPS,
        "Distributed={mp_degree: 3, pp_degree: 2}",
    ]
    run_cases(6, [Case("out", overrides, str(FINETUNE), command="train")])
    assert_smollm2_matches_pytorch()


@pytest.mark.slow
def test_distilgpt2_trains_as_in_pytorch_at_mp2_by_pp2(public_data):
    run_cases(4, [Case("out", [*shakespeare(public_data), HYBRID], str(FINETUNE), command="train")])
    assert_matches_pytorch()
