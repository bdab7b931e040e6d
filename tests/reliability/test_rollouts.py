"""Runs with rollouts that are killed, or whose reward function hangs."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, prepare_models
from tests.helpers import (
    SMALL,
    assert_same_bits,
    column,
    environment,
    run_command,
    saved_steps,
    tensors,
    train,
)
from tests.rl import GRPO, prepare_prompts

pytestmark = pytest.mark.reliability

EACH_STEP = "Engine.save_load={save_steps: 1, background: false}"
KILLS = [
    ("fleetx.inference.decoder:ModelDecoder", "advance", 14),  # within a rollout
    ("fleetx.objectives.rewards:RewardFunction", "_numbers", 6),  # between two rewards
    ("fleetx.objectives.grpo:Grpo", "loss", 2),  # in a batch's second step
    ("fleetx.objectives.validation", "write_keeping", 1),
    ("fleetx.optim.optimizer:Optimizer", "step", 3),
]


def killed(kill, run):
    """Returns the last step that was saved."""
    arguments = ["train", "-c", SMALL, "--output", "out", "-o", *run]
    command = map(str, [sys.executable, "-m", "tests.reliability.killed", *kill, *arguments])
    job = subprocess.run([*command], env=environment(), capture_output=True, timeout=200)
    assert job.returncode == -signal.SIGKILL, job.stderr
    return saved_steps()[-1]


def test_a_run_that_is_killed_five_times_ends_with_the_same_bits():
    prepare_prompts()
    run = [*GRPO, "Model.grpo={num_iterations: 2, beta: 0.1}", "Engine.num_train_epochs=2"]
    run += ["Data.Train.dataset.hold_out=0.2", EACH_STEP]
    reached = [killed(kill, run) for kill in KILLS]
    assert reached == sorted(reached)
    assert {step % 2 for step in reached} == {0, 1}
    for out in ("out", "unbroken"):
        assert train(*run, out=out).step == 16
    assert_same_bits(tensors(), tensors("unbroken"))
    for split in ("train", "eval"):
        assert column("reward", split=split) == column("reward", "unbroken", split)


def test_distillation_on_the_students_answers_ends_with_the_same_bits_too():
    prepare_models()
    run = [*DISTILL, ON_CHATS, *ON_POLICY, EACH_STEP]
    kills = KILLS[0], ("fleetx.inference.frozen:FrozenModel", "predictions", 2)
    first, second = (killed(kill, run) for kill in kills)
    assert 0 < first < second < train(*run).step == train(*run, out="unbroken").step
    assert_same_bits(tensors(), tensors("unbroken"))


def test_a_reward_that_hangs_meets_the_watchdog():
    prepare_prompts()
    Path("fault").write_text("hang 9")
    keys = [*GRPO, "Model.grpo.rewards=tests.rl.faulty", "Data.Train.dataset.shuffle=false"]
    job = run_command("train", "-c", SMALL, "-o", *keys, "Distributed.stall_timeout=3")
    assert job.returncode
    assert "which is in the reward function tests.rl.faulty, on prompts.jsonl:10" in job.stderr
    assert "time.sleep(1000)" in job.stderr
