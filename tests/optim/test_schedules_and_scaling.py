import math

import paddle
import pytest
import torch
import transformers

from fleetx.optim.optimizer import LossScaler
from tests.helpers import column, train

TOY = ["Model.module=tests.toy_module.Weighted", "Engine.max_steps=10"]


def rates(schedule):
    train(*TOY, f"Optimizer.lr={{_inherited_: false, {schedule}}}")
    return column("lr")


def test_cosine():
    found = rates("max_lr: 1, min_lr: 0.2, warmup_rate: 0.25, decay_steps: 8")
    falling = [0.6 + 0.4 * math.cos(math.pi * n / 6) for n in range(1, 7)]
    assert found == pytest.approx([0.5, 1, *falling, 0.2, 0.2])


def test_the_cosine_ends_at_the_last_step_by_default():
    assert rates("max_lr: 1")[-2:] == pytest.approx([0.1225, 0.1], abs=1e-3)


@pytest.mark.parametrize("warmup", [3, 0.3])
def test_linear_matches_transformers(warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    (factor,) = transformers.get_linear_schedule_with_warmup(optimizer, 3, 10).lr_lambdas
    found = rates(f"name: LinearDecayWithWarmup, learning_rate: 0.5, warmup: {warmup}")
    assert found == pytest.approx([0.5 * factor(done) for done in range(10)])


def test_the_scaler_follows_pytorchs(monkeypatch):
    monkeypatch.setattr("fleetx.optim.optimizer.GROWTH_INTERVAL", 3)
    ours, theirs = LossScaler(64.0), torch.amp.GradScaler("cpu", 64.0, growth_interval=3)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0)
    for finite in map(int, "1110110011111110"):
        optimizer.zero_grad()
        theirs.scale(weight.sum() * (1 if finite else math.inf)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(paddle.to_tensor([bool(finite)]))
        assert ours.scale.item() == theirs.get_scale()
        state, ours = ours.state(), LossScaler(1.0)  # as a resume does
        ours.restore(state)


def test_the_scale_stays_at_one_or_above_and_is_fixed_without_float16():
    for scaler in (LossScaler(2.0), LossScaler(None)):
        for _ in range(3):
            scaler.update(paddle.to_tensor([False]))
        assert scaler.scale.item() == 1
