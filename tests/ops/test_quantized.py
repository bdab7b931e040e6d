"""The quantizer against its reference, the gguf package and a search over all scales."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from fleetx.common import quantized
from fleetx.common.quantized import dequantize, quantize, rounded

Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0


def weights(outputs, inputs):
    """With heavy tails, as a model's have."""
    return np.random.default_rng(0).standard_t(5, (outputs, inputs)).astype(np.float32) / 20


def awkward_weights():
    """Scales from 0 to beyond float16, ties, and values that are not finite."""
    values = weights(301, 96) * np.logspace(-12, 8, 301, dtype=np.float32)[:, None]
    values[0], values[1], values[2], values[3] = 0, 1, [1, -1] * 48, np.arange(96) % 32 / 2 - 8
    values[4, 5], values[5, 40], values[6, 0] = np.nan, np.inf, -np.inf
    return values


def test_the_compiled_quantizer_gives_the_bytes_of_its_reference(monkeypatch):
    assert quantized._library()
    values = np.concatenate([awkward_weights(), weights(3000, 96)])
    found = quantize(values, "int4")
    monkeypatch.setenv("FLEETX_KERNELS", "off")
    np.testing.assert_array_equal(found, quantize(values, "int4"))


@pytest.mark.parametrize("weight_type", ["int8", "int4"])
def test_a_row_has_the_same_bytes_however_it_is_given(weight_type, monkeypatch):
    values = weights(60, 70).astype(ml_dtypes.bfloat16)
    alone = [quantize(row.astype(np.float32), weight_type) for row in values]
    monkeypatch.setattr(quantized, "thread_count", lambda: 3)
    monkeypatch.setattr(quantized, "_VALUES_PER_TASK", 500)
    for given in (values, np.asfortranarray(values), np.pad(values, [(0, 0), (0, 26)])):
        np.testing.assert_array_equal(quantize(given, weight_type), alone)
    assert rounded(values.reshape(3, 20, 70), weight_type).shape == (3, 20, 70)


def test_the_formats_are_those_of_gguf():
    values = weights(40, 96)
    np.testing.assert_array_equal(quantize(values, "int8"), gguf.quants.quantize(values, Q8_0))
    for weight_type, theirs in [("int8", Q8_0), ("int4", Q4_0)]:
        blocks = gguf.quants.quantize(values, theirs)
        expected = gguf.quants.dequantize(blocks, theirs)
        np.testing.assert_array_equal(dequantize(blocks, weight_type), expected)
        np.testing.assert_array_equal(rounded(expected, weight_type), expected)


def test_the_scales_are_nearly_the_best_of_all():
    values = weights(300, 32)

    def errors(found):
        return (values**2 * (found - values) ** 2).sum(-1)

    scales = np.abs(values).max(1, keepdims=True) / np.linspace(-12, 12, 200)[:, None, None]
    least = errors(np.rint(values / scales).clip(-8, 7) * scales).min(0).sum()
    plain = gguf.quants.dequantize(gguf.quants.quantize(values, Q4_0), Q4_0)
    assert errors(rounded(values, "int4")).sum() < 1.05 * least < 0.9 * errors(plain).sum()
