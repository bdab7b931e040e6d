"""Packed weights against the gguf package's rounding, and matmuls in float64."""

import gguf
import numpy as np
import paddle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleetx import ops
from fleetx.common.quantized import quantize
from fleetx.ops.experts import MlpWeights, grouped_mlp, reference_grouped_mlp
from fleetx.ops.packed import PackedWeight
from tests.helpers import relative_error
from tests.peers import q8_0, stored_as

GGUF_TYPES = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}
TYPES = ["bfloat16", "int8", "int4"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def packed(values, weight_type):
    weight = PackedWeight(weight_type, *values.shape, rounds_inputs=weight_type != "bfloat16")
    weight.write(values)
    return weight


@pytest.mark.parametrize("weight_type", TYPES)
@pytest.mark.parametrize("order", "CF")
def test_the_values_are_those_of_the_format(weight_type, order):
    # Halves that must round away from zero, a block of zeros, and subnormal float16 scales.
    values = noise(70, 100) * np.logspace(-6, 3, 70, dtype=np.float32)[:, None]
    values[0, :32], values[1, :32] = np.r_[127, np.arange(-15, 16) + 0.5], 0
    weight = packed(np.asarray(values, order=order), weight_type)
    found = ops.embedding(weight, np.arange(-1, 71)).numpy()
    np.testing.assert_array_equal(found[1:-1], stored_as(values, weight_type))
    assert not found[[0, -1]].any()  # these ids belong to other ranks


@pytest.mark.parametrize("weight_type", TYPES)
@given(st.integers(1, 20), st.integers(1, 140), st.integers(1, 140), st.booleans())
@example(300, 65, 33, True)
def test_a_matmul_is_that_of_the_rounded_values(weight_type, rows, outputs, inputs, has_bias):
    x, values, bias = noise(rows, inputs), noise(outputs, inputs, seed=1), noise(outputs, seed=2)
    weight, given_bias = packed(values, weight_type), paddle.to_tensor(bias) if has_bias else None
    found = ops.linear(paddle.to_tensor(x), weight, given_bias).numpy()
    left = x if weight_type == "bfloat16" else q8_0(x, np.float32)
    expected = left.astype(np.float64) @ stored_as(values, weight_type).T + bias * has_bias
    np.testing.assert_allclose(found, expected, atol=2e-6 * inputs)
    alone = ops.linear(paddle.to_tensor(x[-1:]), weight, given_bias).numpy()
    assert alone.tobytes() == found[-1:].tobytes()


@pytest.mark.parametrize("weight_type", GGUF_TYPES)
def test_any_blocks_of_a_file_are_used_as_they_are(weight_type):
    size = gguf.GGML_QUANT_SIZES[GGUF_TYPES[weight_type]][1]
    blocks = np.random.default_rng(0).integers(256, size=(70, 3, size), dtype=np.uint8)
    blocks[..., :2] = (noise(70, 3, 1) / 100).astype(np.float16).view(np.uint8)
    blocks = blocks.reshape(70, -1)
    values, x = gguf.quants.dequantize(blocks, GGUF_TYPES[weight_type]), noise(5, 96)
    weight = PackedWeight(weight_type, 70, 96)
    weight.write_blocks(blocks[64:], 64)
    weight.write_blocks(blocks[:64])
    np.testing.assert_array_equal(weight.blocks(), blocks)
    np.testing.assert_array_equal(weight.blocks(13, 60), blocks[13:])
    np.testing.assert_array_equal(weight.values(5, 20), values[5:25])
    found = ops.linear(paddle.to_tensor(x), weight).numpy()
    assert relative_error(found, q8_0(x, np.float32).astype(np.float64) @ values.T) < 1e-6


@pytest.mark.parametrize("types", [("int8", "int8"), ("int4", "int4"), ("int4", "int8")])
def test_grouped_experts_have_the_bits_of_single_ones(types):
    def expert(seed):
        up, down = map(packed, [noise(70, 40, seed=seed), noise(40, 35, seed=seed)], types)
        up_bias, down_bias = (paddle.to_tensor(noise(size, seed=seed)) for size in (70, 40))
        return MlpWeights(up, up_bias, down, down_bias)

    ids, sizes = np.r_[3, np.arange(-1, 11), 0, 7], np.array([1, 12, 2])
    given = paddle.to_tensor(noise(11, 40)), ids, sizes, [*map(expert, range(3))]
    kind = ops.Activation("silu", True, None)
    expected = reference_grouped_mlp(*given, kind).numpy()
    np.testing.assert_array_equal(grouped_mlp(*given, kind).numpy(), expected)


def test_the_largest_integers_do_not_saturate():
    signs = np.float32([[1] * 64, [-1] * 64, [1, -1] * 32])
    x = paddle.to_tensor(127 * signs)
    found = ops.linear(x, packed(127 * signs, "int8")).numpy()
    assert relative_error(found, 127 * 127 * signs @ signs.T) == 0
    sevens = PackedWeight("int4", 1, 64)
    sevens.write_blocks(np.uint8([[*np.float16([1]).view(np.uint8), *[0xFF] * 16] * 2]))
    assert ops.linear(x, sevens).numpy().tolist() == [[7 * 127 * 64], [-7 * 127 * 64], [0]]


@pytest.mark.parametrize("weight_type", TYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_the_result(weight_type, bad):
    x, values = noise(3, 40), noise(5, 40)
    x[1, 7] = values[2, 35] = bad
    found = ops.linear(paddle.to_tensor(x), packed(values, weight_type)).numpy()
    assert (np.isfinite(found) == np.outer([1, 0, 1], [1, 1, 0, 1, 1])).all()


def test_sizes_that_do_not_fit_are_refused():
    weight = PackedWeight("int8", 100, 32)
    for shape, first in [((10, 33), 0), ((10, 32), 5), ((40, 32), 64)]:
        with pytest.raises(ValueError, match="do not fit"):
            weight.write(noise(*shape), first)
    with pytest.raises(ValueError, match="do not fit"):
        weight.write_blocks(quantize(noise(10, 32), "int4"))
    with pytest.raises(ValueError, match="expected a tensor of shape"):
        ops.linear(paddle.ones([2, 31]), weight)
