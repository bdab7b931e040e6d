"""Fills a model's weights from stored ones, a tensor at a time."""

from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.distributed.parameters.weights import Weight, write_values

_TABLE_VALUES = 1 << 21  # read at a time, since a table of tokens may be a third of a model


def load_weight(weight: Weight, source: TensorSource) -> None:
    shard = weight.shard
    if weight.info.role != "vocabulary" or shard.size <= _TABLE_VALUES:
        write_values(weight.values, read_shard(source, shard))
        return
    width = shard.size // shard.shape[0]
    rows = max(1, _TABLE_VALUES // width)
    for first in range(0, shard.shape[0], rows):
        write_values(weight.values, read_shard(source, shard.narrow(0, first, rows)), first * width)
