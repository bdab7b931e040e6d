"""Mixed precision, which is Paddle's AMP on a GPU and nothing on a CPU."""

from contextlib import AbstractContextManager, nullcontext

import paddle
from paddle import nn

from fleetx.config.schema import MixedPrecisionConfig

# Paddle would otherwise cast the whole embedding table to float32 for every look-up.
_LOOKUPS = {"lookup_table", "lookup_table_v2"}


class Precision:
    def __init__(self, config: MixedPrecisionConfig, on_gpu: bool) -> None:
        self.config = config
        self.is_mixed = config.enable and on_gpu
        self.has_masters = self.is_mixed and config.level == "O2"
        scales = self.is_mixed and config.dtype == "float16"
        self.initial_loss_scale = config.scale_loss if scales else None

    def __str__(self) -> str:
        return f"{self.config.dtype}, {self.config.level}" if self.is_mixed else "float32"

    def cast_weights(self, model: nn.Layer) -> None:
        kept = [layer for layer in model.sublayers() if getattr(layer, "keeps_float32", False)]
        paddle.amp.decorate(model, level="O2", dtype=self.config.dtype, excluded_layers=kept)

    def autocast(self) -> AbstractContextManager[None]:
        if not self.is_mixed:
            return nullcontext()
        black, white = set(self.config.custom_black_list), set(self.config.custom_white_list)
        if self.has_masters:
            white |= _LOOKUPS - black
        return paddle.amp.auto_cast(
            custom_white_list=white,
            custom_black_list=black,
            level=self.config.level,
            dtype=self.config.dtype,
        )
