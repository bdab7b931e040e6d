"""Users' objectives on several ranks against one process."""

from pathlib import Path

import pytest

from fleetx.cli import main
from fleetx.verification.comparison import gradient_differences, report_differences
from tests.chats import prepare_chats
from tests.finetuning import BASE
from tests.helpers import SMALL, column
from tests.objectives.own import ON_POLICY, write_objectives
from tests.parallel.jobs import Case, assert_same_losses, assert_same_run, run_cases
from tests.parallel.test_layouts import MODES

pytestmark = pytest.mark.layouts

STEPS = [*BASE, "Global.micro_batch_size=1", "Engine.max_steps=3"]
CHATS = "Data.Train.dataset={input_dir: chats.jsonl, pack: false, split: [9, 1, 0]}"
ORPO = ["Model.objective=orpo.Orpo", "Data.Train.dataset.input_dir=pairs.jsonl"]
DISTILL = [ON_POLICY, "Model.options.teacher=teacher", CHATS]
JOBS = {
    "orpo": ORPO,
    "orpo, lora": [*ORPO, "Model.lora.rank=3"],
    "distill": DISTILL,
    "distill, moe": [*DISTILL, "Model.pretrained=moe", "Engine.balance_loss_weight=0.3"],
    "distill, schema": [*DISTILL, "Generation.json_schema={enum: [ab, [1, 2], 34]}"],
    "reinforce": ["Model.objective=tests.objectives.own.Reinforce", CHATS, "Model.lora.rank=3"],
}
MODES = MODES | {"ep": ["Distributed.ep_degree=2"]}
MODES["mp x pp"] = ["Distributed={mp_degree: 2, pp_degree: 2}"]
CASES = {
    2: [
        *(
            ("distill", mode)
            for mode in ("dp", "mp-sequence", "pp", "sep", "sharding-1", "sharding-3")
        ),
        *(("orpo", "sep"), ("distill, moe", "ep"), ("reinforce", "sharding-2")),
        ("distill, schema", "pp"),
    ],
    4: [(job, "mp x pp") for job in ("orpo", "orpo, lora", "distill")],
}


def case(job, mode=None):
    """`record` would replace the teacher, as `verify` does."""
    command = "train" if "distill" in job else "record"
    return Case(f"{job} {mode}", [*STEPS, *JOBS[job], *MODES.get(mode, [])], command=command)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("objectives"))
        write_objectives()
        for name, kind in (("teacher", "qwen2"), ("moe", "mixtral")):
            prepare_chats(kind)
            Path("hf").rename(name)
        prepare_chats()
        run_cases(1, [case(job) for job in JOBS])
        for ranks, cases in CASES.items():
            run_cases(ranks, [case(job, mode) for job, mode in cases])
        return Path.cwd()


@pytest.mark.parametrize(("job", "mode"), [*CASES[2], *CASES[4]])
def test_a_layout_makes_the_run_of_one_process(folder, job, mode):
    out, reference = folder / f"{job} {mode}", folder / f"{job} None"
    if "distill" in job:
        assert_same_losses(out, reference)
        for name, split in (("grad_norm", "train"), ("kl", "train"), ("kl", "eval")):
            assert column(name, out, split) == pytest.approx(column(name, reference, split), 1e-5)
        return
    assert_same_run(out, reference)
    if "orpo" in job:
        for found in (
            gradient_differences(out, reference),
            report_differences(out, reference, "loss"),
        ):
            print(job, mode, largest := max(difference.size for difference in found))
            assert largest < 1e-5


@pytest.mark.parametrize("job", ["orpo", "distill"])
def test_verify_checks_a_users_objective(folder, monkeypatch, job):
    monkeypatch.chdir(folder)
    keys = [*BASE, *JOBS[job], "Distributed.mp_degree=2"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys]) == 0
