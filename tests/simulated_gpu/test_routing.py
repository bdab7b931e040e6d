"""An MoE chooses, sorts and scatters on the device."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from fleetx.engine.train_step import TrainStep
from fleetx.ops import routing
from fleetx.ops.moe import Grouping, repeated
from fleetx.spec.block import MoeSpec
from tests.helpers import TEXT, assert_same_bits, tensors, train
from tests.simulated_gpu.runs import CPU, SHORT, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

SIZES = "Model={num_key_value_heads: 2, head_dim: 8, ffn_hidden_size: 16}"
GLM = [
    *("Model={architecture: glm4_moe, mlp_only_layers: []}", SIZES),
    "Model.moe_configs={num_experts: 8, top_k: 2, n_group: 4, topk_group: 2}",
]
# All tokens go to all experts, so that rounding changes no choice.
EVERY = "Model.moe_configs={num_experts: 4, top_k: 4}"
ALL_EXPERTS = {
    "sigmoids": ["Model={architecture: glm4_moe, mlp_only_layers: []}", SIZES, EVERY],
    "a gated shared expert": [
        *("Model.architecture=qwen2_moe", SIZES, EVERY),
        "Model.moe_configs.shared_ffn_hidden_size=24",
    ],
    "clamped": ["Model={architecture: gpt_oss, swiglu_limit: 3}", SIZES, EVERY],
}
PADDED_COUNTS = 256  # the allocator's bytes for eight of them


@pytest.fixture(autouse=True)
def text(in_scratch_folder):
    Path("text.txt").write_text(TEXT)


def test_a_step_downloads_only_each_layers_counts(device, monkeypatch):
    copies = []

    def watched(method):
        def run(*arguments):
            before = np.array([device.counter(x) for x in ("downloads", "downloaded_bytes")])
            result = method(*arguments)
            copies.append([device.counter(x) for x in ("downloads", "downloaded_bytes")] - before)
            return result

        return run

    for name in ("compute_gradients", "apply_gradients"):
        monkeypatch.setattr(TrainStep, name, watched(getattr(TrainStep, name)))
    keys = [*SHORT, *on_gpu("bfloat16 O2"), *GLM]
    train(*keys, "Model.mlp_only_layers=[0, 1]", out="dense")
    dense = copies[-2]  # the stand-ins for fused attention read a few numbers
    train(*keys)
    passes, update, layers_run = copies[-2] - dense, copies[-1], 2 * 2  # blocks x micro-batches
    assert passes.tolist() == [layers_run, layers_run * PADDED_COUNTS] and not update.any()
    bias = tensors()["gpt.decoder.layers.1.router.selection_bias"]
    assert bias.any() and np.isin(abs(bias).round(8), np.float32([0, 1e-3, 2e-3, 3e-3])).all()


def test_the_run_and_its_bias_are_the_cpus():
    runs = record("gpu", *on_gpu("float32"), *GLM), record("cpu", CPU, *GLM)
    assert_near(*runs, "float32")
    assert_same_bits(*({k: x for k, x in tensors(run).items() if "selection" in k} for run in runs))


@pytest.mark.parametrize("name", ALL_EXPERTS)
def test_16_bits_make_the_cpus_run(name):
    reference = record("cpu", CPU, *ALL_EXPERTS[name])
    for precision in ("float16 O1", "bfloat16 O2"):
        assert_near(record(precision, *on_gpu(precision), *ALL_EXPERTS[name]), reference, precision)


def test_expert_parallelism_sorts_the_rows_that_arrive_on_the_device(device):
    labels, lengths, totals = np.array([0, 1, 0, 1]), np.array([1, 2, 2, 0]), np.array([3, 2])
    before = device.counter("downloads")
    grouping = Grouping(repeated(labels, lengths, on_host=False), totals, totals)
    assert device.counter("downloads") == before
    assert grouping.items.tolist() == [0, 3, 4, 1, 2]


def test_ties_break_as_on_the_cpu():
    scores = np.random.default_rng(0).integers(3, size=(50, 12)).astype(np.float32)
    rule, on_cpu = MoeSpec(12, 3, True, 4, 2), paddle.to_tensor(scores, place=paddle.CPUPlace())
    found = routing.choose(paddle.to_tensor(scores), None, rule)
    assert not found.place.is_cpu_place()
    assert found.tolist() == routing.choose(on_cpu, None, rule).tolist()
