"""The optimizer op and its reference, against PyTorch and against formulas."""

import ml_dtypes
import numpy as np
import paddle
import pytest
import torch

from fleetx.ops import optimizer
from fleetx.ops.optimizer import Hyperparameters, Rule, Scalars, Slot

pytestmark = pytest.mark.usefixtures("both_paths")

SHAPES = [(1,), (7, 5), (16385,), (3, 2, 33)]
rng = np.random.default_rng(0)


def make_slots(weights, rule, copy=None):
    return [
        Slot(
            paddle.to_tensor(weight, "float32"),
            [paddle.zeros(np.shape(weight)) for _ in rule.state_names],
            decays=np.ndim(weight) > 1,
            copy=paddle.zeros(np.shape(weight), copy) if copy else None,
        )
        for weight in weights
    ]


def take_step(slots, gradients, h, updates, divisor=1.0, replicas=1):
    gradients = [paddle.to_tensor(gradient) for gradient in gradients]
    squares = optimizer.sum_squares(gradients, replicas)
    scalars = Scalars(squares, paddle.full([1], divisor, "float64"), updates)
    optimizer.step(slots, gradients, h, scalars, replicas)
    return squares.item() ** 0.5 / divisor


def counter(start=0):
    return paddle.to_tensor([start], "int64")


def test_first_adamw_step():
    slots = make_slots([[[1.0]]], Rule.ADAMW)
    take_step(slots, [[[1.0]]], Hyperparameters(Rule.ADAMW, 0.1, weight_decay=0.5), counter())
    assert slots[0].weight.item() == pytest.approx(0.85)


@pytest.mark.parametrize("rule", list(Rule))
def test_matches_pytorch_with_unscaling_clipping_and_replicas(rule):
    weights = [rng.standard_normal(shape).astype(np.float32) for shape in SHAPES]
    slots, updates = make_slots(weights, rule), counter()
    h = Hyperparameters(rule, 0.01, 0.8, 0.99, 1e-4, weight_decay=0.3, clip_norm=150.0)
    theirs = [torch.tensor(weight, dtype=torch.float64) for weight in weights]
    groups = [{"params": [w], "weight_decay": 0.3 * (w.ndim > 1)} for w in theirs]
    if rule in (Rule.ADAMW, Rule.ADAM):
        kind = torch.optim.AdamW if rule == Rule.ADAMW else torch.optim.Adam
        peer = kind(groups, 0.01, (0.8, 0.99), 1e-4)
    else:
        peer = torch.optim.SGD(theirs, 0.01, momentum=0.8 * (rule == Rule.MOMENTUM))

    for size in (0.1, 3.0, 0.5, 2.0):  # below the clip norm and above it
        parts = [(size * rng.standard_normal((3, *shape))).astype(np.float32) for shape in SHAPES]
        norm = take_step(slots, [part * 64 for part in parts], h, updates, 64.0, replicas=3)
        for weight, part in zip(theirs, parts, strict=True):
            weight.grad = torch.tensor(part).double().sum(0)
            if rule in (Rule.SGD, Rule.MOMENTUM) and weight.ndim > 1:
                weight *= 1 - 0.01 * 0.3  # our SGD decays apart from the gradient
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, 150.0).item(), 1e-6)
        peer.step()
    assert updates.item() == 4
    for slot, weight in zip(slots, theirs, strict=True):
        np.testing.assert_allclose(slot.weight.numpy(), weight, atol=2e-6)


def test_a_thousand_steps_stay_with_the_float64_formula():
    weight, mean, variance = np.ones((1, 8)), 0.0, 0.0
    slots, updates = make_slots([weight], Rule.ADAMW), counter()
    h = Hyperparameters(Rule.ADAMW, 1e-3, 0.9, 0.999, weight_decay=0.1)
    for t in range(1, 1001):
        gradient = (rng.standard_normal((1, 8)) + 0.3).astype(np.float32)
        take_step(slots, [gradient], h, updates)
        mean = 0.9 * mean + 0.1 * gradient.astype(float)
        variance = 0.999 * variance + 0.001 * gradient.astype(float) ** 2
        direction = mean / (1 - 0.9**t) / (np.sqrt(variance / (1 - 0.999**t)) + 1e-8)
        weight = weight * (1 - 1e-4) - 1e-3 * direction
    np.testing.assert_allclose(slots[0].weight.numpy(), weight, atol=2e-6)


def test_steps_are_counted_in_64_bits():
    slots, updates = make_slots([[0.0]], Rule.ADAMW), counter(2**32)
    take_step(slots, [[1.0]], Hyperparameters(Rule.ADAMW, 1.0, 0.9, 0.96), updates)
    assert updates.item() == 2**32 + 1
    assert slots[0].weight.item() == pytest.approx(-0.1 / 0.04**0.5)  # no bias correction is left


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_changes_nothing(bad):
    slots, updates = make_slots([[1.0, 2.0], [3.0]], Rule.ADAMW), counter(5)
    take_step(slots, [[1.0, 1.0], [bad]], Hyperparameters(Rule.ADAMW, 0.1, clip_norm=1), updates)
    assert [slot.weight.tolist() for slot in slots] == [[1, 2], [3]]
    assert not any(state.numpy().any() for slot in slots for state in slot.state)
    assert updates.item() == 5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_gradient_is_read_exactly(dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    values = bits.view(dtype).astype(np.float32)
    usable = (np.abs(values) < 1e15) & ((np.abs(values) > 1e-30) | (values == 0))
    stored = bits[usable] if dtype is ml_dtypes.bfloat16 else bits[usable].view(dtype)
    slots = make_slots([np.zeros(usable.sum())], Rule.SGD)
    take_step(slots, [stored], Hyperparameters(Rule.SGD, 1.0), counter())
    assert np.array_equal(slots[0].weight.numpy(), -values[usable])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_copy_is_the_master_rounded_to_nearest(dtype):
    exact = np.arange(0x7C00, dtype=np.uint16).view(dtype).astype(np.float32)
    exact = exact[exact > 1e-30]
    ties = (exact[:-1] + exact[1:]) / 2
    masters = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    masters = np.concatenate([masters, -masters, [0, 65519.9, 65520, 1e9]]).astype(np.float32)
    slots = make_slots([masters], Rule.SGD, copy=np.dtype(dtype).name)
    take_step(slots, [np.zeros_like(masters)], Hyperparameters(Rule.SGD, 1.0), counter())
    with np.errstate(over="ignore"):
        expected = masters.astype(dtype).view(np.uint16)
    assert np.array_equal(slots[0].copy.numpy().view(np.uint16), expected)


def test_plain_sgd_holds_no_state():
    assert Rule.SGD.state_names == ()


def test_the_op_refuses_tensors_that_do_not_fit(monkeypatch):
    monkeypatch.setenv("FLEETX_KERNELS", "on")
    with pytest.raises(Exception, match="expected 3 values and got 2"):
        slots = make_slots([[1.0, 2.0]], Rule.SGD)
        take_step(slots, [[1.0, 2.0, 3.0]], Hyperparameters(Rule.SGD, 1.0), counter())
