"""Distillation on several ranks against one process."""

from pathlib import Path

import pytest

from fleetx.cli import main
from fleetx.verification.comparison import gradient_differences, report_differences
from tests.chats import CHATS
from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, ON_TEXT, prepare_models
from tests.finetuning import write_lines
from tests.helpers import SMALL, column
from tests.parallel.jobs import Case, run_cases
from tests.parallel.test_layouts import MODES

pytestmark = pytest.mark.layouts

# With its usual epsilon, Adam would blow up the first step's rounding errors for the second.
RUN = [*DISTILL, "Engine={max_steps: 2, eval_iters: 1}", "Optimizer.epsilon=1e-3"]
RUN += ["Data.Train.dataset.split=[8, 2, 0]", "Model.vocab_size_divisible_unit=7"]
RUN += ["Global.micro_batch_size=1"]
WARM = "Model.distill={temperature: 2, label_weight: 0.3}"
OFF = "Model.distill.temperature=2.002"
# The student has rows beyond the teachers', which lie on the last tensor-parallel rank.
JOBS = {
    "text": [ON_TEXT, WARM, "Model.teacher.weight_type=bfloat16"],
    # Its chats share prefixes, and some context-parallel ranks get no target.
    "chats": [ON_CHATS, WARM, "Model.distill.divergence=reverse", "Global.micro_batch_size=2"],
    "on-policy": [ON_CHATS, *ON_POLICY, "Model.distill.on_policy=0.25"],
    "qlora": [
        *(ON_CHATS, "Model.lora={rank: 3, base_type: int8}"),
        "Model.teacher={pretrained: moe, weight_type: int4}",
    ],
    "experts": [
        *(ON_CHATS, WARM, "Model.pretrained=moe"),
        "Model.teacher={pretrained: moe, weight_type: int4}",
    ],
    # All of the last rank's rows are padding.
    "padded": [ON_TEXT, WARM, "Model.vocab_size_divisible_unit=1024"],
}
MODES = MODES | {"ep": ["Distributed.ep_degree=2"]}
CASES = [
    *(("text", mode) for mode in ("mp", "sep", "pp", "sharding-3")),
    *(("chats", mode) for mode in ("dp", "mp-sequence", "sep", "pp", "sharding-2")),
    *(("on-policy", mode) for mode in ("mp", "pp", "sharding-3")),
    *(("qlora", mode) for mode in ("mp", "sharding-3")),
    *(("experts", modes) for modes in ("ep", "ep sharding-2", "ep sharding-3")),
    ("padded", "mp"),
]
PAIRS = [("chats", "pp sep"), ("chats", "mp-sequence sharding-3")]


def case(job, modes=""):
    keys = [key for mode in modes.split() for key in MODES[mode]]
    return Case(f"{job} {modes}".strip(), [*RUN, *JOBS[job], *keys])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("distill"))
        prepare_models(teacher="mixtral", folder="moe")
        capped = {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
        prepare_models(teacher="gemma4_text", its=capped, vocab_size=450)
        system = [{"role": "system", "content": "Count the green bottles on the wall."}]
        write_lines("chats.jsonl", [{"messages": system + row["messages"]} for row in CHATS])
        run_cases(1, [case(job) for job in JOBS])
        run_cases(2, [case(*one) for one in CASES])
        return Path.cwd()


def assert_same_as_alone(folder, job, modes):
    runs = folder / f"{job} {modes}", folder / job
    found = gradient_differences(*runs) + report_differences(*runs, "loss")
    print("the largest gap:", job, modes, worst := max(found, key=lambda x: x.size))
    assert worst.size < 1e-4
    for name in ("divergence", "cross_entropy"):
        own, alone = (column(name, run, "eval") for run in runs)
        assert own == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize(("job", "mode"), CASES)
def test_a_layout_makes_the_run_of_one_process(folder, job, mode):
    assert_same_as_alone(folder, job, mode)


def test_the_comparison_notices_a_temperature_that_is_off_by_a_thousandth(folder):
    run_cases(1, [Case("text off", [*case("text").overrides, OFF])], folder)
    assert max(x.size for x in gradient_differences(folder / "text off", folder / "text")) > 1e-4


def test_pairs_of_modes_do_so_too(folder):
    run_cases(4, [case(*one) for one in PAIRS], folder)
    for job, modes in PAIRS:
        assert_same_as_alone(folder, job, modes)


@pytest.mark.slow
def test_verify_shrinks_the_teacher_too(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    keys = [*DISTILL, *ON_POLICY, "Data.Train.dataset.input_dir=chats.jsonl", *MODES["mp"]]
    keys += ["Engine.mix_precision={enable: true, dtype: bfloat16}"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys]) == 0
    assert "teacher -> a small copy" in capsys.readouterr().out
