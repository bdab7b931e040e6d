"""GPT-2 in stock operators, for any batch and length. The tests hold it to the trained model."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.static import InputSpec

from fleetx.checkpoint.source import TensorSource
from fleetx.config.schema import ModelConfig, QuantizationConfig
from fleetx.distributed.shard import Shard
from fleetx.models.gpt.sizes import POSITIONS, SCORE, WORDS
from fleetx.models.quantization import INPUT_SCALE, WEIGHT_SCALE
from fleetx.ops.layer_norm import EPSILON
from fleetx.ops.quantize import levels_of


class _Stored(nn.Layer):
    def __init__(self, weights: TensorSource) -> None:
        super().__init__()
        self._weights = weights

    def read(self, name: str) -> np.ndarray:
        return self._weights.read(Shard.whole(name, self._weights.shapes[name]))

    def keep(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            self.register_buffer(name, paddle.to_tensor(np.ascontiguousarray(values)))


class _Norm(_Stored):
    def __init__(self, weights: TensorSource, path: str) -> None:
        super().__init__(weights)
        self.keep(weight=self.read(f"{path}.weight"), bias=self.read(f"{path}.bias"))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, EPSILON)


class _Linear(_Stored):
    def __init__(self, weights: TensorSource, path: str, rule: QuantizationConfig | None) -> None:
        super().__init__(weights)
        bias = self.read(f"{path}.bias").ravel()
        weight = self.read(f"{path}.weight").reshape(-1, len(bias))
        self.is_quantized, self.input_levels = False, 0
        if rule and path + WEIGHT_SCALE in weights.shapes:
            levels, self.is_quantized = levels_of(rule.weight_bits), True
            step = self.read(path + WEIGHT_SCALE).ravel() / np.float32(levels)
            steps = weight / np.where(step > 0, step, np.float32(1))
            weight = steps.round().clip(-levels, levels).astype(np.int8)
            self.keep(weight_step=step)
            if (scale := self.read(path + INPUT_SCALE)) > 0:
                self.input_levels = levels_of(rule.activation_bits)
                self.keep(input_step=scale / np.float32(self.input_levels))
        self.keep(weight=weight, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.is_quantized:
            weight = weight.astype("float32") * self.weight_step
        if self.input_levels:
            steps = (x / self.input_step).clip(-self.input_levels, self.input_levels)
            x = steps.round() * self.input_step
        return paddle.matmul(x, weight) + self.bias


class _Block(nn.Layer):
    def __init__(
        self, weights: TensorSource, path: str, config: ModelConfig, rule: QuantizationConfig | None
    ) -> None:
        super().__init__()
        self.heads, self.width = config.num_attention_heads, config.hidden_size
        self.norm1, self.norm2 = (_Norm(weights, f"{path}.norm{n}") for n in (1, 2))
        self.qkv_proj, self.out_proj, self.linear1, self.linear2 = (
            _Linear(weights, f"{path}.{name}", rule)
            for name in ("self_attn.qkv_proj", "self_attn.out_proj", "linear1", "linear2")
        )

    def forward(self, x: Tensor, hidden_keys: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        size = self.width // self.heads
        qkv = self.qkv_proj(self.norm1(x)).reshape([0, 0, self.heads, 3, size])
        qkv = qkv.transpose([3, 0, 2, 1, 4])  # [3, batch, heads, length, size]
        present = qkv[1:]
        if past is not None:
            present = paddle.concat([past, present], 3)
        scores = paddle.matmul(qkv[0] / math.sqrt(size), present[0], transpose_y=True)
        mixed = paddle.matmul(F.softmax(scores + hidden_keys), present[1])
        x = x + self.out_proj(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, self.width]))
        return x + self.linear2(F.gelu(self.linear1(self.norm2(x)), approximate=True)), present


class Graph(_Stored):
    def __init__(
        self, weights: TensorSource, config: ModelConfig, rule: QuantizationConfig | None
    ) -> None:
        super().__init__(weights)
        self.config, self.classifies = config, config.num_classes is not None
        self.keep(words=self.read(WORDS), positions=self.read(POSITIONS))
        if self.classifies:
            self.keep(score=self.read(SCORE))
        self.blocks = nn.LayerList(
            _Block(weights, f"gpt.decoder.layers.{n}", config, rule)
            for n in range(config.num_layers)
        )
        self.norm = _Norm(weights, "gpt.decoder.norm")

    def inputs(self) -> list[InputSpec | list[InputSpec]]:
        heads, layers = self.config.num_attention_heads, range(self.config.num_layers)
        shape = [2, None, heads, None, self.config.hidden_size // heads]
        pasts = [InputSpec(shape, "float32", f"past_{n}") for n in layers]
        tokens = [
            InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")
        ]
        return [*tokens, [] if self.classifies else pasts]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pasts: list[Tensor]
    ) -> list[Tensor]:
        """The logits at each row's last real token, and a language model's longer cache."""
        total = paddle.shape(attention_mask)[1]
        keys = paddle.arange(total)
        queries = paddle.arange(total - paddle.shape(input_ids)[1], total)
        visible = attention_mask.unsqueeze([1, 2]) * (keys <= queries.unsqueeze(1)).astype("int64")
        hidden_keys = (1 - visible).astype("float32") * -1e30
        counts = (attention_mask.cumsum(1) * attention_mask).index_select(queries, 1)

        x = F.embedding(input_ids, self.words) + F.embedding((counts - 1).clip(0), self.positions)
        presents = []
        for number, block in enumerate(self.blocks):
            x, present = block(x, hidden_keys, pasts[number] if pasts else None)
            presents.append(present)
        last = paddle.stack([paddle.arange(paddle.shape(x)[0]), counts.argmax(1)], 1)
        x = self.norm(paddle.gather_nd(x, last))
        if self.classifies:
            return [paddle.matmul(x, self.score)]
        return [paddle.matmul(x, self.words, transpose_y=True), *presents]
