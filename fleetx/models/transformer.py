"""The transformer. This one definition trains in every layout, decodes, and is exported."""

import numpy as np
import paddle
from paddle import Tensor

from fleetx.distributed.mappings import context_parallel_slice, reduce_over_context
from fleetx.distributed.mesh import Layout
from fleetx.nn import MLP, Blocks, Embedding, Residual, Rotary, SelfAttention
from fleetx.nn.classifier import ClassifierHead
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.embedding import VocabParallelEmbedding
from fleetx.nn.layer import Layer, mark_sequence_parallel, rows_at
from fleetx.nn.moe import MoE
from fleetx.nn.norm import Norm, PreNorm
from fleetx.ops import to_device
from fleetx.spec.block import expert_key
from fleetx.spec.model import Tensors
from fleetx.spec.tensor import TensorSpec
from fleetx.spec.transformer import BLOCKS, EMBEDDINGS, TransformerSpec


class Block(Layer):
    def __init__(
        self, spec: TransformerSpec, index: int, layout: Layout, fuses_qkv: bool, flash: bool
    ) -> None:
        super().__init__()
        tensors, dropout = spec.block_tensors(index), spec.hidden_dropout_prob
        scale = spec.residual_multiplier
        qk_norms = [tensors[key] for key in ("q_norm", "k_norm") if key in tensors]
        self.norm1 = PreNorm(tensors["norm1"], layout, spec.norm_epsilon)
        self.attention = SelfAttention(
            tensors["qkv_proj"],
            tensors["out_proj"],
            layout,
            rotary=Rotary(spec.rope, layout, qk_norms, spec.norm_epsilon) if spec.rope else None,
            window=spec.window_of(index),
            dropout=spec.attention_probs_dropout_prob,
            fuses_qkv=fuses_qkv,
            flash=flash,
            recompute=layout.recompute_of(index),
        )
        self.add_attention = Residual(f"{BLOCKS}.{index}.dropout1", dropout, layout, scale)
        self.norm2 = PreNorm(tensors["norm2"], layout, spec.norm_epsilon)
        self.mlp = _feed_forward(spec, tensors, layout)
        self.add_mlp = Residual(f"{BLOCKS}.{index}.dropout2", dropout, layout, scale)

    def forward(self, x: Tensor, context: Context) -> Tensor:  # [batch, length, width]
        x = self.add_attention(x, self.attention(self.norm1(x), context), context)
        return self.add_mlp(x, self.mlp(self.norm2(x)), context)

    def forward_at(self, x: Tensor, context: Context, places: np.ndarray) -> Tensor:
        """For inference: [places, width] of the result. The other tokens skip the MLP."""
        x = self.add_attention(x, self.attention(self.norm1(x), context))
        x = rows_at(x, places)[None]
        return self.add_mlp(x, self.mlp(self.norm2(x)))[0]

    def is_replayable(self) -> bool:
        return True


def _feed_forward(spec: TransformerSpec, tensors: Tensors, layout: Layout) -> Layer:
    def layers(expert: int | None) -> tuple[TensorSpec, TensorSpec]:
        return tensors[expert_key(expert, "linear1")], tensors[expert_key(expert, "linear2")]

    if spec.moe is None:
        return MLP(*layers(None), layout, spec.activation)
    experts = [layers(expert) for expert in range(spec.moe.num_experts)]
    return MoE(spec.moe, tensors["router"], experts, layout, spec.activation, spec.num_layers)


class Transformer(Layer):
    """The whole model, or the layers of one pipeline stage."""

    def __init__(
        self, spec: TransformerSpec, layout: Layout, fuses_qkv: bool = True, flash: bool = True
    ) -> None:
        super().__init__()
        self.spec, self.layout = spec, layout
        first, last = spec.embedding_tensors(), spec.head_tensors()
        if layout.is_first_stage or (layout.is_last_stage and first["words"].tied):
            self.words = VocabParallelEmbedding(first["words"], layout)
        self.positions = None
        if layout.is_first_stage and "positions" in first:
            self.positions = Embedding(first["positions"], layout)
            mark_sequence_parallel(self.positions, layout)
        dropout, scale = spec.hidden_dropout_prob, spec.embedding_multiplier
        self.dropout = Residual(f"{EMBEDDINGS}.dropout", dropout, layout, scale)
        self.blocks = Blocks(
            spec.num_layers,
            lambda index: Block(spec, index, layout, fuses_qkv, flash),
            layout,
            spec.recomputes_attention,
        )
        if layout.is_last_stage:
            self.norm = Norm(last["norm"], layout, spec.norm_epsilon)
            mark_sequence_parallel(self.norm, layout)
            if "score" in last:
                self.score = ClassifierHead(last["score"], layout)
            if "lm_head" in last:
                self.lm_head = VocabParallelEmbedding(last["lm_head"], layout)

    @property
    def head(self) -> VocabParallelEmbedding:
        """A language model's output table."""
        return self.words if self.spec.tie_word_embeddings else self.lm_head

    def forward(
        self,
        tokens: np.ndarray,
        context: Context = WHOLE_ROWS,
        chunk: int = 0,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """The hidden states after one pipeline chunk. The first embeds `tokens[batch, length]`."""
        return self.blocks(self.embed(tokens, context) if chunk == 0 else hidden, chunk, context)

    def forward_at(
        self, tokens: np.ndarray, places: np.ndarray, context: Context = WHOLE_ROWS
    ) -> Tensor:
        """For inference: the last hidden states of only these tokens, as [places, width]."""
        hidden, (*earlier, last) = self.embed(tokens, context), self.blocks.chunks[0]
        for block in earlier:
            hidden = block(hidden, context)
        return last.forward_at(hidden, context, places)

    def embed(self, tokens: np.ndarray, context: Context = WHOLE_ROWS) -> Tensor:
        hidden = self.words(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(context.positions(hidden, self.layout))
        return self.dropout(None, hidden, context)

    def cross_entropy(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """Summed over the labels that are not negative."""
        return self.head.cross_entropy(self._for_head(hidden), labels)

    def log_probs(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """Each label's, with a gradient. A negative label gets 0."""
        return self.head.log_probs(self._for_head(hidden), labels)

    def target_log_probs(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """[targets], on every context-parallel rank, from the labels of all of them."""
        own = context_parallel_slice(labels, self.layout)
        rows, columns = np.nonzero(labels >= 0)
        owners, columns = np.divmod(columns, own.shape[1])
        places = to_device(rows * own.shape[1] + columns)
        is_own = to_device((owners == self.layout.sep.rank).astype(np.float32))
        found = self.log_probs(hidden, own).flatten().gather(places)
        return reduce_over_context(found * is_own, self.layout)

    def classify(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        """From the tokens at these places of a packed row to [places, classes]."""
        return self.score(self._for_head(hidden), places)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """From [rows, width] to this rank's part of the logits, of tokens or of classes."""
        return (self.score if self.spec.num_classes else self.head).own_logits(
            self._for_head(hidden)
        )

    def logits(self, hidden: Tensor) -> np.ndarray:
        """From [rows, width] to [rows, tokens], on every rank."""
        return self.gather_logits(self.own_logits(hidden))

    def gather_logits(self, own: Tensor) -> np.ndarray:
        if self.layout.mp.size > 1:
            own = paddle.concat(self.layout.mp.all_gather(own).unbind(), 1)
        return own.numpy()[:, : self.spec.vocab_size]

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of [rows, width], its label's log-probability and the likeliest token."""
        return self.head.scores(self._for_head(hidden), labels)

    def _for_head(self, hidden: Tensor) -> Tensor:
        scaling = 1 if self.spec.num_classes else self.spec.logits_scaling
        return self.norm(hidden) if scaling == 1 else self.norm(hidden) * (1 / scaling)
