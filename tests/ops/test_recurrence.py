"""The CPU's kernels for the gated delta rule and the gated convolution."""

from functools import partial
from itertools import pairwise

import ml_dtypes
import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import recurrence
from fleetx import ops
from fleetx.ops.runtime import bfloat16, native, replay
from tests.helpers import relative_error
from tests.ops.recurrent_references import reference_gated_convolution, reference_gated_delta_rule

pytestmark = pytest.mark.usefixtures("kernels")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def checked(y):
    """The tensor. In bfloat16 it comes with its rounded copy."""
    if not bfloat16.is_on():
        return y
    assert np.array_equal(y.rounded.numpy().view(ml_dtypes.bfloat16), rounded(y.tensor.numpy()))
    return y.tensor


class Delta:
    """Like `Convolution`, it takes its inputs and its weights in one row of arguments."""

    def __init__(self, heads=2, group=2, key=11, value=35, taps=4):
        channels, values = heads * (2 * key + group * value), heads * group
        self.widths = [(heads, 2 * (key + group * value)), (heads, 2 * group)]
        a_log = np.linspace(-5, 1, values, dtype=np.float32)
        self.weights = [noise(taps * channels) / 2, a_log, noise(values), noise(value)]
        self.state_shapes = [(taps - 1, channels), (values, key, value)]

    @staticmethod
    def op(tree, qkvz, ba, *weights, form=ops.gated_delta_rule):
        return checked(form(qkvz, ba, ops.DeltaWeights(*weights), 1e-2, tree))

    def reference(self, *arguments):
        return self.op(*arguments, form=reference_gated_delta_rule)

    @staticmethod
    def carried(stores, carry, qkvz, ba, *weights):
        return ops.carried_delta_rule(qkvz, ba, ops.DeltaWeights(*weights), 1e-2, stores, carry)


class Convolution:
    def __init__(self, channels=261, taps=3, has_bias=True):
        self.widths, self.state_shapes = [(3, channels)], [(taps - 1, channels)]
        self.weights = [noise(taps * channels), noise(channels)][: 1 + has_bias]

    @staticmethod
    def op(tree, x, weight, bias=None):
        return checked(ops.gated_convolution(x, weight, bias, tree))

    @staticmethod
    def reference(tree, x, weight, bias=None):
        return reference_gated_convolution(x, weight, bias, tree)

    @staticmethod
    def carried(stores, carry, x, weight, bias=None):
        return ops.carried_convolution(x, weight, bias, stores[0], carry)


MIXERS = {
    "delta": Delta(),
    "convolution": Convolution(),
    "delta with other sizes": Delta(heads=3, group=1, key=32, value=16, taps=2),
    "convolution with other sizes": Convolution(channels=5, taps=6, has_bias=False),
}
both = pytest.mark.parametrize("mixer", [*MIXERS.values()][:2], ids=[*MIXERS][:2])
every = pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)


def tree_of(lengths, parents):
    return ops.Tree(np.cumsum([0, *lengths]), np.array(parents))


# The first trunk has two stretches, and some segments are shorter than the convolution.
TREE = tree_of([200, 1, 1, 26, 2, 24, 3, 1, 2, 1, 9], [-1, 0, 1, 2, 1, 0, 0, -1, -1, 8, 8])


def inputs_of(mixer, *leading):
    """bfloat16 holds them exactly, so rounding them must change nothing."""
    return [rounded(noise(*leading, *width)) for width in mixer.widths]


def differentiated(function, arrays, dtype="float32", dy=None):
    tensors = [paddle.to_tensor(x, dtype, stop_gradient=False) for x in arrays]
    y = function(*tensors)
    y.backward(paddle.to_tensor(noise(*y.shape) if dy is None else dy, dtype))
    return [y.numpy(), *(x.grad.numpy() for x in tensors)]


@every
@pytest.mark.parametrize("tree", [None, TREE], ids=["rows", "tree"])
def test_results_and_gradients_are_those_of_the_reference(mixer, tree):
    arrays = [*inputs_of(mixer, *((1, tree.size) if tree else (3, 50))), *mixer.weights]
    expected = differentiated(partial(mixer.reference, tree), arrays, "float64")
    for rounds in (False, True):
        with bfloat16.switched(rounds):
            found = differentiated(partial(mixer.op, tree), arrays)
        for ours, wanted in zip(found, expected, strict=True):
            assert relative_error(ours, wanted) < 1e-5


def test_a_long_sequence_matches_float64_under_any_decay():
    assert recurrence.errors(8192, 16).max() < 1e-5


@st.composite
def trees(draw):
    lengths = draw(
        st.lists(st.sampled_from([1, 2, 3, 23, 24, 25, 70, 192, 200]), min_size=1, max_size=7)
    )
    parents, line = [], [-1]
    for segment in range(len(lengths)):
        del line[draw(st.integers(1, len(line))) :]
        parents.append(line[-1])
        line.append(segment)
    return tree_of(lengths, parents)


@both
@settings(max_examples=25)
@given(tree=trees())
def test_each_sequence_of_a_tree_gets_what_it_gets_alone(mixer, tree):
    inputs, paths = inputs_of(mixer, 1, tree.size), tree.paths(None)
    y, *gradients = differentiated(partial(mixer.op, tree), [*inputs, *mixer.weights])
    dy, sums = noise(*y.shape), [np.zeros(x.shape) for x in gradients]
    for own, (start, stop) in zip(paths.own_starts, pairwise(paths.starts), strict=False):
        tokens = paths.tokens[start:stop]
        arrays = [*(x[:, tokens] for x in inputs), *mixer.weights]
        own_dy = dy[:, tokens] * (tokens >= own)[:, None]  # a shared token counts once
        alone, *parts = differentiated(partial(mixer.op, None), arrays, dy=own_dy)
        assert np.abs(y[:, tokens] - alone).max() < 1e-5 * np.abs(alone).max()
        for n, (total, part) in enumerate(zip(sums, parts, strict=True)):
            total[np.s_[:, tokens] if n < len(inputs) else ...] += part
    for found, wanted in zip(gradients, sums, strict=True):
        assert relative_error(found, wanted) < 1e-5 or np.abs(found - wanted).max() < 1e-6


@both
@settings(max_examples=10)
@given(lengths=st.lists(st.integers(1, 220), min_size=2, max_size=5), spoiled=st.integers(0, 4))
def test_a_packed_example_has_its_own_bits_even_beside_a_nan(mixer, lengths, spoiled):
    tree = tree_of(lengths, [-1] * len(lengths))
    inputs, examples = inputs_of(mixer, 1, tree.size), [*pairwise(tree.starts)]
    start, stop = examples.pop(spoiled % len(lengths))
    for x in inputs:
        x[:, start:stop] = np.nan
    packed = differentiated(partial(mixer.op, tree), [*inputs, *mixer.weights])[: len(inputs) + 1]
    assert np.isnan(packed[0][:, start:stop]).all()
    for start, stop in examples:
        arrays = [*(x[:, start:stop] for x in inputs), *mixer.weights]
        dy = noise(*packed[0].shape)[:, start:stop]
        alone = differentiated(partial(mixer.op, None), arrays, dy=dy)
        for found, wanted in zip(packed, alone, strict=False):
            assert np.array_equal(found[:, start:stop], wanted)


def empty_stores(mixer, slots=4):
    return [paddle.full([slots, *shape], np.nan) for shape in mixer.state_shapes]


def carry_of(lengths, sources, targets):
    return ops.Carry(np.cumsum([0, *lengths]), np.array(sources), np.array(targets))


def carried(mixer, stores, carry, inputs):
    tensors = map(paddle.to_tensor, [*inputs, *mixer.weights])
    return checked(mixer.carried(stores, carry, *tensors)).numpy()


@every
def test_carried_states_branch_and_are_overwritten_in_order(mixer, monkeypatch):
    lengths, parents = [30, 1, 2, 5, 1, 3], [-1, 0, 1, 0, -1, 4]
    carry = carry_of(lengths, [-1, 2, 0, 2, -1, 2], [2, 0, 0, 1, 2, 2])
    inputs, stores = inputs_of(mixer, 1, 42), empty_stores(mixer)
    tensors = [paddle.to_tensor(x, "float64") for x in (*inputs, *mixer.weights)]
    expected = mixer.reference(tree_of(lengths, parents), *tensors).numpy()
    for rounds in (False, True):
        with bfloat16.switched(rounds):
            assert relative_error(carried(mixer, stores, carry, inputs), expected) < 2e-6

    monkeypatch.setenv("FLEETX_KERNELS", "off")
    plain_stores = empty_stores(mixer)
    assert relative_error(carried(mixer, plain_stores, carry, inputs), expected) < 2e-6
    for store, plain in zip(stores, plain_stores, strict=True):
        assert relative_error(store[:3], plain[:3]) < 2e-6 and store[3].isnan().all()


@every
@pytest.mark.parametrize("cuts", [range(1, 60), [1, 3, 27, 59], [48]])
def test_a_sequence_has_the_same_bits_wherever_it_is_cut(mixer, cuts):
    def bits(borders):
        inputs, stores, results = inputs_of(mixer, 1, 60), empty_stores(mixer, 1), []
        for start, stop in pairwise(borders):
            carry = carry_of([stop - start], [0 if start else -1], [0])
            results.append(carried(mixer, stores, carry, [x[:, start:stop] for x in inputs]))
        return [x.tobytes() for x in (np.concatenate(results, 1), *(s.numpy() for s in stores))]

    assert bits([0, *cuts, 60]) == bits([0, 60])


@both
def test_replayed_steps_follow_their_carry(mixer):
    x, *others = (paddle.to_tensor(x) for x in (*inputs_of(mixer, 2, 1), *mixer.weights))
    stores, direct_stores = empty_stores(mixer), empty_stores(mixer)
    slots = [([-1, -1], [0, 1]), ([1, 0], [2, 0]), ([2, 2], [3, 2])]
    carries = [carry_of([1, 1], *pair) for pair in slots]
    passes = []

    def step(x):
        passes.append(x)
        return mixer.carried(stores, carries[0], x, *others)

    replayed = ops.Replay(step, [*stores, *others])
    for n, carry in enumerate(carries):
        expected = mixer.carried(direct_stores, carry, x + n, *others)
        assert np.array_equal(replayed(x + n, *carry), expected)
    assert len(passes) == 1


@both
def test_the_number_of_threads_changes_no_bit(mixer):
    def bits(threads):
        native.call("set_threads", threads)
        results = differentiated(partial(mixer.op, None), [*inputs, *mixer.weights])
        carry = carry_of([300, 590, 10], [-1, 0, 0], [0, 1, 2])
        results.append(carried(mixer, empty_stores(mixer), carry, inputs))
        return [x.tobytes() for x in results]

    inputs = inputs_of(mixer, 3, 300)
    try:
        assert bits(1) == bits(3)
    finally:
        native.call("set_threads", native.thread_count())


@both
def test_training_can_be_replayed(mixer):
    x, *others = arrays = [*inputs_of(mixer, 1, 200), *mixer.weights]
    weights, passes = [paddle.to_tensor(w, stop_gradient=False) for w in others], []
    layer = ops.TrainingReplay(lambda x: passes.append(x) or mixer.op(None, x, *weights), weights)
    for n in range(replay.WARM_UP_PASSES + 3):
        for weight in weights:
            weight.clear_gradient(False)
        found = [*differentiated(layer, [x + n]), *(weight.grad.numpy() for weight in weights)]
    expected = differentiated(partial(mixer.op, None), [x + n, *arrays[1:]])
    assert all(map(np.array_equal, found, expected)) and len(passes) == replay.WARM_UP_PASSES + 1


@both
def test_what_would_mislead_a_kernel_is_refused(mixer):
    inputs = inputs_of(mixer, 1, 5)
    tensors = [*map(paddle.to_tensor, [*inputs, *mixer.weights])]
    with pytest.raises(ValueError, match="does not fit 1 x 5"):
        mixer.op(TREE, *tensors)
    for n in range(1, len(tensors)):
        with pytest.raises(ValueError, match="shape"):
            mixer.op(None, *tensors[:n], tensors[n][..., 1:], *tensors[n + 1 :])
    with pytest.raises(ValueError, match="outside the cache"):
        carried(mixer, empty_stores(mixer), carry_of([5], [4], [0]), inputs)
    with pytest.raises(ValueError, match="shape"):
        carried(mixer, [s[..., 1:] for s in empty_stores(mixer)], carry_of([5], [0], [0]), inputs)
