"""The fused divergence and its reference, against PyTorch in float64."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops import divergence, loss
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from tests.distillation import their_terms
from tests.helpers import relative_error
from tests.peers import stored_as

ROWS = 23
CASES = {
    "plain": {},
    "warm": {"temperature": 2.5, "weight": 0.3},
    "capped": {"caps": (3.0, 5.0), "temperature": 0.7, "weight": 0.5},
    "fewer tokens": {"shared": 1030, "weight": 0.2},
    "whole vocabulary": {"size": 49152, "shared": 49152},
}


def inputs(size):
    """Each table has rows of padding, which must not count."""
    draw = np.random.default_rng(0).standard_normal
    shapes = (ROWS, 8), (size + 9, 8), (ROWS, 32), (size + 9, 32)
    labels = np.linspace(-1, size - 1, ROWS).astype(int)
    return [(draw(x) * (8 / x[1]) ** 0.25).astype(np.float32) for x in shapes], labels


def ours(reverse, size=1100, shared=1100, caps=(None, None), temperature=1, weight=0, packed=None):
    arrays, labels = inputs(size)
    hidden, table = (paddle.to_tensor(x, stop_gradient=False) for x in arrays[:2])
    states, its_table = map(paddle.to_tensor, arrays[2:])
    if packed:
        (its_table := PackedWeight(packed, *arrays[3].shape, False)).write(arrays[3])
    student = ops.Head(hidden, table, ops.VocabularyPart(size, cap=caps[0]))
    teacher = ops.Head(states, its_table, ops.VocabularyPart(shared, cap=caps[1]))
    weights, how = weight * (np.arange(ROWS) % 3 > 0), ops.Divergence(temperature, reverse)
    sums = ops.head_divergence(student, teacher, labels, weights, how)
    (sums.loss * 0.5).backward()
    return [x.numpy() for x in (*sums, hidden.grad, table.grad)]


def theirs(reverse, size=1100, shared=1100, caps=(None,) * 2, temperature=1, weight=0, packed=None):
    arrays, labels = inputs(size)
    arrays[3] = stored_as(arrays[3], packed) if packed else arrays[3]
    hidden, table, states, its_table = (torch.tensor(x).double().requires_grad_() for x in arrays)
    both = hidden @ table[:size].T, states @ its_table[:shared].T
    both = [(cap * (x / cap).tanh() if cap else x)[1:] for x, cap in zip(both, caps, strict=True)]
    kl, cross_entropy = their_terms(*both, torch.tensor(labels[1:]), temperature, reverse)
    weights = torch.tensor(weight * (np.arange(1, ROWS) % 3 > 0))
    total = ((1 - weights) * kl + weights * cross_entropy).sum()
    (total * 0.5).backward()
    results = total, kl.sum(), cross_entropy.sum(), hidden.grad, table.grad
    return [x.detach().numpy() for x in results]


def worst_error(reverse, **options):
    return max(map(relative_error, ours(reverse, **options), theirs(reverse, **options)))


@pytest.fixture(autouse=True)
def in_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 12_000)


@pytest.mark.parametrize("uses_kernels", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_terms_and_gradients_are_pytorchs(case, reverse, uses_kernels, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 12 * CASES[case].get("size", 1000))
    if not uses_kernels:
        monkeypatch.setattr(divergence, "takes_kernels", lambda *_: False)
    print("error:", error := worst_error(reverse, **CASES[case]))
    assert error < 1e-5


@pytest.mark.parametrize("weight_type", ["bfloat16", "int8", "int4"])
def test_a_teachers_table_may_be_packed(weight_type):
    assert worst_error(False, packed=weight_type, shared=1030) < 1e-5


def test_in_bfloat16_only_the_matmuls_round():
    with bfloat16.switched(True):
        assert 1e-4 < worst_error(True, **CASES["warm"]) < 2e-2


def test_any_number_of_threads_gives_the_same_bits():
    results = []
    try:
        for threads in (1, 3):
            native.call("set_threads", threads)
            results.append([x.tobytes() for x in ours(True, **CASES["capped"])])
    finally:
        native.call("set_threads", native.thread_count())
    assert results[0] == results[1]
