"""Objectives on one simulated GPU, against the CPU in float32."""

import math

import pytest

from fleetx.verification.comparison import gradient_differences
from tests.chats import PLAIN_PAIRS
from tests.finetuning import BASE, LESSONS, write_lines
from tests.helpers import column, records, train
from tests.objectives.own import ON_POLICY, write_objectives
from tests.rl import GRPO, draws, prepare_prompts
from tests.simulated_gpu.runs import CPU, FAMILIES, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

CHATS = "Data.Train.dataset={input_dir: chats.jsonl, pack: false}"
JOBS = {
    "orpo": ["Model.objective=orpo.Orpo", "Data.Train.dataset.input_dir=pairs.jsonl"],
    "teacher": ["Model.objective=tests.objectives.own.Taught", CHATS],
    "generated": [ON_POLICY, "Model.options.teacher=hf", CHATS],
}


@pytest.mark.parametrize(
    ("job", "precision"),
    [
        ("orpo", "bfloat16 O2"),
        ("teacher", "bfloat16 O2"),
        ("teacher", "float16 O1"),
        ("generated", "float32"),  # in 16 bits, rounding would change a sampled token
    ],
)
def test_an_objective_trains_as_on_the_cpu(job, precision):
    write_objectives()
    write_lines("chats.jsonl", LESSONS)
    write_lines("pairs.jsonl", PLAIN_PAIRS)
    train(CPU, *FAMILIES["llama"], "Model.max_position_embeddings=32", out="hf")
    keys = [*BASE, *JOBS[job], "Engine.max_steps=2"]
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)


@pytest.mark.parametrize("precision", ["float32", "bfloat16 O2", "float16 O1"])
def test_grpo_trains_as_on_the_cpu(precision):
    """In 16 bits a draw may fall otherwise, so only the two log-probabilities are compared."""
    prepare_prompts()
    keys = [*GRPO, "Engine.max_steps=2", "Data.Train.dataset.hold_out=0.1"]
    keys += ["Model.grpo={beta: 0.1, num_iterations: 2, importance_sampling_level: sequence}"]
    keys += ["Model.lora.rank=2"] if precision == "bfloat16 O2" else []
    out = record("gpu", *on_gpu(precision), *keys)
    (gap,) = (x["sampling_gap"] for x in records(out) if "sampling_gap" in x)
    print(precision, gap)
    assert gap < {"float32": 1e-5, "bfloat16": 0.1, "float16": 0.02}[precision.split()[0]]
    assert all(0 < norm < math.inf for norm in column("grad_norm", out))
    if precision == "float32":
        reference = record("cpu", CPU, *keys)
        assert draws(out) == draws(reference)
        assert max(x.size for x in gradient_differences(out, reference)) < 1e-4
