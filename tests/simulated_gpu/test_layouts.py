"""Two and four simulated GPUs, on Paddle's own process groups, against one process on the CPU."""

from functools import cache

import pytest

from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import EP, GROUPED, INTERLEAVED, MODES, OPTIONS
from tests.simulated_gpu.runs import CPU, FAMILIES, OFFLOAD, PRECISIONS, SHORT, assert_near, on_gpu
from tests.simulated_gpu.test_hybrids import RATE, keys_of

RUN = [
    *SHORT,
    "Global={global_batch_size: 4, micro_batch_size: 1}",
    "Engine={max_steps: 2, eval_freq: 2, eval_iters: 1, test_iters: 0}",
    "Data.Train.dataset.split=[9, 1, 0]",
]
MOE = ["Model={architecture: granitemoe, moe_configs: {num_experts: 4}}", "Optimizer.name=Muon"]
MODELS = {
    **FAMILIES,
    "qwen3": [*GROUPED[:2], "Model={head_dim: 8, num_key_value_heads: 1}"],
    "lora": ["Model={pretrained: llama, lora: {rank: 2}}"],
    "deep": ["Model.num_layers=8"],
    "moe": [*MOE, "Model.moe_configs.top_k=2"],
    "moe with AdamW": [MOE[0], "Model.moe_configs.top_k=2"],
    "all experts": [*MOE, "Model.moe_configs.top_k=4"],  # so that rounding changes no choice
    **{name: [keys_of(name), RATE] for name in ("qwen3_5", "lfm2", "gemma4")},
}
LAYOUTS = {}  # name: ranks, model, precision, the case


def add(ranks, modes, model, precision, *options, trap=None):
    name = ", ".join([" x ".join(modes), model, precision, *[trap] * bool(trap)])
    keys = [key for mode in modes for key in {**MODES, "interleaved": INTERLEAVED, "ep": EP}[mode]]
    keys = [*RUN, *MODELS[model], *keys, *on_gpu(precision), *options]
    LAYOUTS[name] = ranks, model, precision, Case(name, keys, trap=trap)


for number, mode in enumerate(MODES):
    add(2, [mode], "qwen3", "float32")
    add(2, [mode], "lora", PRECISIONS[1 + number % 4])
    for shift, family in enumerate(FAMILIES):
        for level in (0, 1):
            precision = PRECISIONS[1 + level + 2 * ((number + shift) % 2)]
            add(2, [mode], family, precision, *OPTIONS[(number + level) % 2])
for number, modes in enumerate(
    [
        ("dp", "sharding-2"),
        ("mp", "sharding-1"),
        ("mp-sequence", "pp"),
        ("mp-sequence", "sharding-3"),
        ("pp", "sharding-3"),
        ("sep", "dp"),
    ]
):
    add(4, modes, "qwen3", "float32")
    add(4, modes, list(FAMILIES)[number % 2], PRECISIONS[1 + number % 4], *OPTIONS[1])
add(4, ["interleaved"], "deep", "bfloat16 O2")
add(2, ["ep"], "moe", "float32")
add(2, ["ep"], "all experts", "float16 O1")
add(4, ["ep", "mp-sequence"], "all experts", "bfloat16 O2", *OPTIONS[1])
add(4, ["ep", "sharding-3"], "moe", "float32")
add(4, ["ep", "sep"], "moe", "float32")
for model in ("qwen3_5", "lfm2", "gemma4"):
    add(2, ["mp-sequence"], model, "bfloat16 O2")
    add(2, ["sep"], model, "float16 O2")
for ranks, modes, model, precision in [
    (2, ["pp"], "gpt2", "float32"),
    (2, ["sharding-1"], "lora", "bfloat16 O2"),
    (2, ["sharding-3"], "qwen3", "float32"),
    (4, ["dp", "sharding-2"], "qwen3", "float32"),
    (4, ["mp-sequence", "sharding-1"], "gpt2", "float32"),
    (4, ["ep", "sharding-3"], "moe with AdamW", "float32"),
]:
    add(ranks, modes, model, precision, OFFLOAD, trap="offload_in_many_parts")
SOUND = list(LAYOUTS)
add(2, ["dp"], "llama", "float32", trap="swiglu_is_wrong_on_the_last_gpu")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    run_cases(1, [Case(name, [*RUN, *keys, CPU]) for name, keys in MODELS.items()], folder)

    @cache
    def launch(ranks):
        run_cases(ranks, [x[3] for x in LAYOUTS.values() if x[0] == ranks], folder, on_gpus=True)

    def outputs(name):
        ranks, model, precision, _ = LAYOUTS[name]
        launch(ranks)
        return folder / name, folder / model, precision

    return outputs


@pytest.mark.parametrize("name", SOUND)
def test_a_layout_makes_the_run_of_one_process(ran, name):
    out, reference, precision = ran(name)
    log = (out / "train.log").read_text()
    assert f"Simulated A100, {', '.join(precision.split())}, fused ops\n" in log
    if precision == "float32":
        assert_same_run(out, reference)
    else:
        assert_near(out, reference, precision)


def test_an_op_that_is_wrong_on_one_gpu_is_replaced_on_all(ran):
    out, reference, _ = ran(list(LAYOUTS)[-1])
    assert_same_run(out, reference)
    assert "fused ops, without swiglu" in (out / "train.log").read_text()
