"""LoRA: a frozen linear layer's weight gets the trained update alpha / rank x A B."""

import math
from dataclasses import replace

from paddle import Tensor, nn

from fleetx import ops
from fleetx.config.schema import LoraConfig
from fleetx.distributed.parameter import Spec, create_parameter, unsharded
from fleetx.distributed.shard import Shard
from fleetx.models.layers import Linear, linear_layers

DOWN, UP = ".lora_A", ".lora_B"  # the endings of their names


def add_adapters(model: nn.Layer, config: LoraConfig) -> None:
    for parameter in model.parameters():
        if not parameter.spec.added:
            parameter.stop_gradient, parameter.spec = True, replace(parameter.spec, borrowed=True)
    for layer in linear_layers(model):
        if layer.path.rpartition(".")[2] in config.targets:
            layer.adapter = Adapter(layer, config)


def factor_boxes(weight: Shard, rank: int) -> tuple[Shard, Shard]:
    """The boxes of A and of B whose product updates this box of a weight."""
    path, (inputs, *outputs) = weight.name.removesuffix(".weight"), weight.global_shape
    down = Shard(path + DOWN, (inputs, rank), (weight.offset[0], 0), (weight.shape[0], rank))
    return down, Shard(
        path + UP, (rank, *outputs), (0, *weight.offset[1:]), (rank, *weight.shape[1:])
    )


class Adapter(nn.Layer):
    """One factor is divided as the weight is. All tensor-parallel ranks share the other."""

    def __init__(self, layer: Linear, config: LoraConfig) -> None:
        super().__init__()
        self.layout, self.factor, by_rows = layer.layout, config.alpha / config.rank, layer.by_rows
        down, up = factor_boxes(layer.box, config.rank)
        std = 1 / math.sqrt(3 * down.global_shape[0])  # that of peft's uniform values
        spec = Spec(down, std, mp_split=by_rows, mp_partial=not by_rows, added=True)
        self.down = create_parameter(down.shape, spec, self.layout)
        spec = Spec(up, mp_split=not by_rows, mp_partial=by_rows, added=True)
        self.up = create_parameter([config.rank, up.size // config.rank], spec, self.layout)

    def forward(self, x: Tensor) -> Tensor:
        with unsharded(self.down, self.layout) as down:
            x = ops.linear(x, down) * self.factor
        with unsharded(self.up, self.layout) as up:
            return ops.linear(x, up)
