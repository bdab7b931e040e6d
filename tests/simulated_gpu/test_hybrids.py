"""Recurrent mixers and Gemma 4 on the simulated GPU, against the CPU."""

from pathlib import Path

import paddle
import pytest

import fleetx
from fleetx import ops
from tests.helpers import TEXT, train
from tests.ops.test_stock_recurrence import TREES, delta_arrays, with_weights
from tests.sharing import SFT, UNSHARED, write_rows
from tests.simulated_gpu.runs import CPU, SMOOTH, assert_near, on_gpu, record
from tests.simulated_gpu.test_inference import GPU, greedy

pytestmark = pytest.mark.usefixtures("device")

DELTA = "linear_attention_layers: [0], linear_num_key_heads: 2, linear_num_value_heads: 4"
DELTA += ", linear_key_head_dim: 8, linear_value_head_dim: 12"
EXPERTS = "moe_configs: {num_experts: 2, top_k: 2}"  # all, so that rounding changes no choice
GEMMA = "architecture: gemma4_text, global_head_dim: 16, sliding_window: 5"
INPUTS = "hidden_size_per_layer_input: 8, final_logit_softcapping: 3"
MODELS = {
    "qwen3_5": f"architecture: qwen3_5_text, {DELTA}",
    "qwen3_5_moe": f"architecture: qwen3_5_moe_text, {DELTA}, {EXPERTS}",
    "qwen3_next": f"architecture: qwen3_next, {DELTA}, {EXPERTS}",
    "lfm2": "architecture: lfm2, conv_layers: [0], conv_bias: true",
    "gemma4": f"{GEMMA}, {INPUTS}, full_attention_layers: [0, 1], num_kv_shared_layers: 1",
    # Gemma does not scale its scores, so with more random blocks, 16-bit rounding grows large.
    "deep gemma4": (
        f"{GEMMA}, {INPUTS}, num_layers: 4, full_attention_layers: [1, 3], num_kv_shared_layers: 2"
    ),
    "gemma4 with experts": (
        f"{GEMMA}, {EXPERTS}, full_attention_layers: [1], attention_k_eq_v: true"
    ),
}
# A row has two chunks. With larger weights, rounding moves the decays' gradients by a tenth.
SIZES = "num_key_value_heads: 2, head_dim: 8, max_position_embeddings: 80, initializer_range: 0.02"
RATE = "Optimizer.lr.learning_rate=0.0003"  # which suits such small weights
ROWS = ["Model.pretrained=hf", "Engine.max_steps=2", "Global.global_batch_size=2"]
SHARED = [*SFT, SMOOTH, "Engine.eval_iters=0"]
JOBS = {
    "rows": ROWS,
    "packed": [*SHARED, UNSHARED],
    "shared": SHARED,
    "qlora": [*ROWS, "Model.lora={rank: 3, base_type: int4}"],
}
RUNS = [
    ("qwen3_5", "rows", "float32"),
    ("qwen3_5", "shared", "float16 O2"),
    ("qwen3_5_moe", "packed", "bfloat16 O1"),
    ("qwen3_next", "qlora", "bfloat16 O2"),
    ("lfm2", "shared", "float16 O1"),
    ("gemma4", "shared", "bfloat16 O2"),
    ("gemma4 with experts", "qlora", "float16 O1"),
]


def keys_of(name):
    return f"Model={{{MODELS[name]}, {SIZES}}}"


def prepare(name):
    Path("text.txt").write_text(TEXT)
    write_rows()
    train(CPU, keys_of(name), "Engine.max_steps=1", out="hf")


@pytest.mark.parametrize(("name", "job", "precision"), RUNS)
def test_training_makes_the_cpus_run(name, job, precision):
    prepare(name)
    keys = [*JOBS[job], RATE]
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "deep gemma4"])
def test_decoding_and_an_exported_graph_continue_as_the_cpu(name):
    prepare(name)
    prompts, keys = [TEXT[:70], "a", "To be"], "Generation.batch_size=2"
    fleetx.export(greedy(4, CPU))
    expected = fleetx.generate(greedy(4, keys, CPU), prompts)
    for command, precision, tolerance in [
        (fleetx.generate, GPU, 1e-5),
        (fleetx.infer, GPU, 1e-5),
        (fleetx.generate, on_gpu("float16 O2"), 5e-3),
    ]:
        found = command(greedy(4, keys, *precision), prompts)
        assert [x.token_ids for x in found] == [x.token_ids for x in expected]
        assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=tolerance)


def test_a_later_layer_of_a_pass_copies_nothing_and_keeps_only_its_inputs(device):
    def costs():
        allocated = paddle.base.core.device_memory_stat_current_value("Allocated", 0)
        return [device.counter("uploads"), device.counter("downloads"), allocated]

    inputs = [paddle.to_tensor(x, "float32", stop_gradient=False) for x in delta_arrays(1, 160)]
    op = with_weights(ops.gated_delta_rule, TREES["branches"])
    op(*inputs).sum().backward()
    before, y = costs(), op(*inputs)
    assert costs()[2] - before[2] < 2 * y.size * 4
    y.sum().backward()
    assert costs()[:2] == before[:2]
