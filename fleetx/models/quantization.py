"""Quantization-aware training of the linear layers.

Paddle's quantized layers take their scales from one rank's tensors and from each micro-batch.
These take them from the whole weight and the whole step, so that no layout changes them.
"""

from dataclasses import replace

import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.config.schema import QuantizationConfig
from fleetx.distributed.layout import Layout
from fleetx.distributed.parameter import Spec, await_rows, create_parameter
from fleetx.distributed.shard import Shard
from fleetx.models.layers import Linear, PositionEmbedding, TiedEmbedding, linear_layers

# The endings of the stored tensors' names.
WEIGHT_SCALE, INPUT_SCALE = ".weight_scale", ".input_scale"
_INPUT_COUNT, _BOUND = ".input_scale_count", ".pact_alpha_thousands"
ENDINGS = (WEIGHT_SCALE, INPUT_SCALE, _INPUT_COUNT, _BOUND)

_MOVING_RATE = 0.9
_BOUND_UNIT = 1000.0  # stored in this unit, a bound moves that many times as fast as a weight
_COLUMNS, _ROWS = ("qkv_proj", "linear1"), ("out_proj", "linear2")
_KINDS = {"Linear": _COLUMNS + _ROWS, "ColumnParallelLinear": _COLUMNS, "RowParallelLinear": _ROWS}


def add_quantizers(model: nn.Layer, config: QuantizationConfig) -> None:
    chosen = {name for kind in config.quantizable_layer_type for name in _KINDS.get(kind, ())}
    for layer in linear_layers(model):
        block, *_, name = layer.path.removeprefix("gpt.decoder.layers.").split(".")
        if name in chosen and name not in config.skip_tensor_map.get(f"block_{block}", ()):
            layer.quantizer = Quantizer(layer, config)
    for layer in model.sublayers() if config.freeze_embedding else ():
        if isinstance(layer, TiedEmbedding | PositionEmbedding):
            layer.weight.stop_gradient = True


def update_scales(model: nn.Layer, layout: Layout, applied: Tensor) -> None:
    """Call it when the weights have changed. The step's inputs count only if it was `applied`."""
    pairs = [(x, x.quantizer) for x in linear_layers(model) if x.quantizer is not None]
    if not pairs:
        return
    tops = paddle.stack([quantizer.take_largest_input() for _, quantizer in pairs])
    tops = layout.replicas.max(layout.sharding.max(layout.mp.max(tops)))
    for (layer, quantizer), top in zip(pairs, tops.unbind(), strict=True):
        quantizer.measure_weight(layer)
        quantizer.follow_input(top, applied)


def round_weights(model: nn.Layer) -> None:
    """For a model that trains no more, whose passes then need not round them each time."""
    for layer in linear_layers(model):
        if (quantizer := layer.quantizer) is not None:
            paddle.assign(quantizer.rounded(layer.weight.detach()), layer.weight.detach())
            quantizer.rounds_weight = False


class Quantizer(nn.Layer):
    """Inputs stay in float until the first step has measured them."""

    keeps_float32 = True

    def __init__(self, layer: Linear, config: QuantizationConfig) -> None:
        super().__init__()
        self.config, self.rounds_weight = config, True
        self.by_channel = config.weight_quantize_type == "channel_wise_abs_max"

        def vector(ending: str, spec: Spec, trained: bool = False) -> Tensor:
            spec = replace(spec, shard=spec.shard.renamed(layer.path + ending), added=True)
            values = create_parameter([spec.shard.size], spec, layer.layout)
            values.stop_gradient = not trained
            return values

        single = Spec(Shard.whole("", [1]))
        self.weight_scale = vector(WEIGHT_SCALE, layer.bias.spec if self.by_channel else single)
        self.input_scale = vector(INPUT_SCALE, single)
        self.input_count = vector(_INPUT_COUNT, single)  # the weight of the average's past
        self.bound = None
        if config.activation_preprocess_type == "PACT":
            self.bound = vector(_BOUND, replace(single, mp_partial=True), trained=True)
            self.bound.set_value(paddle.full([1], config.pact_alpha / _BOUND_UNIT))
        self._tops: list[Tensor] = []  # a list, since Paddle would take a tensor for a buffer

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            self._tops.append(ops.column_abs_max(x).max(keepdim=True))
        x = ops.fake_quantize(x, self.input_scale, self.config.activation_bits, self._alpha())
        return x, self.rounded(weight) if self.rounds_weight else weight

    def rounded(self, weight: Tensor) -> Tensor:
        return ops.fake_quantize(weight, self.weight_scale, self.config.weight_bits)

    def take_largest_input(self) -> Tensor:
        tops, self._tops = self._tops, []
        return paddle.stack([paddle.zeros([1]), *tops]).max(0)

    def measure_weight(self, layer: Linear) -> None:
        await_rows(layer.weight)
        tops, layout = ops.column_abs_max(layer.weight), layer.layout
        tops = tops if self.by_channel else tops.max(keepdim=True)
        if layer.by_rows or not self.by_channel:
            tops = layout.mp.max(tops)
        if layout.sharding_stage == 3:
            tops = layout.sharding.max(tops)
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
