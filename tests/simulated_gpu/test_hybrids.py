"""Recurrent mixers and Gemma 4 on the simulated GPU, against the CPU."""

from pathlib import Path

import paddle
import pytest

import fleetx
from fleetx import ops
from tests.families import peer_of
from tests.helpers import TEXT
from tests.ops.test_stock_recurrence import TREES, delta_arrays, with_weights
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import MODES
from tests.sharing import SFT, UNSHARED, write_rows
from tests.simulated_gpu.runs import CPU, SHORT, SMOOTH, assert_near, on_gpu, record
from tests.simulated_gpu.test_inference import GPU, greedy

pytestmark = pytest.mark.usefixtures("device")

DELTA, CONVOLUTION, GEMMA = "qwen3_5 with uneven heads", "lfm2 with biases", "gemma4"
ROWS = ["Model={pretrained: hf, tokenizer: bytes}", "Engine.max_steps=2"]
LONG = "Data.Train.dataset.max_seq_len=80"  # two chunks
JOBS = {
    "rows": [*ROWS, LONG],
    "packed": [*SFT, SMOOTH, "Engine.eval_iters=0", UNSHARED],
    "shared": [*SFT, SMOOTH, "Engine.eval_iters=0"],
    "qlora": [*ROWS, "Model.lora={rank: 3, base_type: int4}"],
}


def prepare(name):
    """All tokens go to all experts, so that rounding changes no choice."""
    has_experts = "moe" in name or "next" in name
    peer_of(name, max_position_embeddings=96, **{"num_experts_per_tok": 4} if has_experts else {})
    Path("text.txt").write_text(TEXT)
    write_rows()


@pytest.mark.parametrize(
    ("name", "job", "precision"),
    [
        (DELTA, "rows", "float32"),
        (DELTA, "shared", "float16 O2"),
        ("qwen3_5_moe", "packed", "bfloat16 O1"),
        ("qwen3_next", "qlora", "bfloat16 O2"),
        (CONVOLUTION, "shared", "float16 O1"),
        ("lfm2_moe", "packed", "bfloat16 O2"),
    ],
)
def test_training_makes_the_cpus_run(name, job, precision):
    prepare(name)
    keys = JOBS[job]
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)


@pytest.mark.parametrize("name", [DELTA, CONVOLUTION])
def test_decoding_and_an_exported_graph_continue_as_the_cpu(name):
    prepare(name)
    prompts, beams = [TEXT[:70], "a", "To be"], "Generation={batch_size: 2}"
    fleetx.export(greedy(4, CPU))
    expected = fleetx.generate(greedy(4, beams, CPU), prompts)
    for command in (fleetx.generate, fleetx.infer):
        found = command(greedy(4, beams, *GPU), prompts)
        assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    narrow = fleetx.generate(greedy(1, *on_gpu("float16 O2")), prompts)
    first = fleetx.generate(greedy(1, CPU), prompts)
    assert [x.score for x in narrow] == pytest.approx([x.score for x in first], abs=0.02)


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


@pytest.mark.slow
def test_two_gpus_divide_the_heads():
    cases, references = [], {}
    for number, name in enumerate([DELTA, CONVOLUTION]):
        prepare(name)
        Path("hf").rename(folder := f"hf{number}")
        keys = [*SHORT, *JOBS["shared"], f"Model.pretrained={folder}"]
        Case(reference := f"cpu{number}", [*keys, CPU]).run()
        for mode in ("mp-sequence", "sep"):
            for precision in ("float32", "bfloat16 O2"):
                out = f"{name}, {mode}, {precision}"
                cases.append(Case(out, [*keys, *MODES[mode], *on_gpu(precision)]))
                references[out] = reference, precision
    run_cases(2, cases, on_gpus=True)
    for out, (reference, precision) in references.items():
        if precision == "float32":
            assert_same_run(out, reference)
        else:
            assert_near(Path(out), Path(reference), precision)
