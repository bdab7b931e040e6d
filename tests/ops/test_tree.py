"""Attention in a tree of tokens, against a formula with the tree's whole mask."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops.runtime import native
from tests.ops.test_attention import assert_same_function, differentiated, noise, tolerance

__all__ = ["tolerance"]

# The kernels cut the first trunk in two. It has a branch with branches, and a second tree follows.
LENGTHS, PARENTS = [270, 3, 70, 1, 55, 1, 9, 2, 20], [-1, 0, 1, 1, 0, -1, -1, 6, 6]
TREE = ops.Tree(np.cumsum([0, *LENGTHS]), np.array(PARENTS))


def seen_keys(window=None):
    """[queries, keys]"""
    seen = np.eye(TREE.size, dtype=bool)
    for start, length, parent in zip(TREE.starts, LENGTHS, PARENTS, strict=False):
        if parent >= 0:
            seen[start] |= seen[TREE.starts[parent + 1] - 1]
        for token in range(start + 1, start + length):
            seen[token] |= seen[token - 1]
    positions = seen.sum(1)
    return seen & (positions[:, None] - positions < (window or TREE.size))


def formula(q, k, v, scale, window=None, sinks=None):
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).exp() * torch.tensor(seen_keys(window))
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def attend(window):
    return lambda qkv, sinks=None: ops.tree_attention(qkv, TREE, True, window, sinks)


def latent(*tensors):
    return ops.tree_latent_attention(ops.ExpandedHeads(*tensors, 0.3), TREE, True)


def latent_arrays():
    return [noise(1, TREE.size, 2, 13), noise(1, TREE.size, 2, 20), noise(1, TREE.size, 4)]


@pytest.mark.parametrize(("group", "window"), [(1, None), (2, 7), (1, 100)])
def test_a_query_sees_its_ancestors_within_the_window(group, window, tolerance):
    def theirs(qkv, sinks=None):
        q, k, v = qkv[0].split([group, 1, 1], 2)
        q, k, v = (x.expand_as(q).flatten(1, 2) for x in (q, k, v))
        return formula(q, k, v, 10**-0.5, window, sinks)

    arrays = [noise(1, TREE.size, 2, group + 2, 10), *([noise(2 * group) * 2] if window else [])]
    assert_same_function(attend(window), theirs, arrays, tolerance)


def test_latent_attention_follows_the_tree(tolerance):
    def theirs(queries, expanded, key):
        k = torch.cat([expanded[..., :9], key[:, :, None].expand(-1, -1, 2, -1)], 3)
        return formula(queries[0], k[0], expanded[0, ..., 9:], 0.3)

    assert_same_function(latent, theirs, latent_arrays(), tolerance)


def test_each_key_is_seen_by_one_range_of_queries():
    places = np.arange(TREE.size)
    assert (seen_keys() == (places[:, None] >= places) & (places[:, None] < TREE.ends)).all()
    assert TREE.depth == seen_keys().sum(1).max()


@pytest.mark.usefixtures("kernels")
def test_the_number_of_threads_changes_no_bit():
    def bits(threads):
        native.call("set_threads", threads)
        results = differentiated(latent, latent_arrays())
        results += differentiated(attend(None), [noise(1, TREE.size, 1, 4, 10), noise(2)])
        return [x.tobytes() for x in results]

    try:
        assert bits(1) == bits(3)
    finally:
        native.call("set_threads", native.thread_count())


def test_what_would_mislead_a_kernel_is_refused():
    for starts, parents in [([0, 2, 2], [-1, 0]), ([0, 1, 2], [-1]), ([0, 1, 2, 3], [-1, -1, 0])]:
        with pytest.raises(ValueError, match="the segments"):
            ops.Tree(np.array(starts), np.array(parents))
    with pytest.raises(ValueError, match="expected a tensor of shape"):
        attend(None)(paddle.zeros([1, TREE.size - 1, 1, 3, 8]))
