import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetx import InputError
from tests.helpers import small_config

KEYS = [
    "Global.global_batch_size",
    "Global.local_batch_size",
    "Global.micro_batch_size",
    "Engine.accumulate_steps",
]


def resolved(*sizes, ranks=1):
    config = small_config(
        *(f"{k}={n or ''}" for k, n in zip(KEYS, sizes, strict=True)), ranks=ranks
    )
    whole = config.global_
    return (
        whole.global_batch_size,
        whole.local_batch_size,
        whole.micro_batch_size,
        config.engine.accumulate_steps,
    )


@given(*[st.integers(1, 9)] * 3, st.lists(st.booleans(), min_size=4, max_size=4))
def test_any_subset_of_consistent_sizes_is_completed(ranks, micro, accumulation, is_given):
    sizes = [ranks * micro * accumulation, micro * accumulation, micro, accumulation]
    chosen = [size if keep else None for size, keep in zip(sizes, is_given, strict=True)]
    whole, local, part, passes = found = resolved(*chosen, ranks=ranks)
    assert whole == local * ranks
    assert local == part * passes
    assert all(wish in (None, size) for wish, size in zip(chosen, found, strict=True))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 4, None, None), "leave one of the two unset"),
        ((8, None, 3, None), "does not divide the local batch of 8; use 1, 2, 4 or 8"),
        ((8, None, 2, 2), "makes 4 micro-batches"),
    ],
)
def test_contradictions_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        resolved(*sizes)


def test_the_train_samplers_batch_size_is_the_local_batch():
    config = small_config("Global.global_batch_size=", "Data.Train.sampler.batch_size=6")
    assert config.global_.local_batch_size == 6
