"""The convolution and the delta rule in batched stock ops, against the recurrence in float64."""

from itertools import pairwise

import numpy as np
import paddle
import pytest
from paddle import inference
from paddle.static import InputSpec

from fleetx import ops
from fleetx.ops import convolution, delta_rule
from fleetx.ops.gpu import chunks, recurrence
from tests.helpers import relative_error
from tests.ops.recurrent_references import reference_gated_convolution, reference_gated_delta_rule

KEY_HEADS, GROUP, KEY, VALUE, TAPS = 2, 2, 6, 4, 4
CHANNELS = KEY_HEADS * (2 * KEY + GROUP * VALUE)


def tree_of(lengths, parents=None):
    parents = [-1] * len(lengths) if parents is None else parents
    return ops.Tree(np.cumsum([0, *lengths]), np.array(parents))


TREES = {
    "rows": None,
    "packed": tree_of([3, 135, 1, 1, 9, 1, 2, 1, 1, 6]),
    "branches": tree_of([66, 1, 2, 70, 1, 5, 3, 2, 10], [-1, 0, 1, 1, 0, 0, -1, -1, 7]),
}


def delta_arrays(rows, length, a_log=-3.0):
    heads, random = KEY_HEADS * GROUP, np.random.default_rng(0).normal
    qkvz = random(size=(rows, length, KEY_HEADS, 2 * KEY + 2 * GROUP * VALUE))
    ba, taps = random(size=(rows, length, KEY_HEADS, 2 * GROUP)), random(size=TAPS * CHANNELS)
    return [qkvz, ba, taps, a_log + random(size=heads), random(size=heads), random(size=VALUE)]


def with_weights(op, *more):
    return lambda qkvz, ba, *weights: op(qkvz, ba, ops.DeltaWeights(*weights), 1e-2, *more)


def differentiated(function, arrays, dtype):
    inputs = [paddle.to_tensor(x.astype(dtype), stop_gradient=False) for x in arrays]
    y = function(*inputs)
    y.backward(paddle.to_tensor(np.random.default_rng(1).normal(size=y.shape).astype(dtype)))
    return [y.numpy(), *(x.grad.numpy() for x in inputs)]


def assert_as_in_float64(function, reference, arrays, tolerance=1e-5):
    found = differentiated(function, arrays, "float32")
    for ours, expected in zip(found, differentiated(reference, arrays, "float64"), strict=True):
        assert relative_error(ours, expected) < tolerance


@pytest.mark.parametrize("name", TREES)
def test_the_delta_rule_has_the_results_and_gradients_of_the_recurrence(name, monkeypatch):
    if name == "branches":  # each key head by itself
        monkeypatch.setattr(recurrence, "HEAD_TOKENS", 1)
    forms = delta_rule.stock_gated_delta_rule, reference_gated_delta_rule
    assert_as_in_float64(*(with_weights(op, TREES[name]) for op in forms), delta_arrays(2, 80))


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("name", TREES)
def test_the_convolution_has_those_of_its_reference(name, taps):
    random = np.random.default_rng(0).normal
    assert_as_in_float64(
        lambda *x: convolution.stock_gated_convolution(*x, TREES[name]),
        lambda *x: reference_gated_convolution(*x, TREES[name]),
        [random(size=shape) for shape in ((2, 80, 3, 5), taps * 5, 5)],
    )


@pytest.mark.parametrize("decay", [0.0, 1e-3, 300.0])
def test_a_long_row_of_one_key_stays_exact_also_between_strong_decays(decay):
    length, random = 700, np.random.default_rng(0)
    k = np.full((1, length, 1, 4), 0.5)
    log_decay = -np.where(random.random((1, length, 1)) < 0.2, decay, decay / 1e4)
    arrays = random.normal(size=k.shape), k, random.normal(size=k.shape), log_decay
    arrays += (np.full(log_decay.shape, 0.99),)
    expected, _ = delta_rule.reference_recurrence(*map(paddle.to_tensor, arrays), None)
    found = recurrence.recur_segments(None, *(paddle.to_tensor(x, "float32") for x in arrays))
    assert relative_error(found.numpy(), expected.numpy()) < 1e-5


@pytest.mark.parametrize(
    ("name", "spoilt"), [("packed", range(3, 138)), ("branches", range(148, 160))]
)
def test_a_nan_stays_in_its_example_forward_and_backward(name, spoilt):
    arrays = delta_arrays(1, 160)
    arrays[0][0, spoilt[0]] = arrays[1][0, spoilt[0]] = np.nan
    op = with_weights(delta_rule.stock_gated_delta_rule, TREES[name])
    for found in differentiated(op, arrays, "float32")[:3]:
        assert np.flatnonzero(np.isnan(found).reshape(160, -1).any(1)).tolist() == [*spoilt]


@pytest.mark.parametrize("lengths", [[4096], [1] * 500, [5] * 300, [2000, *[1] * 300, *[9] * 200]])
def test_short_examples_are_not_padded_to_a_chunk(lengths):
    chunking = chunks.Chunking(tree_of(lengths))
    assert chunking.padded_size <= 3.2 * sum(lengths) and len(chunking.batches) <= 3


def test_the_scan_follows_any_forest():
    random = np.random.default_rng(0)
    parents = np.array([max(n - random.geometric(0.6), -1) if n % 40 else -1 for n in range(100)])
    transitions, addends = random.normal(size=(2, 100, 2, 2))
    depths, states = np.full(101, -1), np.zeros((101, 2, 2))
    for n, parent in enumerate(parents):
        depths[n], states[n] = depths[parent] + 1, transitions[n] @ states[parent] + addends[n]
    found = chunks.Scan(parents, depths[:-1])(*map(paddle.to_tensor, (transitions, addends)))
    np.testing.assert_allclose(found, states[:-1], rtol=1e-7)


class Continued(paddle.nn.Layer):
    @paddle.jit.not_to_static
    def forward(self, inputs, state, real):
        y, state = with_weights(ops.dense_delta_rule, state, real)(*inputs)
        return [y, *state]


def as_graph(arrays, shapes):
    free = [[None, None, *x.shape[2:]] if x.ndim > 1 else x.shape for x in arrays]
    specs = [
        [InputSpec(shape, "float32", f"x{n}") for n, shape in enumerate(free)],
        [InputSpec([None, *shape], "float32", f"s{n}") for n, shape in enumerate(shapes)],
        InputSpec([None, None], "int64", "real"),
    ]
    paddle.jit.save(Continued(), "op", input_spec=specs)
    options = inference.Config("op.json", "op.pdiparams")
    options.disable_glog_info()
    predictor = inference.create_predictor(options)
    return lambda inputs, state, real: [x.clone() for x in predictor.run([*inputs, *state, real])]


@pytest.mark.filterwarnings("ignore:no variable in your model")
@pytest.mark.parametrize("is_graph", [False, True])
def test_rows_continue_from_their_states_wherever_they_are_padded(is_graph, monkeypatch):
    monkeypatch.setattr(recurrence, "HEAD_TOKENS", 1)  # a prefill takes each key head by itself
    arrays = [x.astype(np.float32) for x in delta_arrays(3, 212)]
    real = np.ones((3, 212), np.int64)
    real[1, 2:75] = real[2, :30] = real[2, 140:210] = 0
    shapes = (TAPS - 1, CHANNELS), (KEY_HEADS * GROUP, KEY, VALUE)
    run = as_graph(arrays, shapes) if is_graph else Continued()
    state, results = [paddle.zeros([3, *shape]) for shape in shapes] if is_graph else None, []
    for start, stop in pairwise([0, 70, 72, 210, 211, 212]):
        inputs = [paddle.to_tensor(x[:, start:stop] if x.ndim > 1 else x) for x in arrays]
        own = paddle.to_tensor(real[:, start:stop]) if is_graph or start < 210 else None
        y, *state = run(inputs, state, own)
        results.append(y.numpy())
    reference = with_weights(reference_gated_delta_rule, None)
    for row, (found, is_real) in enumerate(zip(np.concatenate(results, 1), real > 0, strict=True)):
        alone = [x[row, is_real][None] if x.ndim > 1 else x for x in arrays]
        expected = reference(*(paddle.to_tensor(x, "float64") for x in alone)).numpy()[0]
        assert relative_error(found[is_real], expected) < 1e-5
