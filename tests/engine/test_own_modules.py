"""What people get wrong, or do otherwise, in a first module."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

import fleetx
from tests import toy_module
from tests.helpers import column, saved_steps, train


def run(name, *overrides):
    return train(f"Model.module=tests.engine.test_own_modules.{name}", *overrides)


class PlainNumbers(toy_module.Weighted):
    def step(self, batch):
        terms = {"quarter": 0.25 * len(batch), "half": np.float32(len(batch) / 2)}
        total = super().step(batch).total
        return fleetx.Losses(total, len(batch), paddle.ones([len(batch), 1]), terms)

    def metrics(self, split, predictions):
        return {"eighth": np.float32(0.125), "third": paddle.to_tensor(3)}


def test_terms_and_metrics_may_be_any_kind_of_number():
    run("PlainNumbers", "Engine={max_steps: 1, eval_freq: 1}")
    for split in ("train", "eval"):
        found = [column(name, "out", split) for name in ("quarter", "half", "eighth", "third")]
        assert found == [[0.25], [0.5], [0.125], [3]]


class ReturnsATensor(toy_module.Weighted):
    def step(self, batch):
        return super().step(batch).total


class ReturnsAFloat(toy_module.Weighted):
    def step(self, batch):
        return fleetx.Losses(super().step(batch).total.item(), 1)


class ForgetsASum(toy_module.Weighted):
    def step(self, batch):
        return replace(super().step(batch), terms={"hits": paddle.ones([3])})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ReturnsATensor", "ReturnsATensor.step must return fleetx.Losses, not Tensor"),
        ("ReturnsAFloat", "Losses.total must be a tensor, not float"),
        ("ForgetsASum", r"hits has the shape \[3\]; give its sum"),
    ],
)
def test_a_slip_in_step_is_named(name, message):
    with pytest.raises(fleetx.InputError, match=message):
        run(name)


class Misspelt(toy_module.Weighted):
    best_metric = "target"


def test_a_misspelt_best_metric_costs_no_step(monkeypatch):
    settings = "Engine={max_steps: 4, eval_freq: 3}"
    with pytest.raises(fleetx.InputError, match=r"target, is not among .*: loss, targets"):
        run("Misspelt", settings)
    assert saved_steps() == [3]
    monkeypatch.setattr(Misspelt, "best_metric", "targets")
    run("Misspelt", settings)
    assert (column("step"), column("step", "out", "eval")) == ([1, 2, 3, 4], [3, 4])


class TakesItsPart(toy_module.Weighted):
    def build_data(self, split):
        rows = range(10)[self.config.data.part(split, 10)]
        return type("Part", (toy_module.Rows,), {"__len__": lambda _: len(rows)})()


class IgnoresTheSplit(toy_module.Weighted):
    pass


def test_validating_on_all_rows_in_spite_of_a_split_is_refused(logged):
    keys = "Data={Train: {dataset: {split: [8, 2, 0]}}, Eval: }", "Engine.eval_freq=9"
    with pytest.raises(fleetx.InputError, match=r"in spite of dataset\.split"):
        run("IgnoresTheSplit", *keys)
    run("TakesItsPart", *keys)
    assert "eval data   2 samples" in logged.text
