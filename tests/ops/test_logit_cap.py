"""Capped logits in each of the head's ops, against PyTorch."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops import loss
from tests.helpers import relative_error

pytestmark = pytest.mark.usefixtures("both_paths")

TOKENS, CAP = 45, 3.0
PART = ops.VocabularyPart(TOKENS, cap=CAP)
rng = np.random.default_rng(0)
# The rows reach from the cap's linear range to its flat one.
HIDDEN = (rng.standard_normal((70, 6)) * np.geomspace(0.01, 10, 70)[:, None]).astype(np.float32)
TABLE = rng.standard_normal((56, 6), np.float32)
LABELS = rng.integers(-9, TOKENS, 70)


def their_log_probs(hidden, table):
    return (CAP * torch.tanh(hidden @ table[:TOKENS].T / CAP)).log_softmax(1)


@pytest.mark.parametrize("op", ["loss", "log_probs", "frozen log_probs"])
def test_values_and_gradients(op, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 1000)
    ours = [paddle.to_tensor(x, stop_gradient=False) for x in (HIDDEN, TABLE)]
    ours[1].stop_gradient = "frozen" in op
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (HIDDEN, TABLE)]
    weights = -np.ones(70, np.float32) if op == "loss" else np.linspace(-1, 2, 70, dtype=np.float32)
    picked = their_log_probs(*theirs)[range(70), LABELS.clip(0)]
    (expected := picked @ torch.tensor(weights * (LABELS >= 0)).double()).backward()
    if op == "loss":
        found = ops.head_loss(*ours, LABELS, PART)
    else:
        found = (ops.head_log_probs(*ours, LABELS, PART) * paddle.to_tensor(weights)).sum()
    found.backward()
    assert found.item() == pytest.approx(expected.item(), 2e-6)
    for own, other in zip(ours, theirs, strict=True):
        assert own.stop_gradient or relative_error(own.grad, other.grad) < 2e-6


def test_scores():
    labels = LABELS.clip(0)
    found, _ = ops.head_scores(*map(paddle.to_tensor, (HIDDEN, TABLE)), labels, PART)
    expected = their_log_probs(*map(torch.tensor, (HIDDEN, TABLE)))[range(70), labels]
    np.testing.assert_allclose(found, expected, atol=3e-6)


def test_logits_keep_their_precision_at_any_size_and_a_nan_stays():
    sizes = np.geomspace(1e-6, 1e6, 500, dtype=np.float32)
    values = np.concatenate([sizes, -sizes, np.float32([0, np.inf, -np.inf, np.nan])])
    found = ops.head_logits(paddle.to_tensor(values[:, None]), paddle.ones([1, 1]), 30.0)
    np.testing.assert_allclose(found[:, 0], 30 * np.tanh(values.astype(float) / 30), rtol=1e-6)
