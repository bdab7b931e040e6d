"""The CPU adapter's own promises."""

import json
import socket
import threading

import numpy as np
import pytest

from fleetx import InputError
from fleetx.common.errors import RankLostError
from fleetx.distributed import gloo
from fleetx.distributed.gloo import shared_memory
from fleetx.distributed.gloo.connections import Connections
from tests.parallel.jobs import Case, assert_same_losses, run_cases
from tests.parallel.processes import on_threads


class Store:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def set(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            assert self.changed.wait_for(lambda: key in self.values, timeout=30)
            return self.values[key]


def connected(size, store=None):
    store = store or Store()
    return on_threads(lambda rank: Connections(store, "mesh", "127.0.0.1", rank, size), size)


def test_a_ring_of_sends_larger_than_any_buffer_does_not_block():
    ring = connected(3)
    sent = np.random.default_rng(0).integers(256, size=(3, 1 << 24), dtype=np.uint8)
    received = np.zeros_like(sent)

    def pass_on(rank):
        ring[rank].exchange(
            [((rank + 1) % 3, sent[rank].data)], [((rank - 1) % 3, received[rank].data)]
        )

    on_threads(pass_on, 3)
    assert np.array_equal(received, np.roll(sent, 1, axis=0))


@pytest.mark.parametrize("ranks", [2, 3])
def test_sums_through_shared_memory(ranks, monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path)
    group = connected(ranks)
    sums = on_threads(lambda rank: shared_memory.SharedMemory.open(group[rank]), ranks)
    assert list(tmp_path.iterdir()) == []
    for size in (1, 5000, 1_300_001):
        values = np.random.default_rng(0).integers(99, size=(ranks, size)).astype(np.float32)
        expected = values.sum(0)
        on_threads(lambda rank, values=values: sums[rank].all_reduce(values[rank]), ranks)
        assert (values == expected).all()
    whole = np.random.default_rng(0).integers(99, size=(ranks, ranks, 300_001)).astype(np.float32)
    expected = whole.sum(0)
    for call in (
        lambda rank: sums[rank].reduce_scatter(whole[rank, rank], whole[rank].ravel()),
        lambda rank: sums[rank].all_gather(whole[rank].ravel(), whole[rank, rank]),
    ):
        on_threads(call, ranks)
    assert (whole == expected).all()


def test_without_shared_memory_all_ranks_agree_to_use_sockets(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", tmp_path / "missing")
    group = connected(2)
    assert on_threads(lambda rank: shared_memory.SharedMemory.open(group[rank]), 2) == [
        None,
        None,
    ]


def test_a_rank_that_ends_is_named_at_once():
    first, second = connected(2)
    second._sockets[0].close()
    with pytest.raises(RankLostError, match="rank 1 has ended"):
        first.barrier()


def test_a_stray_connection_is_not_taken_for_a_rank():
    class Visited(Store):
        def set(self, key, value):
            if key == "mesh/0":
                with socket.create_connection(tuple(json.loads(value)["at"])) as stranger:
                    stranger.sendall(b"hello")
            super().set(key, value)

    first, second = connected(2, Visited())
    received = bytearray(2)
    second.exchange([(0, memoryview(b"ok"))], [])
    first.exchange([], [(1, memoryview(received))])
    assert received == b"ok"


def test_a_paddle_whose_private_names_moved_is_refused(monkeypatch):
    gloo.require_private_names()
    monkeypatch.delattr("paddle.distributed.collective._new_process_group_impl")
    with pytest.raises(InputError, match=r"has no .*_new_process_group_impl.*paddlepaddle==3.3.1"):
        gloo.require_private_names()


@pytest.mark.slow
@pytest.mark.parametrize("degree", ["dp_degree", "pp_degree"])
def test_ranks_wait_minutes_for_each_other(degree, monkeypatch):
    run_cases(1, [Case("one")])
    overrides = [f"Distributed.{degree}=2", "Model.module=tests.parallel.modules.Sleeps"]
    monkeypatch.setenv("SLEEP_SECONDS", "130")
    run_cases(2, [Case("two", overrides)])
    assert_same_losses("two", "one")
