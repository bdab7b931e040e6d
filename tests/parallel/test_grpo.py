"""GRPO on several ranks against one process."""

from pathlib import Path

import pytest

from fleetx.cli import main
from fleetx.verification.comparison import gradient_differences, report_differences
from fleetx.verification.ranks import JobFailedError
from tests.helpers import SMALL, column, saved_steps
from tests.parallel.jobs import Case, run_cases
from tests.parallel.test_layouts import MODES
from tests.rl import GRPO, draws, prepare_prompts

pytestmark = pytest.mark.layouts

# The last batch of an epoch has three prompts, which two ranks cannot share evenly.
RUN = [*GRPO, "Global.micro_batch_size=1", "Data.Train.dataset.split=[15, 5, 0]"]
RUN += ["Engine.num_train_epochs=3", "Optimizer.epsilon=1e-4"]
JOBS = {
    "plain": ["Engine.max_steps=10"],
    "lora": [
        "Engine.max_steps=4",
        "Model.lora.rank=3",
        "Model.grpo={beta: 0.1, num_iterations: 2}",
    ],
    "reference": ["Engine.max_steps=3", "Model.grpo={beta: 0.1, scale_rewards: batch}"],
    "moe": ["Engine.max_steps=4", "Model.pretrained=moe", "Engine.balance_loss_weight=0.3"],
    "moe reference": ["Engine.max_steps=3", "Model={pretrained: moe, grpo: {beta: 0.1}}"],
    # Of its two stages in a pipeline, only the first has a recurrent mixer.
    "hybrid": ["Engine.max_steps=3", "Model.pretrained=hybrid"],
}
MODES = MODES | {"ep": ["Distributed.ep_degree=2"]}
CASES = [
    *(("plain", mode) for mode in ("dp", "mp", "pp")),
    *(("lora", mode) for mode in ("mp-sequence", "pp", "sep", "sharding-3")),
    *(("reference", mode) for mode in ("mp-sequence", "sharding-2")),
    *(("moe", mode) for mode in ("ep", "sharding-3")),
    ("moe reference", "ep"),
    *(("hybrid", mode) for mode in ("pp", "sep", "sharding-3")),
]


def case(job, mode=None, *more, out=None):
    return Case(out or f"{job} {mode}", [*RUN, *JOBS[job], *MODES.get(mode, []), *more])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("grpo"))
        prepare_prompts("mixtral")
        Path("hf").rename("moe")
        prepare_prompts("qwen3_5_text")
        Path("hf").rename("hybrid")
        prepare_prompts()
        run_cases(1, [case(job) for job in JOBS])
        halfway = case("lora", "dp", "Engine.max_steps=3", out="moved")
        run_cases(2, [*(case(job, mode) for job, mode in CASES), halfway])
        run_cases(1, [case("lora", out="moved")])
        return Path.cwd()


def assert_same_gradients(*runs):
    for difference in gradient_differences(*runs) + report_differences(*runs, "grad_norm"):
        assert difference.size < (1e-5 if difference.step == 1 else 1e-4), difference


@pytest.mark.parametrize(("job", "mode"), CASES)
def test_a_layout_draws_the_samples_of_one_process_and_learns_alike(folder, job, mode):
    runs = out, reference = folder / f"{job} {mode}", folder / f"{job} None"
    assert draws(out) == draws(reference)
    assert_same_gradients(*runs)
    for split in ("train", "eval"):
        assert column("reward", out, split) == pytest.approx(column("reward", reference, split))
    answers = [sorted((run / "answers").iterdir())[-1].read_text() for run in runs]
    assert answers[0] == answers[1]
    assert answers[0].count('"answer": ') == 5


def test_a_batch_gets_its_second_step_in_another_layout(folder):
    assert_same_gradients(folder / "moved", folder / "lora None")


def test_a_fault_on_one_rank_saves_the_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("fault").write_text("nan 11")
    keys = [*GRPO, "Model.grpo.rewards=tests.rl.faulty", "Data.Train.dataset.shuffle=false"]
    with pytest.raises(JobFailedError, match=r"(?s)returned nan.*prompts.jsonl:12.*on rank 1"):
        run_cases(2, [Case("faulty", keys, command="train")])
    assert saved_steps("faulty") == [2]


@pytest.mark.slow
def test_verify_needs_neither_the_rewards_nor_their_columns(folder, monkeypatch):
    monkeypatch.chdir(folder)
    keys = [*GRPO, *JOBS["lora"], "Distributed.mp_degree=2", "Model.lora.base_type=int4"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys]) == 0
