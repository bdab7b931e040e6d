"""Distillation on simulated GPUs, against one process on the CPU."""

from pathlib import Path

import pytest

from fleetx.ops.gpu import loss
from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, ON_TEXT, prepare_models
from tests.helpers import TEXT, column
from tests.parallel.jobs import Case, run_cases
from tests.parallel.test_layouts import MODES
from tests.simulated_gpu.runs import CPU, SHORT, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

RUN = [*DISTILL, "Engine.max_steps=2", "Model.vocab_size_divisible_unit=7"]
WARM = "Model.distill={temperature: 2, label_weight: 0.3}"
QUANTIZED = ["Model.lora={rank: 2, base_type: int8}", "Model.teacher.weight_type=int4"]
JOBS = {
    "text": [ON_TEXT, WARM],
    "reverse": [ON_CHATS, WARM, "Model.distill.divergence=reverse"],
    "quantized": [ON_CHATS, *QUANTIZED],
    "on-policy": [ON_CHATS, *ON_POLICY],
}


def prepare(precision="float32"):
    """The student has more rows. A random Gemma 4 caps its logits, but is too sharp for 16 bits."""
    Path("text.txt").write_text(TEXT)
    capped = {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0, "head_dim": 8}
    kind, options = ("gemma4_text", capped) if precision == "float32" else ("llama", {})
    prepare_models(kind, kind, its=options, vocab_size=450, **options)


@pytest.mark.parametrize(
    ("job", "precision"),
    [
        ("text", "float32"),
        ("reverse", "float32"),
        ("on-policy", "float32"),  # in 16 bits, rounding would change a sampled token
        ("quantized", "float32"),
        ("text", "bfloat16 O2"),
        ("reverse", "float16 O1"),
    ],
)
def test_one_gpu_trains_as_the_cpu(job, precision, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 10 * 455)
    prepare(precision)
    keys = [*RUN, *JOBS[job]]
    runs = record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys)
    assert_near(*runs, precision)
    if job == "text":
        assert column("divergence", "gpu") == pytest.approx(column("divergence", "cpu"), rel=0.03)


def test_two_gpus_divide_both_models():
    prepare()
    jobs = {"mp-sequence": "reverse", "sharding-3": "quantized", "sep": "reverse", "pp": "text"}
    cases = (Case(x, [*SHORT, *RUN, *JOBS[jobs[x]], *MODES[x], *on_gpu("float32")]) for x in jobs)
    run_cases(2, [*cases], on_gpus=True)
    alone = {job: record(job, CPU, *RUN, *JOBS[job]) for job in {*jobs.values()}}
    for mode, job in jobs.items():
        assert_near(Path(mode), alone[job], "float32")
