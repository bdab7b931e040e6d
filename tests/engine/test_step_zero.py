"""The validation of pretrained weights before the first step."""

import signal
from pathlib import Path

import pytest

import fleetx
from fleetx import InputError
from tests.helpers import (
    assert_same_bits,
    column,
    records,
    saved_steps,
    small_config,
    tensors,
    train,
)

OTHER = "Data.Eval.dataset.input_dir=other.txt"
TUNE = ["Model.pretrained=base", "Data.Eval.dataset.input_dir=text.txt", "Engine.eval_freq=2"]
NOT_BEATEN = "has not beaten the model that it started from"


@pytest.fixture(autouse=True)
def other_text():
    Path("other.txt").write_text("ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 8)


def test_it_scores_the_base_once_and_changes_no_bit(any_ranks, logged):
    base = train(TUNE[1], "Engine.max_steps=2", out="base")
    assert column("step", "base", "eval") == [2]  # random weights are not validated
    train(*TUNE, "Engine.max_steps=2")
    outcome = train(*TUNE, "Engine.max_steps=4")
    losses = column("loss", split="eval")
    assert (column("step", split="eval"), losses[0]) == ([0, 2, 4], base.losses["eval"])
    assert {n: x["loss"] for n, x in outcome.validations.items()} == {0: losses[0], 4: losses[2]}
    assert NOT_BEATEN not in logged.text
    train(*TUNE, "Engine={max_steps: 4, eval_iters: 0}", out="blind")
    assert_same_bits(tensors(), tensors("blind"))


def test_a_start_that_is_never_beaten_is_told_and_is_not_the_best(logged):
    train("Data.Train.dataset.input_dir=other.txt", out="base")
    run = [*TUNE, OTHER, "Engine={max_steps: 12, early_stopping: {patience: 2}}"]
    outcome = train(*run)
    before, *later = column("loss", split="eval")
    assert (before < min(later), later == sorted(later)) == (True, True)
    assert (outcome.step, outcome.best_checkpoint.name) == (6, "step_00000002")
    assert f"loss was {before:.4f} before, and {later[0]:.4f} at best, in step 2" in logged.text
    assert list(outcome.validations) == [0, 2, 6]

    logged.clear()  # a score on other data says nothing about the start
    outcome = train(*TUNE, "Engine.max_steps=8")
    assert (NOT_BEATEN in logged.text, list(outcome.validations)) == (False, [8])


def test_a_callback_hears_of_it_before_the_first_step():
    train("Engine.max_steps=1", out="base")
    config, events = small_config(*TUNE, "Engine.max_steps=2"), []
    outcome = fleetx.train(config, [events.append, fleetx.Event.stop])
    assert (outcome.step, outcome.stop_reason, outcome.best_checkpoint) == (0, "callback", None)
    with pytest.raises(InputError, match="no best checkpoint"):
        tensors("out:best")
    fleetx.train(config, [events.append])
    assert [(x.kind, x.step) for x in events if x.kind == "eval"] == [("eval", 0), ("eval", 2)]


@pytest.mark.filterwarnings("ignore:When training")
def test_a_stop_within_it_leaves_it_to_the_next_start():
    module = "Model.module=tests.faulty_modules.StopsItself"
    train(module, "Engine.max_steps=1", out="base")
    run = [module, "Model.pretrained=base", "Engine={max_steps: 2, eval_freq: 2}"]
    train(*run, out="unbroken")
    Path("stop_at").write_text("eval 4")
    assert (train(*run).stop_signal, saved_steps(), records(split="eval")) == (
        signal.SIGTERM,
        [0],
        [],
    )
    train(*run)
    assert records(split="eval") == records("unbroken", "eval")
    assert column("step", split="eval") == [0, 2]
    assert_same_bits(tensors(), tensors("unbroken"))


def test_a_run_that_died_before_its_first_checkpoint_reports_it_once(monkeypatch):
    train("Engine.max_steps=1", out="base")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fleetx.engine.trainer.Trainer._train", lambda _: 1 / 0)
        train(*TUNE)
    assert (saved_steps(), column("step", split="eval")) == ([], [0])
    train(*TUNE, "Engine.max_steps=2")
    assert column("step", split="eval") == [0, 2]
