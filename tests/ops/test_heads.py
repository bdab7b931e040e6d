"""The ops around attention's heads, against formulas in PyTorch."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.spec.rope import RopeSpec
from tests.ops.test_attention import assert_same_function, noise, tolerance  # noqa: F401

pytestmark = pytest.mark.usefixtures("tolerance")
SHAPE = 2, 35, 2, 5, 12  # batch, length, key heads, members, and a size that fills no vector


@pytest.fixture
def bound(request):
    return request.getfixturevalue("tolerance")


@pytest.mark.parametrize("choices", [[(0, 2, 3, 4), (1,)], [(0, 1, 2, 3, 4, 4)], [(3, 4), (4, 3)]])
def test_members_are_picked_and_their_gradients_added(choices, bound):
    assert_same_function(
        lambda x: paddle.concat(list(ops.pick_members(x, *choices)), 3),
        lambda x: torch.cat([x[:, :, :, list(own)] for own in choices], 3),
        [noise(*SHAPE)],
        bound,
    )
    with pytest.raises(ValueError, match="only 5 members"):
        ops.pick_members(paddle.zeros(SHAPE), [5])


def test_members_are_joined(bound):
    arrays = [noise(*SHAPE), noise(2, 35, 2, 2, 12)]
    assert_same_function(ops.join_members, lambda *both: torch.cat(both, 3), arrays, bound)


def test_a_gate_is_a_sigmoid_also_far_from_zero(bound):
    gates = 3 * noise(2, 35, 21)[::-1].copy()
    gates[0, 0, :2] = -200, 200
    arrays = [noise(2, 35, 21), gates]
    assert_same_function(ops.sigmoid_gate, lambda x, g: x * g.sigmoid(), arrays, bound)


@pytest.mark.parametrize("only_queries", [False, True])
def test_values_get_a_norm_and_reused_keys_stay(only_queries, bound):
    spec = RopeSpec(12, 100.0, gain=1.5, share=0.4, is_proportional=True)
    rotation = ops.Rotation(spec.frequencies(), spec.amplitude, 0.01, spec.gain)
    rotation = rotation._replace(norms_values=True, only_queries=only_queries)

    def normed(x):
        return x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt()

    def turned(x):
        steps = torch.tensor([1, 100 ** (-2 / 12), 0, 0, 0, 0])  # two of six pairs turn
        angles = (torch.arange(35)[:, None] * steps)[:, None, None]
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.tensor(1.5), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    def theirs(qkv, q_weight, k_weight=None):
        q, k, v = qkv.split([3, 1, 1], 3)
        rest = (k, v) if only_queries else (turned(normed(k) * k_weight), normed(v))
        return torch.cat([turned(normed(q) * q_weight), *rest], 3)

    weights = list(1 + np.float32(0.3) * noise(1 if only_queries else 2, 12))
    assert_same_function(
        lambda qkv, *own: ops.rope(qkv, None, rotation, *own),
        theirs,
        [noise(*SHAPE), *weights],
        bound,
    )
