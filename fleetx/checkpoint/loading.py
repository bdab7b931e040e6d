"""Loads a rank's shards from stored tensors, whichever layout or system wrote them."""

from collections.abc import Iterable

from paddle import Tensor

from fleetx.checkpoint.source import TensorSource
from fleetx.common.errors import InputError
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import write_values


def load_shards(source: TensorSource, targets: Iterable[tuple[Shard, Tensor]]) -> None:
    shapes = source.shapes
    for shard, tensor in targets:
        if shard.name not in shapes:
            raise InputError(f"{source.location} lacks the tensor {shard.name}")
        if shapes[shard.name] != shard.global_shape:
            raise InputError(
                f"{source.location}: {shard.name} has the shape {list(shapes[shard.name])}, but "
                f"the model needs {list(shard.global_shape)}"
            )
        if shard.size:
            write_values(tensor, source.read(shard))
        heartbeat.beat()
