"""Builds a transformer for inference: on stored weights, packed, or on another's parameters."""

from dataclasses import replace

import paddle
from paddle import Tensor

from fleetx.checkpoint.loading import load_weight
from fleetx.checkpoint.source import TensorSource, read_shard
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.common.machine import return_freed_memory
from fleetx.config.fields import Origins
from fleetx.config.model_section import ModelConfig
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import CompressConfig
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.collectives import Group
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import initialize
from fleetx.inference.scoring import token_log_probs
from fleetx.models.setup import ModelSetup, set_up
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Batch
from fleetx.nn.embedding import VocabParallelEmbedding
from fleetx.nn.linear import Linear
from fleetx.ops.packed import OUTPUT_UNIT, PackedWeight
from fleetx.ops.runtime import amp, randomness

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
        load_weight(weight, setup.pretrained.weights)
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


class FrozenModel:
    """The run's tensor-parallel ranks and pipeline stages divide it. Each replica has a copy."""

    def __init__(self, setup: ModelSetup, layout: Layout, precision: PrecisionPolicy) -> None:
        """Without pretrained weights it is random, but unlike the run's initial model."""
        alone = Group()
        layout = replace(layout, sharding=alone, ep=alone, expert_axes={}, zero_stage=0)
        setup.require_room_for_weights(layout)
        if setup.pretrained:
            log.info(f"loading the frozen model {setup.pretrained.weights.location}")
            model = load_transformer(setup, layout)
        else:
            (model := setup.build(layout)).eval()
            initialize(ParameterStore(model, layout).weights, setup.config.global_.seed + 1)
        self._model, self._precision = model, precision
        self._shares = setup.config.engine.share_prefixes
        amp.cast_weights(self._model, precision)

    def token_log_probs(self, batch: Batch, temperature: float = 1) -> Tensor:
        return token_log_probs(self._model, batch, self._precision, self._shares, temperature)


def set_up_frozen(name: str, run: ModelSetup, control: ControlPlane) -> ModelSetup:
    model = run.config.model
    keys = model.model_dump(include={"sequence_parallel", "virtual_pp_degree"})
    keys["revision"] = model.revision if name == model.pretrained else None
    config = run.config.replace(
        model=ModelConfig(pretrained=name, **keys), compress=CompressConfig()
    )
    config = config.updated({"Distributed.ep_degree": 1}).with_origins(Origins())
    setup = set_up(config, control, run.tokenizer is not None, key="the frozen model")
    if run.tokenizer and setup.tokenizer:
        _require_same_tokens(name, setup.tokenizer, run.tokenizer)
    return setup


def stand_in_for(run: ModelSetup) -> ModelSetup:
    """For `verify`, whose small model fits no real teacher."""
    config = run.config.replace(compress=CompressConfig()).updated({"Model.lora": None})
    return replace(run, config=config, pretrained=None)


def _require_same_tokens(name: str, its: Tokenizer, ours: Tokenizer) -> None:
    for number in range(ours.vocab_size):
        if number >= its.vocab_size or its.spelling(number) != ours.spelling(number):
            raise InputError(
                f"the frozen model {name} has another tokenizer: its token {number} is not "
                f"{ours.spelling(number)!r}"
            )
