"""The benchmarks run, and count as they should. No speed is tested."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import distillation, gpu_kernels, jobs, published
from benchmarks.turns import Contestant, Result, end_turn, take_turns
from tests.chats import prepare_chats
from tests.distillation import prepare_models
from tests.helpers import ROOT


def write_name(name, path):
    while True:
        with open(path, "a") as file:  # noqa: PTH123
            file.write(name)
        end_turn(1, name)


def fail():
    raise RuntimeError("the reason")


def test_contestants_alternate_after_an_untimed_turn(tmp_path):
    path = tmp_path / "order"
    both = [Contestant(name, write_name, {"name": name, "path": str(path)}) for name in "ab"]
    results = take_turns(both, 2)
    assert path.read_text() == "ababab"
    assert [(len(r.rates), r.answer) for r in results.values()] == [(2, "a"), (2, "b")]


def test_a_failure_shows_its_output():
    with pytest.raises(SystemExit, match="RuntimeError: the reason"):
        take_turns([Contestant("a", fail)], 1)


def test_a_ratio_pairs_the_turns_of_each_round():
    own, peer = Result([2, 30, 3]), Result([1, 10, 30])
    assert (own.median_round(peer), own.ratio_to(peer)) == ((2, 1), 2)


def test_the_manual_gives_the_plans_present_errors():
    assert published.table() in (ROOT / "docs/performance.md").read_text()


def test_gpu_kernels_times_gpt2_small_and_names_what_is_missing(monkeypatch):
    assert sum(gpu_kernels.ROWS) * 768 == 124_475_904
    assert gpu_kernels.time_pytorch("cpu", [1, 2]) > 0
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="nvcc is not on the PATH"):
        gpu_kernels.main()


@pytest.mark.slow
def test_each_kind_of_race_gives_a_row():
    races = ["small", "adamw", "decode-8", "dp2"]
    command = [sys.executable, "-m", "benchmarks", "--rounds", "1", "--only", *races]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert table.count("% of") == len(races)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_both_sides_of_a_whole_job_run(objective):
    prepare_chats(max_position_embeddings=1024)
    work = {"objective": objective, "steps": 1, "shared": True, "bfloat16": False}
    work["model"] = str(Path("hf").absolute())
    both = [Contestant(x.__name__, x, work) for x in (jobs.train_fleetx, jobs.train_trl)]
    for result in take_turns(both, 1).values():
        assert len(result.rates) == 1
        assert result.peak_bytes > 100 << 20


@pytest.mark.slow
def test_both_sides_of_a_distillation_step_run():
    prepare_models(its={"max_position_embeddings": 1024}, max_position_embeddings=1024)
    work = {"model": str(Path("hf").absolute()), "teacher": str(Path("teacher").absolute())}
    sides = distillation.step_fleetx, distillation.step_trl
    both = [Contestant(x.__name__, x, work | {"lora": False, "bfloat16": False}) for x in sides]
    assert all(len(result.rates) == 1 for result in take_turns(both, 1).values())
