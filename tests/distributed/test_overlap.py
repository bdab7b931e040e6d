import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from fleetx import InputError
from fleetx.distributed.mesh import Layout
from fleetx.distributed.overlap import OverlappedReduction
from fleetx.distributed.parameters.weights import collect_weights


def three_layers():
    """With a bucket for each, from the last to the first."""
    model = paddle.nn.Sequential(*(paddle.nn.Linear(2, 2, bias_attr=False) for _ in range(3)))
    starts = []

    def start(bucket):
        starts.append((bucket, [layer.weight.grad is not None for layer in model]))

    early = OverlappedReduction(collect_weights(model, Layout()), [[2], [1], [0]], start)
    return model, early, starts, paddle.ones([1, 2]).requires_grad_()


def test_a_sum_starts_in_the_last_pass_before_earlier_layers_are_reached():
    model, early, starts, x = three_layers()
    early.expect(2)
    model(x).sum().backward()
    assert starts == []
    model.clear_gradients(set_to_zero=False)
    model(x).sum().backward()
    early.start_the_rest()
    assert starts == [([2], [False, False, True]), ([1], [False, True, True]), ([0], [True] * 3)]


def test_an_unused_weight_does_not_change_the_order():
    model, early, starts, x = three_layers()
    early.expect(1)
    model[2](model[0](x)).sum().backward()
    early.start_the_rest()
    assert [bucket for bucket, _ in starts] == [[2], [1], [0]]


def test_a_gradient_that_comes_after_its_sum_started_is_refused():
    model, early, _, x = three_layers()
    early.expect(1)
    recompute(model[2], recompute(model[2], x)).sum().backward()
    with pytest.raises(InputError, match=r"2\.weight gets a gradient more than once"):
        early.start_the_rest()
