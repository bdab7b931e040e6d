"""Attention with sinks, and the ops of latent attention, against formulas in PyTorch."""

import numpy as np
import paddle
import pytest
import torch

from fleetx import ops
from fleetx.ops.packed import PackedWeight
from fleetx.ops.runtime import bfloat16, native
from tests.helpers import relative_error
from tests.peers import stored_as

LENGTH, STARTS = 70, np.array([0, 1, 57, 70, 140])


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def mask_of(heads):
    """Its rows are those of the tokens, however they are batched."""
    return lambda at: ops.DropoutMask(0.3, "layer", at[:, None], np.arange(heads)[:, None])


def formula(q, k, v, scale, starts, window=None, sinks=None):
    """For [tokens, heads, size], with `mask_of`'s dropout."""
    tokens, heads, _ = q.shape
    places = np.arange(tokens)
    firsts = starts[np.searchsorted(starts, places, "right") - 1]
    ages = places[:, None] - places
    seen = (ages >= 0) & (ages < (window or tokens)) & (places >= firsts[:, None])
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).exp() * torch.tensor(seen)
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    kept = mask_of(heads)(places[None]).apply(paddle.ones([heads, tokens, tokens])).numpy()
    kept = np.take_along_axis(kept, (places - firsts[:, None]).clip(0)[None], 2)
    return torch.einsum("hqk,khd->qhd", weights / total * torch.tensor(kept), v)


def differentiated(function, arrays):
    inputs = [paddle.to_tensor(x, stop_gradient=False) for x in arrays]
    y = ops.tensor_of(function(*inputs)).flatten()
    (y * paddle.to_tensor(noise(*y.shape))).sum().backward()
    return [y.numpy(), *(x.grad.numpy() for x in inputs)]


def assert_same_function(ours, theirs, arrays, tolerance):
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = theirs(*inputs).flatten()
    (y * torch.tensor(noise(*y.shape))).sum().backward()
    expected = [y.detach(), *(x.grad for x in inputs)]
    for found, wanted in zip(differentiated(ours, arrays), expected, strict=True):
        assert relative_error(found, wanted) < tolerance


@pytest.fixture(params=["kernels", "bfloat16", "references"])
def tolerance(request, monkeypatch, kernels):
    if request.param == "references":
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    with bfloat16.switched(request.param == "bfloat16"):
        yield 2e-2 if request.param == "bfloat16" else 1e-5


@pytest.mark.parametrize(("is_packed", "window"), [(False, None), (False, 9), (True, 20)])
def test_sinks_join_each_softmax(is_packed, window, tolerance):
    def ours(qkv, sinks):
        if is_packed:
            return ops.packed_attention(
                qkv.flatten(0, 1)[None], STARTS, mask_of(6), True, window, sinks
            )
        mask = mask_of(6)(np.arange(2 * LENGTH).reshape(2, -1))
        return ops.causal_attention(qkv, mask, True, window, sinks)

    def theirs(qkv, sinks):
        q, k, v = qkv.flatten(0, 1).split([3, 1, 1], 2)
        q, k, v = (x.expand_as(q).flatten(1, 2) for x in (q, k, v))
        starts = STARTS if is_packed else np.arange(3) * LENGTH
        return formula(q, k, v, 10**-0.5, starts, window, sinks)

    sinks = np.array([-200, -1, 0, 2, 5, 200], np.float32)
    assert_same_function(ours, theirs, [noise(2, LENGTH, 2, 5, 10), sinks], tolerance)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("window", [None, 9])
def test_a_cache_gives_the_same_with_sinks(window):
    qkv, sinks = paddle.to_tensor(noise(1, LENGTH, 2, 5, 10)), paddle.to_tensor(noise(6) * 3)
    store, table = paddle.zeros([LENGTH, 2, 2, 10]), np.arange(LENGTH)[None]
    found = []
    for start, stop in [(0, 30), (30, LENGTH - 1), (LENGTH - 1, LENGTH)]:
        starts = np.array([0, stop - start]) if stop - start > 1 else None
        pages = ops.Pages(table, np.array([stop]), starts)
        found.append(ops.cached_attention(qkv[:, start:stop], store, pages, window, sinks))
    whole = ops.causal_attention(qkv, None, True, window, sinks)
    assert relative_error(paddle.concat(found, 1).numpy(), whole.numpy()) < 1e-6


def latent_arrays(own, shared, value_size):
    return [noise(2, LENGTH, 3, n) for n in (own + shared, own + value_size)] + [
        noise(2, LENGTH, shared)
    ]


def latent(is_packed, *tensors):
    heads = ops.ExpandedHeads(*tensors, 0.3)
    if is_packed:
        return ops.packed_latent_attention(heads, STARTS, mask_of(3), True)
    return ops.latent_attention(heads, mask_of(3)(np.arange(2 * LENGTH).reshape(2, -1)))


@pytest.mark.parametrize(
    ("is_packed", "own", "shared", "value_size"), [(False, 19, 6, 9), (True, 5, 4, 35)]
)
def test_latent_attention_has_a_shared_key_and_values_of_any_size(
    is_packed, own, shared, value_size, tolerance
):
    def theirs(queries, expanded, key):
        k = torch.cat([expanded[..., :own], key[:, :, None].expand(-1, -1, 3, -1)], 3)
        q, k, v = (x.flatten(0, 1) for x in (queries, k, expanded[..., own:]))
        return formula(q, k, v, 0.3, STARTS if is_packed else np.arange(3) * LENGTH)

    arrays = latent_arrays(own, shared, value_size)
    assert_same_function(lambda *x: latent(is_packed, *x), theirs, arrays, tolerance)


@pytest.mark.usefixtures("kernels")
def test_the_number_of_threads_changes_no_bit():
    def with_sinks(qkv, sinks):
        return ops.causal_attention(qkv, None, sinks=sinks)

    def bits(threads):
        native.call("set_threads", threads)
        results = differentiated(lambda *x: latent(True, *x), latent_arrays(19, 6, 9))
        results += differentiated(with_sinks, [noise(5, 20, 2, 5, 10), noise(6)])
        return [x.tobytes() for x in results]

    try:
        assert bits(1) == bits(3)
    finally:
        native.call("set_threads", native.thread_count())


@pytest.mark.usefixtures("both_paths")
def test_cached_states_are_the_keys_and_values_of_all_heads():
    queries, new, states = noise(2, 1, 6, 27), noise(2, 1, 27), noise(300, 1, 1, 27)
    pages = ops.Pages(np.arange(300).reshape(2, -1) * 7 % 300, np.array([150, 2]))
    tensors = [paddle.to_tensor(x) for x in (queries, new, states)]
    found = ops.cached_latent_attention(*tensors, pages, 21, 0.3).numpy()
    for row, length in enumerate(pages.lengths):
        states[pages.table[row, length - 1]] = new[row]
        known = states[pages.table[row, :length], 0, 0]
        weights = np.exp(0.3 * queries[row, 0] @ known.T)
        expected = weights / weights.sum(1, keepdims=True) @ known[:, :21]
        assert relative_error(found[row, 0], expected) < 1e-5
    assert (tensors[2].numpy() == states).all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", ["float32", "frozen bfloat16", "bfloat16", "int8", "int4"])
def test_each_head_meets_its_own_columns(kind):
    values = noise(45, 3 * 23)
    if kind in ("bfloat16", "int8", "int4"):
        (weight := PackedWeight(kind, 3 * 23, 45)).write(values.T)
    else:
        weight = paddle.to_tensor(values).astype(kind.split()[-1])
    if kind != "float32":
        values = stored_as(values.T, kind.split()[-1]).T
    part = values.reshape(45, 3, 23)[:, :, 4:]
    for transposed, size, rule in [(False, 45, "bthi,ihc->bthc"), (True, 19, "bthc,ihc->bthi")]:
        x = noise(4, 2, 3, size)
        found = ops.per_head_matmul(paddle.to_tensor(x), weight, range(4, 23), transposed)
        assert relative_error(found.numpy(), np.einsum(rule, x, part)) < 1e-6
