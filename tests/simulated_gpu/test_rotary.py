"""The kinds of RoPE and of QK norm on the simulated GPU, against the CPU."""

from pathlib import Path

import pytest

import fleetx
from tests.families import peer_of
from tests.helpers import TEXT, trained_config
from tests.parallel.jobs import Case, run_cases
from tests.simulated_gpu.runs import CPU, SHORT, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

MODELS = {
    "interleaved": "architecture: ernie4_5, head_dim: 8",
    "long and partial": "architecture: phi3, partial_rotary_factor: 0.5, rope_scaling: "
    "{type: longrope, factor: 4, original_max_position_embeddings: 6, short_factor: [1, 2], "
    "long_factor: [3, 9]}",
    "a gain without turns": "architecture: granitemoehybrid, nope_layers: [0, 1], "
    "attention_multiplier: 0.6, residual_multiplier: 0.4",
    "norms across heads": "architecture: olmo2, num_key_value_heads: 1",
}


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_the_cpu(name, device):
    Path("text.txt").write_text(TEXT)
    model = "Model.num_key_value_heads=2", f"Model={{{MODELS[name]}}}"
    reference = record("cpu", CPU, *model)
    # With so few channels, bfloat16 moves a QK norm's gradient by a twentieth, also on a CPU.
    halves = ["float16 O2"] if name == "norms across heads" else ["bfloat16 O1", "bfloat16 O2"]
    for precision in ("float32", *halves):
        device.fused_ops.calls.clear()
        assert_near(record(precision, *on_gpu(precision), *model), reference, precision)
    is_fused = "fused_rotary_position_embedding" in device.fused_ops.calls
    assert is_fused == (name != "a gain without turns")


@pytest.mark.slow
def test_ranks_that_share_a_key_head_normalize_across_all_heads():
    model, mp = f"Model={{{MODELS['norms across heads']}}}", "Distributed.mp_degree=2"
    run_cases(2, [Case("gpus", [*SHORT, model, mp, *on_gpu("float32")])], on_gpus=True)
    assert_near(Path("gpus"), record("cpu", CPU, model), "float32")


def test_sequences_on_both_sides_of_the_border_decode_together():
    peer_of("phi3 with partial longrope")
    keys = "Model.tokenizer=bytes", "Generation={top_k: 1, max_dec_len: 5}"
    prompts = [TEXT[:length] for length in (10, 14, 2)]
    found, expected = (
        fleetx.generate(trained_config("hf", *keys, *device), prompts)
        for device in (["Global.device=gpu", "Engine.mix_precision.enable=false"], [CPU])
    )
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)
