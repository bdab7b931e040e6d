"""Builds a transformer for inference: on stored weights, packed, or on another's parameters."""

from dataclasses import replace

import paddle

from fleetx.checkpoint.loading import (
    load_weight,
    packing_of,
    random_source,
    with_inputs,
    with_pages,
)
from fleetx.checkpoint.source import Computed, TensorSource, read_shard
from fleetx.common.errors import InputError
from fleetx.common.machine import return_freed_memory
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import MixedPrecisionConfig
from fleetx.distributed.collectives import Group
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import ParameterInfo, held_as, packed_weights
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.distributed.parameters.weights import Weight
from fleetx.distributed.precision import settle_precision
from fleetx.models.setup import ModelSetup
from fleetx.models.transformer import Transformer
from fleetx.nn.quantization import Quantizer, quantized_layers
from fleetx.ops.frozen import Frozen
from fleetx.ops.runtime import amp, native, randomness


def type_as_stored(setup: ModelSetup) -> str:
    """The default weight type: the smallest that keeps the stored values."""
    stored, lora = setup.pretrained, setup.config.model.lora
    if lora and lora.base_type:
        return lora.base_type
    if stored and stored.weight_type and (on_gpu() or native.available()):
        return stored.weight_type
    return _float_type(setup)


def _float_type(setup: ModelSetup) -> str:
    """It gives the results of float32. A GPU would round the activations to bfloat16 too."""
    stored = setup.pretrained
    is_narrow = stored and stored.dtypes == ("bfloat16",) and not stored.adapter
    may_pack = not (on_gpu() or setup.config.quantization) and native.available()
    return "bfloat16" if is_narrow and may_pack else "float32"


def inference_types(
    setup: ModelSetup, layout: Layout, precision: PrecisionPolicy, weight_type: str, key: str
) -> WeightTypes:
    """`key` gave the weight type. On GPUs, bfloat16 takes the place of `precision`."""
    source = setup.pretrained.weights if setup.pretrained else None
    if lora := setup.config.model.lora:  # as in training, which does not round the inputs
        return WeightTypes(precision, packing_of(lora.base_type, source))
    if weight_type == "float32":
        return WeightTypes(precision, trains=False)
    if on_gpu() and weight_type == "bfloat16":
        wish = MixedPrecisionConfig(enable=True, dtype="bfloat16", level="O2")
        return WeightTypes(settle_precision(wish, setup.spec, layout.control), trains=False)
    if not (on_gpu() or native.available()):
        raise InputError(
            f"{key} is {weight_type}, which needs fleetx's kernels, but they are switched off or "
            "could not be built; use float32"
        )
    return WeightTypes(precision, packing_of(weight_type, source), trains=False)


def load_transformer(setup: ModelSetup, layout: Layout, types: WeightTypes) -> Transformer:
    """In evaluation mode. Without pretrained weights it is random, but unlike a run's start."""
    return load_with_store(setup, layout, types)[0]


def load_with_store(
    setup: ModelSetup, layout: Layout, types: WeightTypes
) -> tuple[Transformer, ParameterStore]:
    with held_as(types):
        model = setup.build(layout)
    amp.cast_weights(model, types.precision)
    quantizers = {layer.weight.info: quantizer for layer, quantizer in quantized_layers(model)}
    store = ParameterStore(model, layout)
    weights: list[Weight | Frozen] = [*store.weights]
    # The tables come last, so that reading does not wait for their pages.
    weights += sorted(packed_weights(model), key=lambda x: x.info.role == "vocabulary")
    stored = setup.pretrained.weights if setup.pretrained else None
    # A quantizer rounds its layer's weight, so its scales come first.
    for weight in with_pages(sorted(weights, key=lambda weight: weight.info in quantizers)):
        info = weight.info
        if info.role == "adapter" and not (stored and info.shard.name in stored.shapes):
            continue  # a base alone, to which zeros add nothing
        if stored and info in quantizers:
            load_weight(weight, _rounded(stored, info, quantizers[info]))
        elif stored:
            load_weight(weight, stored)
        elif info.std:
            load_weight(weight, random_source(info, setup.config.global_.seed + 1))
    return_freed_memory()
    model.eval()
    return model, store


def _rounded(source: TensorSource, info: ParameterInfo, quantizer: Quantizer) -> TensorSource:
    """Holds one weight as training saw it, so that passes need not round it each time."""
    own = with_inputs(info.shard, 0, info.shard.global_shape[0])
    matrix = paddle.to_tensor(read_shard(source, own).reshape(own.shape[0], -1))
    values = quantizer.rounded_for_good(matrix).numpy().reshape(own.shape)
    return Computed(source.location, source.shapes, lambda shard: values[shard.within(own)])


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
            delattr(layer, name)  # else Paddle would take only a parameter, and no packed weight
            setattr(layer, name, getattr(layers[path], name))
    view.eval()
    return view
