"""Attention for which a GPU has no fused op, against the CPU's kernels."""

import numpy as np
import paddle
import pytest

from fleetx import ops
from fleetx.ops import stock_attention
from fleetx.ops.runtime import randomness
from tests.helpers import relative_error
from tests.ops.test_attention import differentiated, noise

SINKS = np.array([-1, 0, 2, 1], np.float32)
TREE = ops.Tree(np.array([0, 19, 30, 37]), np.array([-1, 0, 0]))
FORMS = {
    "rows": lambda qkv: ops.causal_attention(qkv, None),
    "window": lambda qkv: ops.causal_attention(qkv, None, window=11),
    "sinks": lambda qkv, sinks: ops.causal_attention(qkv, None, window=3, sinks=sinks),
    "packed": lambda qkv: ops.packed_attention(qkv, np.array([0, 1, 20, 37]), lambda _: None, True),
    "tree": lambda qkv: ops.tree_attention(qkv, TREE, True),
}


@pytest.fixture
def scores(device, monkeypatch):
    """The numbers of queries and keys of each product, with blocks of 8 queries."""
    seen, attend = [], stock_attention.biased_attention

    def watched(queries, key, *others):
        seen.append((queries.shape[3], key.shape[2]))
        return attend(queries, key, *others)

    monkeypatch.setattr(stock_attention, "QUERY_BLOCK", 8)
    monkeypatch.setattr(stock_attention, "biased_attention", watched)
    return seen


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("form", FORMS)
def test_heads_of_512_go_a_block_of_queries_at_a_time(device, scores, form, dtype, tolerance):
    def attend(qkv, *sinks):
        qkv = qkv if qkv.place.is_cpu_place() else qkv.astype(dtype)
        return FORMS[form](qkv, *sinks).astype("float32")

    arrays = [noise(2 if form == "rows" else 1, 37, 2, 4, 512), *[SINKS] * (form == "sinks")]
    found = differentiated(attend, arrays)
    assert not device.fused_ops.calls
    assert max(queries for queries, _ in scores) == 8
    assert form != "window" or max(keys for _, keys in scores) == 8 + 10
    paddle.device.set_device("cpu")
    for ours, expected in zip(found, differentiated(attend, arrays), strict=True):
        assert relative_error(ours, expected) < tolerance


@pytest.mark.usefixtures("scores")
def test_backward_drops_what_forward_dropped():
    """With equal scores and one-hot values, the result shows the weights."""
    qkv = np.zeros((1, 32, 1, 3, 512), np.float32)
    qkv[0, :, 0, 2, :32] = np.eye(32)
    with randomness.at(randomness.Place(1, 0)):
        mask = ops.DropoutMask(0.5, "layer", np.zeros(1, int))
    result, gradient = differentiated(lambda x: ops.causal_attention(x, mask, window=8), [qkv])
    weights, d_result = result.reshape(32, 512)[:, :32], noise(32 * 512).reshape(32, 512)
    assert 0.35 < (weights[8:] > 0.1).sum() / (24 * 8) < 0.65
    assert not np.allclose(weights[16:24, 8:24], weights[24:, 16:])
    assert relative_error(gradient[0, :, 0, 2], weights.T @ d_result) < 1e-5
