"""Users' objectives on one simulated GPU, against the CPU in float32."""

import pytest

from tests.chats import PLAIN_PAIRS
from tests.finetuning import BASE, LESSONS, write_lines
from tests.helpers import train
from tests.objectives.own import write_objectives
from tests.simulated_gpu.runs import CPU, FAMILIES, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

CHATS = "Data.Train.dataset={input_dir: chats.jsonl, pack: false}"
JOBS = {
    "orpo": ["Model.objective=orpo.Orpo", "Data.Train.dataset.input_dir=pairs.jsonl"],
    "teacher": ["Model.objective=tests.objectives.own.Taught", CHATS],
    "generated": ["Model={objective: distill.OnPolicy, options: {teacher: hf}}", CHATS],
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
