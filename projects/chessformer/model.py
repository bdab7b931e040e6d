"""A bidirectional transformer over the 64 squares and a token for each further fact."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx import nn
from projects.chessformer.encoding import FACTS, movers_view
from projects.chessformer.moves import KIND_OF, KINDS, MIRRORED, ORIGINS, STEPS, TARGETS
from projects.chessformer.spec import ChessSpec

_FACT_STARTS = np.cumsum([0, *FACTS.values()])[:-1]
_PLACES = np.arange(64) // 8 * 15 + np.arange(64) % 8
_STEP_BETWEEN = np.pad(_PLACES - _PLACES[:, None] + 112, (0, len(FACTS)), constant_values=STEPS - 1)


class Block(paddle.nn.Layer):
    def __init__(self, spec: ChessSpec, index: int, layout: nn.Layout) -> None:
        super().__init__()
        tensors, dropout = spec.block_tensors(index), spec.hidden_dropout_prob
        self.head_size = spec.hidden_size // spec.num_attention_heads
        self.norm1 = nn.LayerNorm(tensors["norm1"], layout)
        qkv = [tensors[name] for name in ("query", "key", "value")]
        self.qkv = nn.MergedColumnParallelLinear(qkv, layout)
        self.step_bias = nn.Embedding(tensors["step_bias"], layout)
        self.out = nn.RowParallelLinear(tensors["out"], layout)
        self.add_attention = nn.Residual(f"block{index}.1", dropout, layout)
        self.norm2 = nn.LayerNorm(tensors["norm2"], layout)
        self.gate_up = nn.MergedColumnParallelLinear([tensors["gate"], tensors["up"]], layout)
        self.down = nn.RowParallelLinear(tensors["down"], layout)
        self.add_mlp = nn.Residual(f"block{index}.2", dropout, layout)

    def forward(self, x: Tensor, context: object) -> Tensor:  # [batch, tokens, width]
        normed, x = self.norm1.open_branch(x)
        x = self.add_attention(x, self.out(self._attend(*self.qkv(normed))))
        normed, x = self.norm2.open_branch(x)
        gate, up = self.gate_up(normed)
        return self.add_mlp(x, self.down(F.silu(gate) * up))

    def _attend(self, *qkv: Tensor) -> Tensor:
        """With this rank's heads."""
        query, key, value = (
            part.unflatten(2, [-1, self.head_size]).transpose([0, 2, 1, 3]) for part in qkv
        )
        scores = paddle.matmul(query * self.head_size**-0.5, key, transpose_y=True)
        scores += self.step_bias(_STEP_BETWEEN).transpose([2, 0, 1])
        return paddle.matmul(F.softmax(scores), value).transpose([0, 2, 1, 3]).flatten(2)


class ChessFormer(paddle.nn.Layer):
    """The whole model, or the layers of one pipeline stage."""

    def __init__(self, spec: ChessSpec, layout: nn.Layout) -> None:
        super().__init__()
        self.layout = layout
        for name, table in spec.embedding_tensors().items():
            if layout.is_first_stage or (layout.is_last_stage and table.tied):
                self.add_sublayer(name, nn.Embedding(table, layout))
        self.blocks = nn.Blocks(spec.num_layers, lambda index: Block(spec, index, layout), layout)
        for name, tensor in spec.head_tensors().items() if layout.is_last_stage else ():
            kind = nn.LayerNorm if tensor.role == "norm" else nn.Linear
            self.add_sublayer(name, kind(tensor, layout))

    def forward(self, board: np.ndarray, facts: np.ndarray) -> tuple[Tensor, Tensor]:
        """Without a pipeline: logits [batch, moves] and values [batch], in float32."""
        return self.head(self.blocks(self.embed(board, facts)), facts)

    def embed(self, board: np.ndarray, facts: np.ndarray) -> Tensor:
        board, facts = movers_view(board, facts)
        squares = self.pieces(board) + self.squares(np.arange(64))
        tokens = self.facts(facts + _FACT_STARTS)
        # The side to move, which is the first fact, concerns every square.
        x = paddle.concat([squares + tokens[:, :1], tokens], 1)
        return nn.scatter_to_sequence_parallel(x, self.layout)

    def head(self, x: Tensor, facts: np.ndarray) -> tuple[Tensor, Tensor]:
        x = self.norm(nn.gather_from_sequence_parallel(x, self.layout))
        squares = x[:, :64]
        # A move's logit says how well its target, and its kind, suit its origin.
        pairs = paddle.matmul(self.origin(squares), self.target(squares), transpose_y=True)
        logits = pairs.flatten(1).gather(_ids(ORIGINS * 64 + TARGETS), 1) * x.shape[-1] ** -0.5
        logits += self.kind(squares).flatten(1).gather(_ids(ORIGINS * KINDS + KIND_OF), 1)
        whole, is_black = x.mean(1), paddle.to_tensor(facts[:, :1] == 1)
        logits = paddle.concat([logits, self.draw(whole)], 1)
        logits = paddle.where(is_black, logits.gather(_ids(np.array(MIRRORED)), 1), logits)
        return logits.astype("float32"), self.score(whole)[:, 0].astype("float32")


def _ids(values: np.ndarray) -> Tensor:
    return paddle.to_tensor(values.astype(np.int64))
