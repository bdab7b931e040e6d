import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import normal_values

SHAPES = st.sampled_from([(600, 7), (3, 700), (300, 9, 3, 40)])


@st.composite
def shards(draw, shape):
    shard = Shard.whole("w", shape)
    for axis, size in enumerate(shape):
        shard = shard.narrow(axis, draw(st.integers(0, size)), draw(st.integers(1, size)))
    return shard


@given(st.data(), SHAPES)
def test_an_overlap_holds_what_both_shards_hold(data, shape):
    first, second = data.draw(shards(shape)), data.draw(shards(shape))
    numbers = np.arange(math.prod(shape)).reshape(shape)
    shared = first.overlap(second)
    expected = np.intersect1d(numbers[first.slices], numbers[second.slices])
    assert shared.size == expected.size
    if shared.size:
        assert np.array_equal(numbers[first.slices][shared.within(first)].ravel(), expected)


@given(st.data(), SHAPES)
def test_any_shard_starts_with_its_part_of_the_whole_tensor(data, shape):
    piece, whole = data.draw(shards(shape)), normal_values(Shard.whole("w", shape), 3, 0.5)
    assert np.array_equal(normal_values(piece, 3, 0.5), whole[piece.slices])


@given(st.data(), SHAPES)
def test_pieces_hold_a_flat_range_in_order(data, shape):
    shard, numbers = data.draw(shards(shape)), np.arange(math.prod(shape)).reshape(shape)
    start, stop = (data.draw(st.integers(-5, shard.size + 5)) for _ in range(2))
    flat, pieces = numbers[shard.slices].ravel(), list(shard.pieces(start, stop))
    for first, piece in pieces:
        assert np.array_equal(numbers[piece.slices].ravel(), flat[first:][: piece.size])
    covered = [n for first, piece in pieces for n in range(first, first + piece.size)]
    assert covered == list(range(max(start, 0), min(stop, shard.size)))
    assert len(pieces) < 2 * len(shape)


def test_initial_values_differ_by_tile_name_and_seed():
    values = normal_values(Shard.whole("w", (512, 512)), 1, 1.0)
    others = [np.roll(values, 256, axis) for axis in (0, 1)]
    others += [
        normal_values(Shard.whole(*key[:2]), key[2], 1.0)
        for key in [("v", (512, 512), 1), ("w", (512, 512), 2)]
    ]
    for other in others:
        assert abs((values * other).mean()) < 0.01


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 20))
def test_pipeline_chunks_hold_each_layer_once_and_evenly(stages, chunks, extra):
    count = stages * chunks + extra
    layouts = [Layout(pp=Group(rank, stages), chunks_per_stage=chunks) for rank in range(stages)]
    by_chunk = sorted((c, x.layers_of(c, count)) for x in layouts for c in x.own_chunks)
    assert [layer for _, layers in by_chunk for layer in layers] == list(range(count))
    lengths = [len(layers) for _, layers in by_chunk]
    assert max(lengths) - min(lengths) <= 1
