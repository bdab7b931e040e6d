"""The order of samples, blends, and the division of batches."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx.data.batching import Timeline, prefetched, shares_of
from fleetx.data.blend import Blend
from fleetx.data.samples import sample_indices


@given(st.integers(1, 300), st.integers(0, 10**9), st.none() | st.integers(0, 2**64 - 1))
def test_each_epoch_has_every_sample_once(size, epoch, key):
    positions = np.arange(size) + epoch * size
    indices = sample_indices(positions, size, key)
    assert sorted(indices) == list(range(size))
    assert (
        indices[size // 2 :].tolist() == sample_indices(positions[size // 2 :], size, key).tolist()
    )


def test_orders_are_mixed_and_differ_by_epoch_and_seed():
    first, second = sample_indices(np.arange(8000), 4000, 1).reshape(2, -1)
    other = sample_indices(np.arange(4000), 4000, 2)
    for unrelated in (np.arange(4000), np.roll(first, 1), second, other):
        assert abs(np.corrcoef(first, unrelated)[0, 1]) < 0.06


def test_a_trillion_samples_need_no_table():
    indices = sample_indices(np.arange(1000) + 10**15, 10**12, 1)
    assert len(set(indices)) == 1000
    assert 0 <= indices.min() < indices.max() < 10**12


@given(st.lists(st.sampled_from([0.01, 0.3, 0.7, 1, 2, 25]), min_size=1, max_size=5))
def test_a_blend_keeps_to_its_weights_and_skips_nothing(weights):
    blend, counts = Blend(weights), Counter()
    for position in range(300):
        source, index = blend.locate(position)
        assert index == counts[source]
        counts[source] += 1
        for number, weight in enumerate(weights):
            assert abs(counts[number] - (position + 1) * weight / sum(weights)) <= len(weights) / 2


@given(
    st.integers(1, 30),
    st.integers(1, 8),
    st.sampled_from([0.1, 0.5, 1, 1.25, 2, 3.7]),
    st.booleans(),
)
def test_the_count_of_steps_is_what_walking_finds(size, batch_size, epochs, drop_last):
    timeline = Timeline(size, batch_size, epochs, drop_last and size >= batch_size)
    positions = [0]
    while positions[-1] < math.ceil(Fraction(str(epochs)) * size):
        batch = timeline.batch_at(positions[-1])
        assert batch[0] // size == batch[-1] // size
        assert len(batch) == batch_size or (batch.stop % size == 0 and not timeline.drop_last)
        positions.append(timeline.after(batch))
    assert [timeline.steps_left(p) for p in positions] == list(range(len(positions)))[::-1]


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 6), st.integers(1, 5))
def test_ranks_cover_a_batch_once_and_stay_in_step(start, count, micro, ranks):
    batch = range(start, start + count)
    by_rank = [shares_of(batch, micro, rank, ranks) for rank in range(ranks)]
    taken = [i for shares in by_rank for share in shares if share.counts for i in share.samples]
    assert sorted(taken) == list(batch)
    (sizes,) = {tuple(len(share.samples) for share in shares) for shares in by_rank}
    assert max(sizes) <= micro


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_prefetching_keeps_the_order_and_delays_an_error_to_its_turn(workers):
    results = prefetched(lambda n: 12 // n, [1, 2, 3, 0, 4], workers)
    assert [next(results) for _ in range(3)] == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)
