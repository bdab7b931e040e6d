"""Early stopping, the time limit, callbacks, RUN:best and `compare`."""

import time
from pathlib import Path

import pytest

import fleetx
from fleetx import InputError
from fleetx.config.fields import seconds_in
from fleetx.distributed.control.plane import ControlPlane
from fleetx.engine import preemption
from tests.helpers import (
    SMALL,
    assert_same_bits,
    column,
    records,
    saved_steps,
    small_config,
    tensors,
    train,
)

# Training makes this text less likely, so the validation of step 4 stays the best.
WORSENS = ["Data.Eval.dataset.input_dir=other.txt", "Engine.eval_freq=2", "Engine.max_steps=12"]


@pytest.fixture(autouse=True)
def other_text():
    Path("other.txt").write_text("ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 8)


def test_early_stopping_ends_the_run_also_across_resumes(any_ranks):
    patience = "Engine.early_stopping.patience="
    train(*WORSENS, f"{patience}2", "Engine.max_steps=6")
    test = "Data.Test.dataset.input_dir=other.txt"
    for _ in range(2):
        outcome = train(*WORSENS, f"{patience}2", test)
        assert (outcome.step, outcome.stop_reason) == (8, "early_stopping")
    losses = column("loss", split="eval")
    assert (len(losses), losses.index(min(losses))) == (4, 1)
    assert (outcome.best_checkpoint.name, column("step", split="test")) == ("step_00000004", [8])
    assert column("loss", split="test") == [pytest.approx(min(losses), rel=1e-6)]
    fleetx.convert("out", "taken", "fleetx")
    best = {name: x for name, x in tensors(outcome.best_checkpoint).items() if "/" not in name}
    assert_same_bits(tensors("taken"), best)
    assert train(*WORSENS, f"{patience}3").step == 10
    with pytest.raises(InputError, match="early_stopping needs validations"):
        train(f"{patience}2", out="blind")


def test_the_time_limit_saves_a_run_that_then_goes_on_unchanged(any_ranks):
    outcome = train("Engine={max_steps: -1, max_time: 8s}")
    assert (outcome.stop_reason, outcome.stop_signal) == ("max_time", 0)
    assert saved_steps()[-1] == outcome.step
    train(steps := f"Engine.max_steps={outcome.step + 2}")
    train(steps, out="unbroken")
    assert_same_bits(tensors(), tensors("unbroken"))


@pytest.mark.parametrize(("save_seconds", "stops"), [(0, False), (46, False), (47, True)])
def test_the_limit_leaves_time_for_two_saves(save_seconds, stops, monkeypatch):
    monkeypatch.setattr(preemption, "time", type("Clock", (), {"monotonic": lambda: 0}))
    saves = []
    with preemption.PreemptionHandler(ControlPlane(), deadline=100) as handler:
        handler.run(lambda: time.sleep(0.3), lambda: saves.append(1), lambda: save_seconds)
    assert (handler.signal == preemption.TIME_IS_UP, bool(saves)) == (stops, stops)


def test_times_as_people_write_them():
    times = ["90m", "1.5h", "1h 30min", "5400 seconds", "1:30:00", "0-01:30:00", "1H30M"]
    assert {seconds_in(text) for text in times} == {5400}
    for text in ("90", "1:30", "0s", "-1h", "5ms"):
        with pytest.raises(InputError, match="should be a time with its unit"):
            small_config(f"Engine.max_time={text}")


def test_callbacks_are_told_everything_and_may_stop_the_run():
    events = []

    def stop_at_3(event):
        assert event.kind != "save" or (event.checkpoint / "manifest.json").exists()
        if event.step == 3:
            event.stop()

    config = small_config(*WORSENS, "Data.Test.dataset.input_dir=other.txt", "Engine.max_steps=4")
    outcome = fleetx.train(config, [events.append, stop_at_3])
    assert (outcome.step, outcome.stop_reason, records(split="test")) == (3, "callback", [])
    assert fleetx.train(config, callbacks=[events.append]).stop_reason is None
    for split in ("train", "eval", "test"):
        told = [{"split": x.kind, "step": x.step} | x.metrics for x in events if x.kind == split]
        assert told == records(split=split) != []
    assert [event.step for event in events if event.kind == "save"] == [2, 3, 4]


def test_a_callbacks_error_comes_after_a_save():
    with pytest.raises(ZeroDivisionError):
        fleetx.train(small_config(), [lambda event: 1 / (event.step - 2)])
    assert saved_steps() == [2]


def test_run_best_serves_wherever_weights_are_named():
    train(*WORSENS)
    best = "out/checkpoints/step_00000004"
    assert_same_bits(tensors("out:best"), tensors(best))

    def results(name, folder):
        fleetx.convert(name, f"{folder}-hf", "hf")
        train(f"Model.pretrained={name}", "Model.lora.rank=2", out=f"{folder}-lora")
        train(f"Engine.save_load.ckpt_dir={name}", out=f"{folder}-resumed")
        config = small_config(f"Model.pretrained={name}", "Offline_Eval.eval_path=other.txt")
        return (
            Path(f"{folder}-hf/model.safetensors").read_bytes(),
            column("loss", f"{folder}-lora"),
            column("loss", f"{folder}-resumed"),
            fleetx.evaluate(config),
            list(fleetx.load_model(name).logprobs(["green"])[0]),
        )

    assert results("out:best", "a") == results(best, "b")
    train(out="blind")
    for name, message in ("blind", "has had no validation"), ("nothing", "is no run"):
        with pytest.raises(InputError, match=message):
            fleetx.load_model(f"{name}:best")


def test_a_dict_is_read_as_its_file_would_be():
    overrides = [
        "Engine.max_steps=50",
        "Model.use_recompute=true",
        "Data.Train.dataset.split=1,1,0",
    ]
    given = {"_base_": SMALL, "Engine": {"max_steps": 50}, "Model": {"use_recompute": True}}
    config = fleetx.load_config(given | {"Data": {"Train": {"dataset": {"split": (1, 1, 0)}}}})
    assert config == fleetx.load_config(SMALL, overrides)
    assert fleetx.load_config(config.as_dict()).as_dict() == config.as_dict()
    with pytest.raises(InputError, match=r"unknown key Engine\.max_step; did you mean max_steps"):
        fleetx.load_config({"Engine": {"max_step": 5}})
    with pytest.raises(InputError, match="is no text, number"):
        fleetx.load_config({"Model": {"module": object}})
