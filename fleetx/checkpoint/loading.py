"""Fills a model's weights from stored ones, a tensor at a time."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import Weight, write_values

_TABLE_VALUES = 1 << 21  # read at a time, since a table of tokens may be a third of a model


def load_weights(weights: Iterable[Weight], source: TensorSource) -> None:
    """A thread reads the next piece while this one is written."""
    pieces = [(weight, *piece) for weight in weights for piece in _pieces(weight)]
    with ThreadPoolExecutor(1) as pool:
        reads = (pool.submit(read_shard, source, shard) for _, shard, _ in pieces)
        ahead = next(reads, None)
        for weight, _, start in pieces:
            assert ahead
            values, ahead = ahead.result(), next(reads, None)
            write_values(weight.values, values, start)


def _pieces(weight: Weight) -> Iterator[tuple[Shard, int]]:
    """Each with the place of its first value in the weight."""
    shard = weight.shard
    if weight.info.role != "vocabulary" or shard.size <= _TABLE_VALUES:
        yield shard, 0
        return
    width = shard.size // shard.shape[0]
    rows = max(1, _TABLE_VALUES // width)
    for first in range(0, shard.shape[0], rows):
        yield shard.narrow(0, first, rows), first * width
