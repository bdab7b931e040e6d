"""Builds a transformer with its stored weights, in float32 or packed, or on another's weights."""

from dataclasses import replace

import paddle

from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.common.machine import return_freed_memory
from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import write_values
from fleetx.models.setup import ModelSetup
from fleetx.models.transformer import Transformer
from fleetx.nn.embedding import VocabParallelEmbedding
from fleetx.nn.linear import Linear
from fleetx.ops import randomness
from fleetx.ops.packed import OUTPUT_UNIT, PackedWeight

_TABLE_ROWS = 64 * OUTPUT_UNIT  # read at a time


def load_transformer(setup: ModelSetup, layout: Layout) -> Transformer:
    """In float32 and in evaluation mode."""
    return _loaded(setup.build(layout), setup, layout)


def load_packed_transformer(setup: ModelSetup, layout: Layout, weight_type: str) -> Transformer:
    """Packs the linear layers and the tables of tokens. Only one is in float32 at any time."""
    assert setup.pretrained
    with paddle.LazyGuard():  # its parameters get no memory yet
        model = setup.build(layout)
    layers = [x for x in model.sublayers() if isinstance(x, Linear | VocabParallelEmbedding)]
    shards = {layer: layer.weight.info.shard for layer in layers}
    for layer in layers:
        shape = layer.weight.shape
        outputs, inputs = reversed(shape) if isinstance(layer, Linear) else shape
        del layer.weight
        layer.weight = PackedWeight(weight_type, outputs, inputs)
    for parameter in model.parameters():
        parameter.initialize()
    _loaded(model, setup, layout)  # first, since a quantizer's scales round its layer's weight
    for layer, shard in shards.items():
        fill = _fill_linear if isinstance(layer, Linear) else _fill_table
        fill(layer, shard, setup.pretrained.weights)
    return_freed_memory()
    return model


def decoding_view(model: Transformer, setup: ModelSetup) -> Transformer:
    """A second model on the very parameters of one that is being trained.

    It is in evaluation mode, and each rank has all tokens, since a single one cannot be divided.
    """
    states = [(generator, generator.get_state()) for generator in randomness.generators()]
    with paddle.LazyGuard():
        view = setup.build(replace(model.layout, sequence_parallel=False, sep=Group()))
    for generator, state in states:  # building seeds them, and a resumed run builds at another step
        generator.set_state(state)
    layers = dict(model.named_sublayers(include_self=True))
    for path, layer in view.named_sublayers(include_self=True):
        for name, _ in [*layer.named_parameters(include_sublayers=False)]:
            setattr(layer, name, getattr(layers[path], name))
    view.eval()
    return view


def _loaded(model: Transformer, setup: ModelSetup, layout: Layout) -> Transformer:
    assert setup.pretrained
    for weight in ParameterStore(model, layout).weights:
        write_values(weight.values, read_shard(setup.pretrained.weights, weight.shard))
    model.eval()
    return model


def _fill_linear(layer: Linear, shard: Shard, source: TensorSource) -> None:
    values = read_shard(source, shard).reshape(layer.weight.inputs, -1)
    if layer.quantizer is not None:
        values = layer.quantizer.rounded_for_good(paddle.to_tensor(values)).numpy()
    layer.weight.write(values.T)


def _fill_table(layer: VocabParallelEmbedding, shard: Shard, source: TensorSource) -> None:
    for first in range(0, shard.shape[0], _TABLE_ROWS):
        layer.weight.write(read_shard(source, shard.narrow(0, first, _TABLE_ROWS)), first)
