"""Shared prefixes in each parallel mode, against one process that shares nothing."""

import re
from pathlib import Path

import pytest

from tests.helpers import column, train
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_layouts import MODES
from tests.sharing import CLASSIFY, DPO, SFT, UNSHARED, model_of, write_rows

pytestmark = pytest.mark.layouts

JOBS = {
    "sft": [*SFT, "Model.pretrained=latent", "Engine.selection_bias_rate=0.01"],
    "dpo": [*DPO, "Model={pretrained: sinks, lora: {rank: 3}}"],
    "classify": [*CLASSIFY, "Model.pretrained=classifier"],
    "taught": [*SFT, "Model={pretrained: dense, objective: tests.objectives.own.Taught}"],
}
MODES = MODES | {"ep": ["Distributed.ep_degree=2"]}
QUICK = [("sft", "sep"), ("sft", "ep"), ("dpo", "mp-sequence"), ("taught", "pp")]
OTHERS = [(job, mode) for job in JOBS for mode in MODES if (job, mode) not in QUICK]
OTHERS = [(job, mode) for job, mode in OTHERS if mode != "ep" or job == "dpo"]
PAIRS = [("sft", "sep mp-sequence"), ("dpo", "pp sep"), ("taught", "pp mp-sequence")]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, QUICK),
        pytest.param(2, OTHERS, marks=pytest.mark.slow),
        pytest.param(4, PAIRS, marks=pytest.mark.slow),
    ],
)
def test_a_layout_that_shares_makes_the_unshared_run(ranks, cases):
    write_rows()
    for name, folder in [("deepseek_v3", "latent"), ("gpt_oss", "sinks"), ("mistral", "dense")]:
        model_of(name, folder)
    if "classify" in (jobs := dict(cases)):  # a new head is zero, and so passes no gradient on
        train(*CLASSIFY, "Model.pretrained=dense", out="classifier")
    run_cases(1, [Case(job, [*JOBS[job], UNSHARED]) for job in jobs])
    runs = [
        (job, Case(f"{job} {modes}", [*JOBS[job], *(x for m in modes.split() for x in MODES[m])]))
        for job, modes in cases
    ]
    run_cases(ranks, [case for _, case in runs])
    for job, case in runs:
        assert re.search("prefixes +shared", Path(case.out, "train.log").read_text())
        assert_same_run(case.out, job)
        for name in ("balance_loss", "max_expert_load") if job == "sft" else ():
            assert column(name, case.out) == pytest.approx(column(name, job), rel=1e-5)
