"""Finetunes of hybrids on several ranks, against one process that shares no prefix."""

from itertools import product
from pathlib import Path

import pytest

from tests.finetuning import write_lines
from tests.parallel.jobs import Case, assert_same_run, run_cases
from tests.parallel.test_grpo import assert_same_gradients
from tests.parallel.test_layouts import MODES
from tests.rl import GRPO, PROMPTS, draws
from tests.sharing import DPO, SFT, UNSHARED, model_of, write_rows

pytestmark = pytest.mark.layouts

MODELS = {"delta": "qwen3_5 with uneven heads", "conv": "lfm2 with biases"}
CORE = "Model={use_recompute: true, recompute_granularity: core_attn}"
JOBS = {
    "muon": [*SFT, "Data.Train.dataset.pack=true", "Optimizer.name=Muon"],
    "dpo": [*DPO, "Model.lora.rank=3", CORE],
    "qlora": [*SFT, "Model.lora={rank: 3, base_type: int4, dropout: 0.2}"],
    "grpo": [*GRPO, "Model.tokenizer=bytes", "Engine.max_steps=2", "Optimizer.epsilon=1e-4"],
}
QUICK = [
    ("delta", "muon", "mp"),
    ("delta", "dpo", "sep"),
    ("delta", "qlora", "sharding-3"),
    ("conv", "dpo", "sep"),
    ("conv", "dpo", "mp-sequence"),
]
OTHERS = [case for case in product(MODELS, JOBS, MODES) if case not in QUICK]
PAIRS = list(product(MODELS, ["dpo"], ["sep mp-sequence", "pp sep", "mp sharding-3"]))


def case(model, job, modes=""):
    layout = [key for mode in modes.split() for key in MODES[mode]] if modes else [UNSHARED]
    return Case(
        f"{model} {job} {modes or 'one'}", [*JOBS[job], f"Model.pretrained={model}", *layout]
    )


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, QUICK),
        pytest.param(2, OTHERS, marks=pytest.mark.slow),
        pytest.param(4, PAIRS, marks=pytest.mark.slow),
    ],
)
def test_a_layout_makes_the_run_of_one_process(ranks, cases):
    write_rows()
    write_lines("prompts.jsonl", [row | {"prompt": f"{row['answer']} bottles"} for row in PROMPTS])
    for folder, name in MODELS.items():
        model_of(name, folder)
    run_cases(1, [case(*job) for job in dict.fromkeys(x[:2] for x in cases)])
    run_cases(ranks, [case(*x) for x in cases])
    for model, job, modes in cases:
        runs = case(model, job, modes).out, case(model, job).out
        if job == "grpo":
            assert draws(runs[0]) == draws(runs[1])
            assert_same_gradients(*map(Path, runs))
        else:
            assert_same_run(*runs)
