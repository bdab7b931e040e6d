"""The ops that leave out the gradients of frozen weights, against PyTorch."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops import loss
from tests.helpers import relative_error


def assert_matches_pytorch(ours, theirs, shapes, trained):
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(shape, np.float32) for shape in shapes]
    own = [paddle.to_tensor(x, stop_gradient=n not in trained) for n, x in enumerate(values)]
    peer = [torch.tensor(x, requires_grad=n in trained) for n, x in enumerate(values)]
    for _ in range(2):  # the second pass adds to the first one's gradients
        found, expected = ours(*own), theirs(*peer)
        dy = rng.standard_normal(expected.shape, np.float32)
        found.backward(paddle.to_tensor(dy))
        expected.backward(torch.tensor(dy))
    assert relative_error(found, expected.detach()) < 1e-6
    assert {n for n, x in enumerate(own) if x.grad is not None} == trained
    assert max(relative_error(own[n].grad, peer[n].grad) for n in trained) < 1e-5


@pytest.mark.parametrize("trained", [{0, 3, 4}, {3, 4}, {0}, {3}, {4}])
def test_lora_linear(trained):
    assert_matches_pytorch(
        lambda *given: ops.lora_linear(*given, 1.5),
        lambda x, weight, bias, a, b: x @ (weight + 1.5 * a @ b) + bias,
        [(2, 35, 33), (33, 18), (18,), (33, 5), (5, 18)],
        trained,
    )


@pytest.mark.parametrize("chunk_values", [1 << 25, 1000])
def test_log_probs_under_a_frozen_table(chunk_values, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", chunk_values)
    labels = np.random.default_rng(1).integers(-9, 50, 70)
    targets = torch.tensor(np.where(labels < 0, -100, labels))

    def theirs(x, table):
        return -torch.nn.functional.cross_entropy(x @ table[:50].T, targets, reduction="none")

    def ours(x, table):
        return ops.head_log_probs(x, table, labels, ops.VocabularyPart(50))

    assert_matches_pytorch(ours, theirs, [(70, 6), (56, 6)], {0})
