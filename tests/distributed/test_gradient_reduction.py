"""When each bucket's collective starts, and how buckets divide. tests/parallel/ checks the sums."""

import math

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle.distributed.fleet.utils import recompute

from fleetx import InputError
from fleetx.distributed import buckets
from fleetx.distributed.collectives import Group
from fleetx.distributed.gradient_reduction import GradientReducer
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.store import ParameterStore


class ThreeLayers:
    """A bucket for each layer. `events` has its backward passes and the starts of collectives."""

    def __init__(self, patch):
        patch.setattr(buckets, "bucket_limit", lambda _: 1)
        patch.setattr(Group, "all_reduce", lambda _, x: x)
        patch.setattr(Group, "start_all_reduce", lambda _, x: self._start(x))
        self.layers = paddle.nn.LayerList(paddle.nn.Linear(2, 2, bias_attr=False) for _ in range(3))
        layout = Layout(replicas=Group(0, 2), overlaps_gradients=True)
        self.reducer, self.events = GradientReducer(ParameterStore(self.layers, layout), layout), []

    def _start(self, x):
        buffers = [layer.weight.info.gradient_slot.buffer.own.data_ptr() for layer in self.layers]
        self.events.append(f"sum {buffers.index(x.data_ptr())}")
        return lambda: x

    def step(self, *passes, call=lambda layer, x: layer(x)):
        self.reducer.discard()
        self.reducer.expect(len(passes))
        for numbers in passes:
            x = paddle.ones([1, 2]).requires_grad_()
            for number in numbers:
                x = call(self.layers[number], x)
                x.register_hook(lambda _, number=number: self.events.append(f"back {number}"))
            with self.reducer.backward_of(0):
                x.sum().backward()
        return self.reducer.must_repeat()


@pytest.fixture
def three(monkeypatch):
    return ThreeLayers(monkeypatch)


def test_a_sum_starts_in_the_last_pass_before_earlier_layers_are_reached(three):
    three.step([0, 1, 2], [0, 1, 2])
    assert three.events[:3] == ["back 2", "back 1", "back 0"]
    assert three.events[3:] == ["back 2", "sum 2", "back 1", "sum 1", "back 0", "sum 0"]


def test_an_unused_weight_delays_the_sums_but_keeps_their_order(three):
    three.step([0, 1, 2])
    three.events.clear()
    three.step([0, 2])
    assert three.events == ["back 2", "sum 2", "back 0", "sum 1", "sum 0"]
    assert [bool(gradient.any()) for gradient in three.reducer.reduce()] == [True, False, True]


def test_a_gradient_that_comes_after_its_sum_started_is_refused_after_the_first_step(three):
    three.step([0, 1, 2], call=recompute)
    with pytest.raises(InputError, match=r"near 2\.weight is shared by recomputed parts"):
        three.step([2, 2], call=recompute)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1), st.integers(2, 5))
def test_zero_gives_each_value_to_one_rank_and_equally_many_to_all(shapes, ranks):
    held = {f"{n}.weight": [] for n in range(len(shapes))}
    sizes = set()
    for rank in range(ranks):
        model = paddle.nn.LayerList(paddle.nn.Linear(*shape, bias_attr=False) for shape in shapes)
        for layer, shape in zip(model, shapes, strict=True):
            layer.weight.set_value(paddle.arange(math.prod(shape), dtype="float32").reshape(shape))
        store = ParameterStore(model, Layout(sharding=Group(rank, ranks), zero_stage=1))
        sizes.add(tuple(bucket.own_size for bucket in store.buckets))
        for weight in store.weights:
            held[weight.shard.name] += weight.values.astype("int64").tolist()
    assert len(sizes) == 1
    assert list(held.values()) == [list(range(math.prod(shape))) for shape in shapes]
