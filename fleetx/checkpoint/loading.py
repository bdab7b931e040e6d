"""Loads a rank's shards from stored tensors, whichever layout or system wrote them."""

from collections.abc import Iterable

from paddle import Tensor

from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import write_values


def load_shards(source: TensorSource, targets: Iterable[tuple[Shard, Tensor]]) -> None:
    for shard, tensor in targets:
        write_values(tensor, read_shard(source, shard))
