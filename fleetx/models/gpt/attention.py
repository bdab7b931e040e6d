"""Causal self-attention."""

import numpy as np
import paddle
from paddle import Tensor, nn

from fleetx import ops
from fleetx.config.schema import ModelConfig
from fleetx.distributed import flow
from fleetx.distributed.layout import Layout
from fleetx.distributed.shard import Shard
from fleetx.models.gpt.cache import KeyValueCache
from fleetx.models.layers import Linear, own_part, recomputed


class Attention(nn.Layer):
    """Everything up to the output projection. Each tensor-parallel rank has some of the heads."""

    def __init__(self, name: str, config: ModelConfig, layout: Layout, recompute: bool) -> None:
        super().__init__()
        self.site, self.config, self.layout, self.recompute = name, config, layout, recompute
        self.head_size = config.hidden_size // config.num_attention_heads
        # Fused or not, the projections are boxes of the same global tensor, so initial values and
        # checkpoints do not depend on the choice.
        outputs = [config.num_attention_heads, 3, self.head_size]
        weight = Shard.whole(f"{name}.qkv_proj.weight", [config.hidden_size, *outputs])
        bias = Shard.whole(f"{name}.qkv_proj.bias", outputs)
        weight, bias = own_part(weight, 1, layout), own_part(bias, 0, layout)
        parts = [(0, 3)] if config.fuse_attn_qkv else [(0, 1), (1, 1), (2, 1)]
        self.projections = nn.LayerList(
            Linear(weight.narrow(2, *part), bias.narrow(1, *part), config.initializer_range, layout)
            for part in parts
        )

    def forward(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        batch, length, _ = x.shape
        shape = [batch, length, -1, 3 // len(self.projections), self.head_size]
        parts = [project(x, with_bias=True).reshape(shape) for project in self.projections]
        qkv = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=3)
        if cache is not None:
            return cache.attend(self.site, qkv, self.config.use_flash_attn)
        qkv = flow.trade_heads_for_positions(qkv, self.layout.sep)
        mixed = recomputed(self._attend, qkv) if self.recompute else self._attend(qkv)
        return flow.trade_positions_for_heads(mixed, self.layout.sep)

    def _attend(self, qkv: Tensor) -> Tensor:  # [batch, length, heads, 3, head_size]
        mask, probability = None, self.config.attention_probs_dropout_prob
        if self.training and probability:
            batch, length, count = qkv.shape[:3]
            samples, heads, queries = np.ogrid[:batch, :count, :length]
            first = (self.layout.mp.rank * self.layout.sep.size + self.layout.sep.rank) * count
            mask = ops.DropoutMask(probability, self.site, samples, first + heads, queries)
        return ops.causal_attention(qkv, mask, flash=self.config.use_flash_attn)
