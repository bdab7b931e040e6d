"""Loads a rank's shards from stored tensors, whichever layout or system wrote them."""

from collections.abc import Iterable

import numpy as np
from paddle import Tensor

from fleetx.checkpoint.source import TensorSource
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import write_values


def load_shards(source: TensorSource, targets: Iterable[tuple[Shard, Tensor]]) -> None:
    for shard, tensor in targets:
        write_values(tensor, read_shard(source, shard))


def read_shard(source: TensorSource, shard: Shard) -> np.ndarray:
    if (shape := source.shapes.get(shard.name)) is None:
        raise InputError(f"{source.location} lacks the tensor {shard.name}")
    if shape != shard.global_shape:
        raise InputError(
            f"{source.location}: {shard.name} has the shape {list(shape)}, but the model needs "
            f"{list(shard.global_shape)}"
        )
    heartbeat.beat()
    return source.read(shard) if shard.size else np.empty(shard.shape, np.float32)
