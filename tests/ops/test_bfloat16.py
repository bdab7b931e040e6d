"""The CPU's ops in bfloat16, against float64 formulas on values that ml_dtypes has rounded."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx import ops
from fleetx.ops import loss
from fleetx.ops.linear import matmul
from fleetx.ops.runtime import bfloat16, native
from fleetx.spec.rope import RopeSpec
from tests.helpers import relative_error
from tests.ops.test_model_ops import differentiate

pytestmark = pytest.mark.usefixtures("kernels")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def rounded(values):
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def tensor(values, is_bfloat16=False):
    values = np.ascontiguousarray(values)
    return paddle.to_tensor(values.astype(ml_dtypes.bfloat16).view("u2") if is_bfloat16 else values)


def in_bfloat16(op):
    def run(*inputs):
        with bfloat16.switched(True):
            return ops.tensor_of(op(*inputs))

    return run


def test_rounding_is_to_the_nearest_and_ties_to_even():
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (high + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    found = in_bfloat16(bfloat16.rounded)(tensor(values)).numpy().view(ml_dtypes.bfloat16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found.astype(np.float64), rounded(values))


@given(
    st.sampled_from([1, 5, 16, 33, 97, 200]),
    st.sampled_from([1, 15, 64, 77, 401, 1030]),
    st.sampled_from([1, 2, 31, 64, 769, 1601]),
    st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_a_matmul_only_rounds_its_factors(rows, cols, depth, flags):
    turns_a, turns_b, a_is_16, b_is_16, adds = flags
    a, b, bias, c = normal(rows, depth), normal(depth, cols), normal(cols), normal(rows, cols)
    factors = tensor(a.T if turns_a else a, a_is_16), tensor(b.T if turns_b else b, b_is_16)
    options = {"transpose_a": turns_a, "transpose_b": turns_b, "accumulate": adds, "rounds": True}
    found = matmul(*factors, tensor(c), (rows, cols, depth), bias=tensor(bias), **options)
    assert relative_error(found, rounded(a) @ rounded(b) + bias + adds * c) < 3e-6


def test_a_linear_layers_gradients_are_such_matmuls():
    x, weight, bias = normal(4100, 131), normal(131, 18), normal(18)  # x is large, and two slabs
    dy = np.random.default_rng(1).standard_normal((4100, 18)).astype(np.float32)
    expected = [
        rounded(x) @ rounded(weight) + bias,
        rounded(dy) @ rounded(weight).T,
        rounded(x).T @ rounded(dy),
        dy.sum(0, np.float64),
    ]
    found = differentiate(in_bfloat16(ops.linear), [x, weight, bias], "float32")
    for actual, wanted in zip(found, expected, strict=True):
        assert relative_error(actual, wanted) < 3e-6


def test_attention_rounds_its_weights_but_not_their_sum():
    qkv = normal(1, 101, 1, 3, 22)
    queries, keys, values = rounded(qkv[0, :, 0]).transpose(1, 0, 2)
    scores = np.where(np.tri(101), queries @ keys.T / 22**0.5, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    expected = rounded(weights) @ values / weights.sum(1, keepdims=True)
    found = in_bfloat16(ops.causal_attention)(tensor(qkv), None)[0].numpy()
    # A weight next to a tie may round the other way.
    assert np.median(np.abs(found - expected)) < 1e-7
    assert relative_error(found, expected) < 1e-4


def mask(rows):
    return ops.DropoutMask(0.2, "layer", np.arange(rows))


ROTATION = ops.Rotation(RopeSpec(8, 100.0).frequencies(), 1.0, 1e-6)
LABELS = np.arange(70) % 50
OPS = {
    "attention": (lambda x: ops.causal_attention(x, mask(2 * 4 * 131)), (2, 131, 2, 4, 22)),
    "window": (lambda x: ops.causal_attention(x, None, window=37), (1, 260, 1, 3, 64)),
    "packed": (
        lambda x: ops.packed_attention(x, np.array([0, 1, 50, 99]), lambda _: None, True),
        (1, 99, 2, 3, 16),
    ),
    "layer norm": (lambda *x: ops.norm(*x, 1e-5), (33, 131), (131,), (131,)),
    "rms norm": (lambda *x: ops.norm(*x, None, 1e-5), (33, 131), (131,)),
    "qk norm": (lambda x, *w: ops.rope(x, None, ROTATION, *w), (2, 9, 2, 4, 8), (8,), (8,)),
    "swiglu": (lambda *x: ops.activate(*x, ops.Activation("silu", True)), (9, 70), (70,)),
    "gelu, linear": (
        lambda *x: ops.activate_linear(*x, ops.Activation("gelu")),
        *[(40, 70), (70,), (70, 9)],
    ),
    "swiglu, linear": (
        lambda *x: ops.activate_linear(*x, ops.Activation("silu", True)),
        *[(40, 70), (70,), (35, 9)],
    ),
    "head": (lambda *x: ops.head_loss(*x, LABELS, ops.VocabularyPart(50)), (70, 6), (56, 6)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_within_rounding_of_its_reference_with_any_number_of_threads(name, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 1500)
    op, *shapes = OPS[name]
    arrays = [normal(*shape) for shape in shapes]
    found = differentiate(in_bfloat16(op), arrays, "float32", 2)
    errors = list(map(relative_error, found, differentiate(op, arrays, "float64", 2)))
    assert 1e-4 < max(errors) < 2**-7, errors
    try:
        native.call("set_threads", 5)
        again = differentiate(in_bfloat16(op), arrays, "float32", 2)
    finally:
        native.call("set_threads", native.thread_count())
    assert all(map(np.array_equal, found, again))


def test_a_row_has_the_same_bits_in_a_batch_of_any_size():
    x, weight, linear = tensor(normal(140, 801)), tensor(normal(801, 99)), in_bfloat16(ops.linear)
    for rows in (1, 17):
        assert np.array_equal(linear(x[:rows], weight), linear(x, weight)[:rows])


def test_a_matmul_takes_the_copy_that_a_kernel_wrote(monkeypatch):
    x, weight = tensor(normal(2, 3, 8)), tensor(normal(8, 5))
    with bfloat16.switched(True):
        normed, _ = ops.norm_and_residual(x, paddle.ones([8]), None, 1e-5)
        expected = ops.linear(normed.tensor, weight).flatten(0, 1)
        monkeypatch.delattr(bfloat16, "rounded")
        assert np.array_equal(ops.linear(normed.reshape([6, 8]), weight), expected)


@paddle.no_grad()
def test_a_result_that_is_changed_in_place_is_rounded_as_it_is_now():
    with bfloat16.switched(True):
        y = ops.norm(tensor(normal(3, 8)), paddle.ones([8]), None, 1e-5)
        ops.linear(y, paddle.eye(8))
        y.scale_(2.0)
        assert np.array_equal(ops.linear(y, paddle.eye(8)), rounded(y.numpy()))
