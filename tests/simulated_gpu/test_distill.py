"""Distillation on simulated GPUs, against one process on the CPU."""

from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops.gpu import loss
from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, ON_TEXT, prepare_models, their_terms
from tests.helpers import TEXT, column, relative_error, train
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


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rounding"), [("float32", 1e-5), ("float16", 2**-11), ("bfloat16", 2**-8)]
)
def test_with_sharp_logits_the_op_differs_from_pytorch_by_one_rounding(
    dtype, rounding, reverse, monkeypatch
):
    """The logits are whole numbers, which each type holds. The last rows are padding.

    They span at most 64, beyond which the simulated `log_softmax` clips, unlike a GPU's.
    """
    monkeypatch.setattr(loss, "CHUNK_VALUES", 10 * 455)
    draw, labels = np.random.default_rng(0).integers, np.linspace(-1, 449, 23).astype(int)
    arrays = [draw(-2, 3, (rows, 8)).astype(np.float32) for rows in (23, 455, 23, 455)]
    ours = [paddle.to_tensor(x).astype(dtype) for x in arrays]
    ours[0].stop_gradient = ours[1].stop_gradient = False
    student = ops.Head(*ours[:2], ops.VocabularyPart(450))
    teacher = ops.Head(*ours[2:], ops.VocabularyPart(440))
    how = np.full(23, 0.3), ops.Divergence(2, reverse)
    sums = ops.head_divergence(student, teacher, labels, *how)
    sums.loss.backward()

    theirs = [torch.tensor(x).double().requires_grad_() for x in arrays]
    logits = theirs[0][1:] @ theirs[1][:450].T, theirs[2][1:] @ theirs[3][:440].T
    kl, cross_entropy = (
        x.sum() for x in their_terms(*logits, torch.tensor(labels[1:]), 2, reverse)
    )
    (total := 0.7 * kl + 0.3 * cross_entropy).backward()
    assert [*map(float, sums)] == pytest.approx(
        [x.item() for x in (total, kl, cross_entropy)], 1e-5
    )
    for own, other in zip(ours[:2], theirs, strict=False):
        assert relative_error(own.grad.astype("float32").numpy(), other.grad.numpy()) < 2 * rounding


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
