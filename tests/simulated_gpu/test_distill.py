"""Distillation on simulated GPUs, against one process on the CPU."""

from pathlib import Path

import pytest

from fleetx.ops.gpu import loss
from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, ON_TEXT, prepare_models
from tests.helpers import TEXT, column, train
from tests.parallel.jobs import Case, run_cases
from tests.parallel.test_layouts import MODES
from tests.simulated_gpu.runs import CPU, FAMILIES, SHORT, assert_near, on_gpu, record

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


def prepare():
    """Both cap their logits, and the student has more rows."""
    Path("text.txt").write_text(TEXT)
    capped = {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0, "head_dim": 8}
    prepare_models("gemma4_text", "gemma4_text", its=capped, vocab_size=450, **capped)


@pytest.mark.parametrize("job", JOBS)
def test_one_gpu_trains_as_the_cpu(job, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 10 * 455)
    prepare()
    keys = [*RUN, *JOBS[job]]
    assert_near(record("gpu", *on_gpu("float32"), *keys), record("cpu", CPU, *keys), "float32")
    if job == "text":
        for name in ("divergence", "cross_entropy"):
            assert column(name, "gpu") == pytest.approx(column(name, "cpu"), rel=1e-5)


@pytest.mark.parametrize(
    ("precision", "more"),
    [
        ("bfloat16 O2", "Model.teacher.weight_type=int8"),
        ("float16 O1", "Model.distill.divergence=reverse"),
    ],
)
def test_it_does_so_in_16_bits(precision, more):
    """With trained models. Those above are so sharp that rounding spoils SFT's gradient too."""
    train(CPU, *FAMILIES["llama"], out="hf")
    train(CPU, "Global.seed=1", out="teacher")
    keys = [*RUN, ON_TEXT, WARM, more]
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)


def test_two_gpus_divide_both_models():
    prepare()
    jobs = {"mp-sequence": "reverse", "sharding-3": "quantized", "sep": "reverse", "pp": "text"}
    cases = (Case(x, [*SHORT, *RUN, *JOBS[jobs[x]], *MODES[x], *on_gpu("float32")]) for x in jobs)
    run_cases(2, [*cases], on_gpus=True)
    alone = {job: record(job, CPU, *RUN, *JOBS[job]) for job in {*jobs.values()}}
    for mode, job in jobs.items():
        assert_near(Path(mode), alone[job], "float32")
