"""The ops on quantized weights that do not round their inputs, against PyTorch."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.common.quantized import rounded
from fleetx.ops import frozen
from fleetx.ops.experts import MlpWeights, grouped_mlp
from fleetx.ops.frozen import BlockWeight
from fleetx.ops.linear import matmul
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import native
from tests.helpers import relative_error
from tests.ops.test_frozen import assert_matches_pytorch


def packed(weight_type, outputs, inputs):
    return PackedWeight(weight_type, outputs, inputs, rounds_inputs=False)


def quantized(make, weight_type, outputs, inputs):
    """The weight, and its values as [outputs, inputs]."""
    values = np.random.default_rng(outputs).standard_normal((outputs, inputs), np.float32) / 4
    (weight := make(weight_type, outputs, inputs)).write(values)
    if weight_type == "bfloat16":
        return weight, torch.tensor(values).bfloat16().float()
    return weight, torch.tensor(rounded(values, weight_type))


FORMS = pytest.mark.parametrize(
    ("make", "weight_type"),
    [(packed, "int4"), (packed, "int8"), (BlockWeight, "int4"), (BlockWeight, "int8")],
)


@pytest.mark.parametrize("weight_type", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 5, 7), (3, 70, 45), (139, 147, 531), (20, 1090, 1101)]
)
def test_a_product_has_the_bits_of_the_float_matmul(weight_type, rounds, rows, outputs, inputs):
    weight, values = quantized(packed, weight_type, outputs, inputs)
    factors = weight, paddle.to_tensor(values.T.contiguous().numpy())
    for transposed, (cols, depth) in [(False, (outputs, inputs)), (True, (inputs, outputs))]:
        x, bias = paddle.randn([rows, depth]), paddle.randn([cols])
        how = {"transpose_b": transposed, "bias": bias, "rounds": rounds}
        found, expected = (
            matmul(x, b, native.empty(rows, cols), (rows, cols, depth), **how) for b in factors
        )
        assert found.numpy().tobytes() == expected.numpy().tobytes()


@FORMS
@pytest.mark.parametrize("trained", [{0, 2, 3}, {2, 3}])
def test_lora_linear(make, weight_type, trained):
    weight, values = quantized(make, weight_type, 18, 45)
    assert_matches_pytorch(
        lambda x, *rest: ops.lora_linear(x, weight, *rest, 1.5),
        lambda x, bias, a, b: x @ (values.T + 1.5 * a @ b) + bias,
        [(2, 35, 45), (18,), (45, 5), (5, 18)],
        trained,
    )


@FORMS
def test_experts(make, weight_type):
    (up, up_values), (down, down_values) = (
        quantized(make, weight_type, 38, 40),
        quantized(make, "int8", 40, 19),
    )
    ids, kind = np.array([4, 0, 2, 2, 1]), ops.Activation("silu", gated=True)
    mlps = [MlpWeights(up, None, down, None)] * 2

    def ours(x):
        if make is packed:
            return grouped_mlp(x, ids, np.array([2, 3]), mlps, kind)
        return ops.activate_linear(ops.linear(ops.embedding(x, ids), up), None, down, kind)

    def theirs(x):
        gate, rest = (x[ids] @ up_values.T).chunk(2, -1)
        return torch.nn.functional.silu(gate) * rest @ down_values.T

    assert_matches_pytorch(ours, theirs, [(5, 40)], {0})


@FORMS
def test_the_head(make, weight_type):
    table, values = quantized(make, weight_type, 56, 40)
    labels, part = np.random.default_rng(1).integers(-9, 50, 70), ops.VocabularyPart(50)
    targets = torch.tensor(np.where(labels < 0, -100, labels))

    def losses(x):
        return torch.nn.functional.cross_entropy(x @ values[:50].T, targets, reduction="none")

    for ours, theirs in [
        (lambda x: ops.head_log_probs(x, table, labels, part), lambda x: -losses(x)),
        (lambda x: ops.head_loss(x, table, labels, part), lambda x: losses(x).sum()),
        (lambda x: ops.head_logits(x, table), lambda x: x @ values.T),
    ]:
        assert_matches_pytorch(ours, theirs, [(70, 40)], {0})


@pytest.mark.parametrize("weight_type", ["int8", "int4"])
def test_stock_ops_dequantize_exactly(weight_type, monkeypatch):
    monkeypatch.setattr(frozen, "CHUNK_VALUES", 400)
    weight, values = quantized(BlockWeight, weight_type, 21, 45)
    assert np.array_equal(weight.dequantized(), values)
    ids = np.array([[3, -1], [21, 20]])
    expected = values[ids.clip(0, 20)].numpy() * ((ids >= 0) & (ids < 21))[..., None]
    assert np.array_equal(ops.embedding(weight, ids), expected)
    x = paddle.randn([1, 2, 3, 45])
    by_head = torch.einsum("bthi,hoi->btho", torch.tensor(x.numpy()), values.reshape(3, 7, 45))
    found = ops.per_head_matmul(x, weight, range(2, 6), False)
    assert relative_error(found, by_head[..., 2:6]) < 1e-6
