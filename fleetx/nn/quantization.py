"""Quantization-aware training of the linear layers, and their int8 form for export.

Paddle's quantized layers take their scales from one rank's tensors and from each micro-batch.
These take them from the whole weight and the whole step, so that no layout changes them.
"""

from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase

from fleetx import ops
from fleetx.config.compress_section import QuantizationConfig
from fleetx.distributed import zero
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import (
    Placement,
    create_parameter,
    place,
    placements_of,
)
from fleetx.nn.layer import Layer
from fleetx.nn.linear import Linear
from fleetx.ops.quantize import levels_of
from fleetx.spec.model import ModelSpec
from fleetx.spec.tensor import (
    INPUT_COUNT,
    INPUT_SCALE,
    PACT_BOUND,
    WEIGHT_SCALE,
    Origin,
    TensorSpec,
)

_MOVING_RATE = 0.9
_BOUND_UNIT = 1000.0  # stored in this unit, a bound moves that many times as fast as a weight


def add_quantizers(model: nn.Layer, spec: ModelSpec, config: QuantizationConfig) -> None:
    def is_chosen(weight: TensorSpec) -> bool:
        kind = "RowParallelLinear" if weight.is_row_parallel else "ColumnParallelLinear"
        return not {"Linear", kind}.isdisjoint(config.quantizable_layer_type)

    chosen = {
        weight.name
        for index in range(spec.num_layers)
        for key, weight in spec.block_tensors(index).items()
        if weight.role != "router" and is_chosen(weight)
        if (weight.target or key) not in config.skip_tensor_map.get(f"block_{index}", ())
    }
    for layer in model.sublayers():
        if isinstance(layer, Linear) and layer.spec.name in chosen:
            layer.quantizer = Quantizer(layer, config)


def update_scales(model: nn.Layer, layout: Layout, applied: Tensor) -> None:
    """Call it when the weights have changed. The step's inputs count only if it was `applied`."""
    if not (pairs := quantized_layers(model)):
        return
    tops = paddle.stack([quantizer.take_largest_input() for _, quantizer in pairs])
    for group in (layout.mp, layout.sharding, layout.replicas):
        tops = group.all_reduce_max(tops)
    for (layer, quantizer), top in zip(pairs, tops.unbind(), strict=True):
        quantizer.measure_weight(layer)
        quantizer.follow_input(top, applied)


def store_as_int8(model: nn.Layer) -> None:
    """For export: each quantized layer's weight becomes int8, with its scale beside it."""
    for layer, quantizer in quantized_layers(model):
        levels = levels_of(quantizer.config.weight_bits)
        step = quantizer.weight_scale.numpy() / np.float32(levels)
        steps = layer.weight.numpy() / np.where(step > 0, step, np.float32(1))
        layer.weight = _constant(steps.round().clip(-levels, levels).astype(np.int8))
        layer.quantizer = _Dequantizer(quantizer, step)


class Quantizer(Layer):
    """Rounds a layer's input and weight. Inputs stay in float until a step has measured them."""

    keeps_float32 = True

    def __init__(self, layer: Linear, config: QuantizationConfig) -> None:
        super().__init__()
        self.config, self.rounds_weight = config, True
        self.by_channel = config.weight_quantize_type == "channel_wise_abs_max"

        def create(suffix: str, per_output: bool = False, trained: bool = False) -> Tensor:
            spec = layer.spec.per_output(suffix)
            spec = spec if per_output else replace(spec, shape=(1,), split_axis=None)
            spec = replace(spec, trained=trained, origin=Origin.ADDED)
            return create_parameter(spec, layer.layout)

        self.weight_scale = create(WEIGHT_SCALE, per_output=self.by_channel)
        self.input_scale = create(INPUT_SCALE)
        self.input_count = create(INPUT_COUNT)  # the weight of the moving average's past
        self.bound = None
        if config.activation_preprocess_type == "PACT":
            self.bound = create(PACT_BOUND, trained=True)
            self.bound.set_value(paddle.full([1], config.pact_alpha / _BOUND_UNIT))
            # Otherwise all tensor-parallel ranks compute the whole layer alike.
            if layer.spec.split_axis is not None or layer.layout.sequence_parallel:
                place(self.bound, "mp", Placement.PARTIAL)
        self._tops: list[Tensor] = []  # a list, since Paddle would take a tensor for a buffer

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            self._tops.append(ops.column_abs_max(x).max(keepdim=True))
        return self.used_input(x), self.used_weight(weight)

    def used_input(self, x: Tensor) -> Tensor:
        return ops.fake_quantize(x, self.input_scale, self.config.activation_bits, self._alpha())

    def used_weight(self, weight: Tensor) -> Tensor:
        return self.rounded(weight) if self.rounds_weight else weight

    def is_replayable(self) -> bool:
        return not self.training  # training measures each input, and moves the bound

    def rounded(self, weight: Tensor) -> Tensor:
        return ops.fake_quantize(weight, self.weight_scale, self.config.weight_bits)

    def rounded_for_good(self, weight: Tensor) -> Tensor:
        """For a caller that replaces the weight, which passes then leave as it is."""
        self.rounds_weight = False
        return self.rounded(weight)

    def take_largest_input(self) -> Tensor:
        tops, self._tops = self._tops, []
        return paddle.stack([paddle.zeros([1]), *tops]).max(0)

    def measure_weight(self, layer: Linear) -> None:
        with paddle.no_grad(), zero.gathered(layer.weight, layer.layout) as weight:
            tops = ops.column_abs_max(weight)
        tops = tops if self.by_channel else tops.max(keepdim=True)
        of_weight, of_scale = (placements_of(x)["mp"] for x in (layer.weight, self.weight_scale))
        if of_weight is Placement.SHARDED and of_scale is not Placement.SHARDED:
            tops = layer.layout.mp.all_reduce_max(tops)  # the scale spans the shards
        paddle.assign(tops, self.weight_scale.detach())

    @paddle.no_grad()
    def follow_input(self, top: Tensor, applied: Tensor) -> None:
        count = _MOVING_RATE * self.input_count + 1
        scale = self.input_scale + (top - self.input_scale) / count
        if (alpha := self._alpha()) is not None:  # so a finished model needs only its scale
            scale = scale.minimum(alpha)
        for old, new in ((self.input_scale, scale), (self.input_count, count)):
            paddle.assign(paddle.where(applied, new, old), old.detach())

    def _alpha(self) -> Tensor | None:
        if self.bound is None:
            return None
        # The gradient is that of alpha itself, so that the unit does not swell the clip norm.
        value = (self.bound.detach() * _BOUND_UNIT).clip(min=1e-3)
        return value + (self.bound - self.bound.detach())


class _Dequantizer(Layer):
    """Takes a quantizer's place beside an int8 weight."""

    def __init__(self, quantizer: Quantizer, weight_step: np.ndarray) -> None:
        super().__init__()
        self.levels = levels_of(quantizer.config.activation_bits)
        self.weight_step, scale = _constant(weight_step), quantizer.input_scale.numpy()
        self.input_step = _constant(scale / np.float32(self.levels)) if scale > 0 else None

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self.used_input(x), self.used_weight(weight)

    def used_input(self, x: Tensor) -> Tensor:
        if self.input_step is None:
            return x
        return (x / self.input_step).clip(-self.levels, self.levels).round() * self.input_step

    def used_weight(self, weight: Tensor) -> Tensor:
        return paddle.cast(weight, "float32") * self.weight_step


def quantized_layers(model: nn.Layer) -> list[tuple[Linear, Quantizer]]:
    layers = (layer for layer in model.sublayers() if isinstance(layer, Linear))
    return [(layer, layer.quantizer) for layer in layers if isinstance(layer.quantizer, Quantizer)]


def _constant(values: np.ndarray) -> Tensor:
    return EagerParamBase.from_tensor(paddle.to_tensor(values), trainable=False)
