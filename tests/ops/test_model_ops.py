"""Each kernel against its reference implementation in float64: the result and every gradient."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops import loss
from fleetx.ops.activation import FUNCTIONS
from fleetx.ops.runtime import native, randomness
from fleetx.ops.stock_attention import reference_attention
from fleetx.spec.rope import RopeSpec
from tests.helpers import relative_error

pytestmark = pytest.mark.usefixtures("kernels")

rng = np.random.default_rng(0)
ROWS_AND_WIDTHS = [(1, 2), (3, 17), (33, 64), (70, 131)]
GELU = ops.Activation("gelu_new")
ACTIVATIONS = [ops.Activation(name, gated) for name in FUNCTIONS for gated in (False, True)]


@pytest.fixture(autouse=True)
def same_values_in_any_order():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def differentiate(op, arrays, dtype, passes=1):
    inputs = [paddle.to_tensor(array, dtype, stop_gradient=False) for array in arrays]
    for _ in range(passes):
        out = op(*inputs)
        upstream = np.random.default_rng(1).standard_normal(out.shape).astype(np.float32)
        (out * paddle.to_tensor(upstream, dtype)).sum().backward()
    return [out.numpy(), *(tensor.grad.numpy() for tensor in inputs)]


def assert_matches_reference(op, *arrays):
    """Float64 tensors take the reference. The second pass adds to the gradients of the first."""
    found, expected = (differentiate(op, arrays, dtype, 2) for dtype in ("float32", "float64"))
    for actual, wanted in zip(found, expected, strict=True):
        assert relative_error(actual, wanted) < 3e-6 or np.abs(actual - wanted).max() < 1e-6


def row_mask(rows, probability=0.3):
    return ops.DropoutMask(probability, "layer", np.arange(rows))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 1, 1),
        (5, 3, 7),
        (6, 16, 64),
        (49, 385, 65),
        (130, 800, 531),
        (777, 33, 18),
        (16, 801, 403),
    ],
)
def test_linear(rows, inputs, outputs):
    x, weight = normal(rows, inputs), normal(inputs, outputs)
    assert_matches_reference(ops.linear, x, weight, normal(outputs))
    assert_matches_reference(ops.linear, x[None], weight)


@pytest.mark.parametrize("chunk_values", [1 << 25, 1000])
def test_head_log_probs(chunk_values, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", chunk_values)
    labels, part = rng.integers(-9, 50, (2, 35)), ops.VocabularyPart(50)
    hidden, table = normal(2, 35, 6), normal(56, 6)
    assert_matches_reference(lambda *x: ops.head_log_probs(*x, labels, part), hidden, table)
    found = ops.head_log_probs(*map(paddle.to_tensor, (hidden, table)), labels, part)
    logits = torch.tensor(hidden @ table[:50].T).flatten(0, 1)
    targets = torch.tensor(np.where(labels < 0, -100, labels)).flatten()
    assert (
        relative_error(-found, torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
        < 1e-6
    )


@pytest.mark.parametrize("rows", [3, 70])
def test_lora_linear(rows):
    weight, bias = normal(33, 18), normal(18)

    def op(x, a, b):
        frozen = (paddle.to_tensor(values, x.dtype) for values in (weight, bias))
        return ops.lora_linear(x, *frozen, a, b, 1.5)

    assert_matches_reference(op, normal(2, rows, 33), normal(33, 5), normal(5, 18))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(threads):
    x, weight, bias = map(paddle.to_tensor, (normal(40, 801), normal(801, 801), normal(801)))
    try:
        native.call("set_threads", threads)
        for op in (lambda x: ops.linear(x, weight, bias), lambda x: ops.head_logits(x, weight)):
            for rows in (1, 16):
                assert np.array_equal(op(x[:rows]), op(x)[:rows])
    finally:
        native.call("set_threads", native.thread_count())


def test_ops_take_views_and_frozen_inputs():
    assert_matches_reference(
        lambda x, w: ops.linear(x.T[1:], w[:, ::2]), normal(9, 5), normal(9, 8)
    )
    x, frozen = paddle.to_tensor(normal(4, 4), stop_gradient=False), paddle.ones([4, 4])
    ops.norm(ops.linear(x, frozen, frozen[0]), frozen[1], frozen[2], 1e-5).sum().backward()
    assert x.grad is not None
    assert frozen.grad is None


@pytest.mark.usefixtures("both_paths")
def test_a_frozen_layer_norm_passes_on_pytorchs_gradient():
    x, weight, bias, upstream = normal(3, 8), normal(8), normal(8), normal(3, 8)
    ours, theirs = paddle.to_tensor(x, stop_gradient=False), torch.tensor(x, requires_grad=True)
    ops.norm(ours, *map(paddle.to_tensor, (weight, bias)), 1e-5).backward(
        paddle.to_tensor(upstream)
    )
    torch.layer_norm(theirs, [8], *map(torch.tensor, (weight, bias))).backward(
        torch.tensor(upstream)
    )
    assert relative_error(ours.grad, theirs.grad) < 1e-6


def test_mismatched_shapes_never_reach_a_kernel():
    with pytest.raises(ValueError, match="shape"):
        ops.linear(paddle.ones([2, 3]), paddle.ones([4, 5]))
    with pytest.raises(ValueError, match="mask for 5 rows"):
        ops.dropout_add(paddle.ones([2, 3]), None, None, row_mask(5))


@pytest.mark.parametrize(("rows", "width"), [(1, 5), *ROWS_AND_WIDTHS[1:]])
@pytest.mark.parametrize("is_rms", [False, True])
def test_norm(rows, width, is_rms):
    def both(x, weight, bias=None):
        return paddle.concat(ops.norm_and_residual(x, weight, bias, 1e-5))

    weights = [normal(width) for _ in range(2 - is_rms)]
    assert_matches_reference(
        lambda x, w, b=None: ops.norm(x, w, b, 0.1), normal(rows, width) + 3, *weights
    )
    assert_matches_reference(both, normal(rows, width), *weights)


@pytest.mark.parametrize(("rows", "width"), [*ROWS_AND_WIDTHS, (1001, 531)])
@pytest.mark.parametrize("kind", [GELU, ops.Activation("silu", gated=True)])
def test_activation_with_the_next_linear_layer(rows, width, kind):
    x, weight = normal(rows, width << kind.gated), normal(width, 19)
    assert_matches_reference(
        lambda *a: ops.activate_linear(*a, kind), x, normal(x.shape[1]), weight
    )
    assert_matches_reference(lambda x, w: ops.activate_linear(x, None, w, kind), x, weight)


@pytest.mark.parametrize(("rows", "width"), ROWS_AND_WIDTHS)
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("kind", ACTIVATIONS, ids=str)
def test_activation(rows, width, scale, kind):
    x = normal(rows, width << kind.gated, scale=scale)
    assert_matches_reference(lambda x, bias: ops.activate(x, bias, kind), x, normal(x.shape[1]))


@pytest.mark.parametrize("shape", [(1, 1, 1, 3, 2), (2, 7, 3, 5, 10), (1, 70, 2, 4, 80)])
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("has_positions", [False, True])
def test_rope(shape, has_norms, has_positions):
    rotation = ops.Rotation(RopeSpec(shape[4]).frequencies(), 1.2, 0.01)
    positions = rng.integers(131072, size=shape[:2]) if has_positions else None
    norms = [normal(shape[4]) for _ in range(2 * has_norms)]
    assert_matches_reference(
        lambda qkv, *w: ops.rope(qkv, positions, rotation, *w), normal(*shape), *norms
    )


@pytest.mark.parametrize(("dim", "size"), [(2, 2), (10, 4), (80, 38), (7, 0)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_on_some_channels(dim, size, interleaved):
    """Against complex numbers. Only the second row is long."""
    (short, long), x = rng.random((2, size // 2), np.float32), normal(2, 5, 2, 4, dim)
    rotation = ops.Rotation(short, 1.2, 0.01, 0.7, interleaved, long, border=9)
    positions, lasts = rng.integers(9, size=(2, 5)), np.array([[8], [9]])
    turns = 1.2 * np.exp(1j * positions[..., None] * np.stack([short, long])[:, None])
    order = np.arange(size).reshape(-1, 2).T if interleaved else np.arange(size).reshape(2, -1)

    def turned(values):
        pairs = (values[..., order[0]] + 1j * values[..., order[1]]) * turns[:, :, None, None]
        result = np.empty_like(values)
        result[..., order[0]], result[..., order[1]] = pairs.real, pairs.imag
        return result

    def first(qkv, *weights):
        return ops.rope(qkv, positions, rotation, *weights, lasts=lasts)

    def last(x):
        return ops.rope_last(x, positions, rotation, lasts)

    expected = np.concatenate([turned(x[..., :size]), 0.7 * x[..., size:]], 4)
    expected[:, :, :, -1] = x[:, :, :, -1]
    np.testing.assert_allclose(first(paddle.to_tensor(x, "float32")), expected, atol=1e-5)
    assert_matches_reference(first, x)
    assert_matches_reference(first, x, normal(dim), normal(dim))
    if size:
        expected = np.concatenate([x[..., :-size], turned(x[..., -size:])], 4)
        np.testing.assert_allclose(last(paddle.to_tensor(x, "float32")), expected, atol=1e-5)
        assert_matches_reference(last, x)
        assert_matches_reference(last, normal(2, 5, dim))


@pytest.mark.parametrize("shape", [(1, 1, 1, 3, 2), (2, 7, 3, 5, 10), (1, 70, 2, 4, 80)])
@pytest.mark.parametrize("average", [None, lambda means: means * 0.5])
def test_norm_across_heads(shape, average):
    weights = (normal(shape[2] * members * shape[4]) for members in (shape[3] - 2, 1))
    assert_matches_reference(
        lambda *x: ops.norm_across_heads(*x, 0.01, average), normal(*shape), *weights
    )


@pytest.mark.parametrize(("rows", "width"), ROWS_AND_WIDTHS)
def test_a_branch_that_ends_with_a_norm(rows, width):
    def block(x, weight, bias=None):
        branch, x = ops.fork(x)
        return ops.add_norm(x, branch.sin(), weight, bias, 0.01)

    assert_matches_reference(block, normal(rows, width), normal(width))
    assert_matches_reference(block, normal(rows, width), normal(width), normal(width))


@pytest.mark.parametrize(("rows", "width"), ROWS_AND_WIDTHS)
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("scale", [1, 0.3])
def test_dropout_add(rows, width, dropout, scale):
    mask, x = row_mask(rows) if dropout else None, normal(rows, width)
    assert_matches_reference(
        lambda *a: ops.dropout_add(*a, mask, scale), x, normal(width), normal(rows, width)
    )
    assert_matches_reference(lambda x: ops.dropout_add(x, None, None, mask, scale), x)
    assert_matches_reference(lambda x: ops.dropout_add(x, None, x, mask, scale), x)


def test_dropout_masks_are_fair_and_independent():
    def kept(layer="a", seed=0, first_sample=0):
        with randomness.at(randomness.Place(seed, first_sample)):
            mask = ops.DropoutMask(0.25, layer, np.arange(400))
        return ops.dropout_add(paddle.ones([400, 500]), None, None, mask).numpy()

    base = kept()
    assert set(np.unique(base)) == {0, np.float32(4 / 3)}
    assert abs((base == 0).mean() - 0.25) < 0.004
    others = [kept(layer="b"), kept(seed=1), np.roll(base, 1, 0), np.roll(base, 1, 1)]
    for other in others:
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.01
    assert np.array_equal(kept(first_sample=100)[:300], base[100:])


@pytest.mark.parametrize(
    ("batch", "length", "heads", "dim"),
    [(1, 1, 1, 1), (2, 7, 3, 5), (1, 48, 2, 16), (2, 49, 1, 64), (1, 201, 2, 80)],
)
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize(("group", "window"), [(1, None), (3, None), (1, 1), (2, 5), (1, 60)])
def test_attention(batch, length, heads, dim, dropout, group, window):
    mask = row_mask(batch * heads * group * length) if dropout else None
    qkv = normal(batch, length, heads, group + 2, dim)
    assert_matches_reference(lambda qkv: ops.causal_attention(qkv, mask, window=window), qkv)


@pytest.mark.parametrize(("group", "window"), [(1, None), (2, None), (2, 4)])
def test_attention_reference_matches_pytorch(group, window):
    qkv = normal(2, 9, 3, group + 2, 8)
    parts = (x.flatten(2, 3).transpose(1, 2) for x in torch.tensor(qkv).split([group, 1, 1], 3))
    visible = torch.ones(9, 9, dtype=bool).tril().triu(1 - (window or 9))
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, visible, enable_gqa=True)
    found = reference_attention(paddle.to_tensor(qkv), None, window).numpy()
    assert relative_error(found, expected.transpose(1, 2).flatten(2)) < 1e-6


def test_embedding():
    ids = np.array([[0, 10, 3, 3], [-2, 11, 3, 99]])
    assert_matches_reference(lambda table: ops.embedding(table, ids), normal(11, 19))
    assert ops.embedding(paddle.ones([11, 2]), ids).numpy()[1, :, 0].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(("rows", "size", "padded"), [(1, 2, 2), (7, 37, 64), (50, 401, 512)])
@pytest.mark.parametrize("chunk_values", [1000, loss.CHUNK_VALUES])
def test_head_loss(rows, size, padded, chunk_values, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", chunk_values)
    labels = rng.integers(size, size=rows)
    labels[1::3] = -100

    def op(hidden, table):
        return ops.head_loss(hidden, table, labels, ops.VocabularyPart(size))

    hidden, table = normal(rows, 24), normal(padded, 24, scale=0.3)
    assert_matches_reference(op, hidden, table)
    logits = torch.tensor(hidden @ table[:size].T)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
    with paddle.no_grad():
        assert op(*map(paddle.to_tensor, (hidden, table))).item() == pytest.approx(
            expected.item(), 1e-5
        )


@pytest.mark.usefixtures("both_paths")
def test_padded_tokens_get_no_probability_and_no_gradient():
    table = paddle.concat([paddle.zeros([5, 4]), paddle.full([3, 4], 50.0)])
    table.stop_gradient = False
    total = ops.head_loss(paddle.ones([1, 4]), table, np.array([2]), ops.VocabularyPart(5))
    total.backward()
    assert total.item() == pytest.approx(np.log(5))
    assert not table.grad.numpy()[5:].any()


@pytest.mark.parametrize("window", [None, 1, 64, 70])
@pytest.mark.parametrize(("group", "dim"), [(1, 2), (3, 64), (20, 22)])
def test_attention_to_the_cache(group, dim, window):
    lengths, table = np.array([1, 17, 64, 65, 200]), rng.permutation(1000).reshape(5, 200)
    arrays = normal(5, 1, 2, group + 2, dim, scale=3), normal(1000, 2, 2, dim)

    def attend(dtype, rows=slice(None)):
        qkv, store = paddle.to_tensor(arrays[0][rows], dtype), paddle.to_tensor(arrays[1], dtype)
        out = ops.cached_attention(qkv, store, ops.Pages(table[rows], lengths[rows]), window)
        return out.numpy(), store.numpy()

    (found, store), (expected, expected_store) = attend("float32"), attend("float64")
    assert relative_error(found, expected) < 3e-6
    np.testing.assert_array_equal(store, expected_store)
    assert attend("float32", slice(3, 4))[0].tobytes() == found[3].tobytes()


def test_results_do_not_depend_on_the_number_of_threads():
    labels, part = rng.integers(90, size=200), ops.VocabularyPart(90)

    def op(x, weight, bias, table):
        x = ops.activate(ops.linear(x, weight), bias, GELU)
        x = ops.norm(x, bias, bias, 1e-5).reshape([2, 100, 2, 6, 40])
        x = ops.rope(x, None, ops.Rotation(RopeSpec(40).frequencies()), bias[:40], bias[40:80])
        return ops.head_loss(ops.causal_attention(x, row_mask(1600)), table, labels, part)

    arrays = normal(200, 500), normal(500, 480, scale=0.1), normal(480), normal(96, 320)
    results = []
    try:
        for threads in (1, 2, 7):
            native.call("set_threads", threads)
            results.append([array.tobytes() for array in differentiate(op, arrays, "float32")])
    finally:
        native.call("set_threads", native.thread_count())
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("lengths", [[1], [3, 1, 1, 60, 7, 6], [49, 48]])
@pytest.mark.parametrize("dropout", [False, True])
def test_packed_attention(lengths, dropout):
    starts, qkv = np.cumsum([0, *lengths]), normal(1, sum(lengths), 2, 3, 5)

    def mask_of(tokens):
        return ops.DropoutMask(0.3, "layer", tokens[:, None], np.c_[:2]) if dropout else None

    assert_matches_reference(lambda qkv: ops.packed_attention(qkv, starts, mask_of, False), qkv)
    together = ops.packed_attention(paddle.to_tensor(qkv), starts, mask_of, False).numpy()
    for own in np.split(np.arange(sum(lengths)), starts[1:-1]):
        alone = reference_attention(paddle.to_tensor(qkv[:, own]), mask_of(own[None]))
        assert relative_error(together[:, own], alone) < 1e-6


@pytest.mark.parametrize(("rows", "width"), [*ROWS_AND_WIDTHS, (5, 600)])
@pytest.mark.parametrize("per_column", [False, True])
def test_fake_quantize(rows, width, per_column):
    x, scale = normal(rows, width), np.abs(normal(width if per_column else 1)) + 0.5
    scale[1:2] = 0
    assert np.array_equal(ops.column_abs_max(paddle.to_tensor(x)), np.abs(x).max(0))

    def op(x, bound=None):
        return ops.fake_quantize(x, paddle.to_tensor(scale, x.dtype), 4, bound)

    assert_matches_reference(op, x)
    assert_matches_reference(op, x, np.float32([0.4]))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("bits", [3, 8])
def test_weights_are_rounded_as_by_paddles_own_layers(bits):
    weight, layers = paddle.to_tensor(normal(9, 20)), paddle.nn.quant.quant_layers
    tops = ops.column_abs_max(weight)
    for scale, theirs in (
        (tops, layers.FakeQuantChannelWiseAbsMax("w", 20, bits, 1, quant_on_weight=True)),
        (tops.max(keepdim=True), layers.FakeQuantAbsMax("w", bits, quant_on_weight=True)),
    ):
        assert relative_error(ops.fake_quantize(weight, scale, bits), theirs(weight)) < 1e-6
