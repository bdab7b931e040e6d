"""Traces the transformer into a static graph of stock operators, for any batch and length."""

from pathlib import Path

import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.models.transformer import Transformer
from fleetx.nn.context import AttentionLayer, Context


def save_graph(model: Transformer, stem: Path) -> None:
    spec = model.spec
    tokens = [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")]
    shape = [2, None, spec.key_value_heads, None, spec.head_size]
    pasts = [InputSpec(shape, "float32", f"past_{n}") for n in range(spec.num_layers)]
    # Only Paddle's own attribute look-up turns a parameter into a value of the graph.
    for layer in model.sublayers():
        for name, _ in layer.named_parameters(include_sublayers=False):
            vars(layer).pop(name, None)
    graph = _Graph(model)
    graph.eval()
    paddle.jit.save(graph, str(stem), input_spec=[*tokens, [] if spec.num_classes else pasts])


class _Graph(nn.Layer):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, pasts: list[Tensor]
    ) -> list[Tensor]:
        return _trace(self.model, input_ids, attention_mask, pasts)


@paddle.jit.not_to_static  # no branch depends on a tensor, so Paddle need not rewrite the code
def _trace(model: Transformer, tokens: Tensor, mask: Tensor, pasts: list[Tensor]) -> list[Tensor]:
    """The logits at each row's last real token, and a language model's longer KV cache."""
    context = _PaddedContext(tokens, mask, pasts)
    hidden = model(tokens, context)
    last = paddle.stack([paddle.arange(paddle.shape(hidden)[0]), context.counts.argmax(1)], 1)
    return [model.own_logits(paddle.gather_nd(hidden, last)), *context.presents]


class _PaddedContext(Context):
    """Rows are padded at either end, and the KV cache is an input and an output of the graph."""

    def __init__(self, tokens: Tensor, mask: Tensor, pasts: list[Tensor]) -> None:
        total = paddle.shape(mask)[1]
        keys, queries = paddle.arange(total), paddle.arange(total - paddle.shape(tokens)[1], total)
        self._visible = mask.unsqueeze([1, 2, 3]) * (keys <= queries.unsqueeze(1)).astype("int64")
        # For each token, the real tokens up to it; 0 for padding.
        self._all_counts = mask.cumsum(1) * mask
        self.counts = self._all_counts.index_select(queries, 1)
        self._pasts = pasts
        self._biases: dict[int | None, Tensor] = {}  # by window
        self.presents: list[Tensor] = []

    def positions(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.rotary_positions()

    def rotary_positions(self) -> Tensor:
        return (self.counts - 1).clip(0)

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        queries, key, value = ops.by_head(qkv)
        if self._pasts:
            past = self._pasts[len(self.presents)]
            self.presents.append(known := paddle.concat([past, paddle.stack([key, value])], 3))
            key, value = known[0], known[1]
        return ops.biased_attention(queries, key, value, self._bias(layer.window))

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            visible = self._visible
            if window:
                ages = self.counts.unsqueeze([1, 2, 4]) - self._all_counts.unsqueeze([1, 2, 3])
                visible = visible * (ages < window).astype("int64")
            self._biases[window] = (1 - visible).astype("float32") * -1e30
        return self._biases[window]
