"""The transformer. This one definition trains in every layout, decodes, and is exported."""

import numpy as np
from paddle import Tensor

from fleetx import ops
from fleetx.distributed.mappings import (
    context_parallel_slice,
    copy_to_tensor_parallel,
    reduce_over_context,
)
from fleetx.distributed.mesh import Layout
from fleetx.models.block import Block, layer_input_name
from fleetx.nn import Blocks, Embedding, Residual
from fleetx.nn.context import WHOLE_ROWS, Context
from fleetx.nn.embedding import ClassifierHead, VocabParallelEmbedding
from fleetx.nn.layer import Layer, mark_sequence_parallel, rows_at, spread_rows
from fleetx.nn.layer_inputs import LayerEmbedding
from fleetx.nn.norm import Norm
from fleetx.ops import dropout_add, join_channels, split_channels, split_evenly, to_device
from fleetx.spec.transformer import EMBEDDINGS, TransformerSpec

_MOST_NEEDED = 0.75  # of the tokens; beyond this share, picking them out gains too little


class Transformer(Layer):
    """The whole model, or the layers of one pipeline stage."""

    def __init__(
        self, spec: TransformerSpec, layout: Layout, fuses_qkv: bool = True, flash: bool = True
    ) -> None:
        super().__init__()
        self.spec, self.layout = spec, layout
        first, last = spec.embedding_tensors(), spec.head_tensors()
        cap = spec.final_logit_softcapping
        if layout.is_first_stage or (layout.is_last_stage and first["words"].tied):
            self.words = VocabParallelEmbedding(first["words"], layout, cap)
        self.positions = self.layer_embedding = None
        if layout.is_first_stage and "positions" in first:
            self.positions = Embedding(first["positions"], layout)
            mark_sequence_parallel(self.positions, layout)
        if layout.is_first_stage and "layer_words" in first:
            self.layer_embedding = LayerEmbedding(first, layout, spec.norm_epsilon)
        dropout, scale = spec.hidden_dropout_prob, spec.embedding_scale
        self.dropout = Residual(f"{EMBEDDINGS}.dropout", dropout, layout, scale)
        self.blocks = Blocks(
            spec.num_layers,
            lambda index: Block(spec, index, layout, fuses_qkv, flash),
            layout.placing(spec),
            spec.recomputes_attention,
        )
        if layout.is_last_stage:
            self.norm = Norm(last["norm"], layout, spec.norm_epsilon)
            mark_sequence_parallel(self.norm, layout)
            if "score" in last:
                self.score = ClassifierHead(last["score"], layout)
            if "lm_head" in last:
                self.lm_head = VocabParallelEmbedding(last["lm_head"], layout, cap)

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
        needed: np.ndarray | None = None,
    ) -> Tensor:
        """The hidden states after one pipeline chunk. The first embeds `tokens[batch, length]`.

        `needed` marks the tokens whose last states the caller reads. The others' may be zeros.
        """
        hidden = self.embed(tokens, context) if chunk == 0 else hidden
        if needed is None or not self._skips(needed, chunk):
            return self.run_blocks(hidden, context, chunk)
        # A rank that needs no token still takes one, so that all ranks use the same weights.
        places = np.flatnonzero(needed) if needed.any() else np.zeros(1, np.int64)
        rows = self.run_blocks(hidden, context, chunk, places)[0]
        return spread_rows(rows, places, needed.shape)

    def forward_at(
        self, tokens: np.ndarray, places: np.ndarray, context: Context = WHOLE_ROWS
    ) -> Tensor:
        """For inference: the last hidden states of only these tokens, as [places, width]."""
        return self.run_blocks(self.embed(tokens, context), context, 0, places)[0]

    def embed(self, tokens: np.ndarray, context: Context = WHOLE_ROWS) -> Tensor:
        """The stream: the hidden states, and beside them any inputs of single blocks."""
        hidden = self.words(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(context.positions(hidden, self.layout))
        hidden = self.dropout(None, hidden, context)
        if self.layer_embedding is None:
            return hidden
        return join_channels(hidden, self.layer_embedding(tokens, hidden))

    def run_blocks(
        self, stream: Tensor, context: Context, chunk: int = 0, places: np.ndarray | None = None
    ) -> Tensor:
        """From a chunk's stream to the next chunk's, or to the last hidden states.

        The stream is one tensor, so a pipeline sends it and a replay takes it like any other.
        """
        spec = self.spec
        if not spec.hidden_size_per_layer_input:
            return self.blocks(stream, chunk, context, places)
        hidden, inputs = split_channels(stream, spec.hidden_size)
        each = enumerate(split_evenly(inputs, spec.num_layers))
        beside = {layer_input_name(index): own for index, own in each}
        hidden = self.blocks(hidden, chunk, context, places, beside)
        return hidden if self.layout.is_last_chunk(chunk) else join_channels(hidden, inputs)

    def cross_entropy(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """Summed over the labels that are not negative."""
        return self.head.cross_entropy(self._for_head(hidden), labels)

    def log_probs(self, hidden: Tensor, labels: np.ndarray, temperature: float = 1) -> Tensor:
        """Each label's, with a gradient. A negative label gets 0."""
        return self.head.log_probs(self._for_head(hidden), labels, temperature)

    def target_log_probs(
        self, hidden: Tensor, labels: np.ndarray, temperature: float = 1
    ) -> Tensor:
        """[targets], on every context-parallel rank, from the labels of all of them."""
        own, (places, is_own) = context_parallel_slice(labels, self.layout), self._targets(labels)
        found = self.log_probs(hidden, own, temperature).flatten().gather(to_device(places))
        return reduce_over_context(found * to_device(is_own.astype(np.float32)), self.layout)

    def target_states(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """Likewise [targets, width]: the input of the head."""
        places, is_own = self._targets(labels)
        states = self._head_inputs(hidden, places)
        if self.layout.sep.size == 1:
            return states
        own = states * to_device(is_own[:, None]).astype(states.dtype)
        return reduce_over_context(own, self.layout)

    def divergence(
        self,
        hidden: Tensor,
        labels: np.ndarray,
        label_weights: np.ndarray,
        teacher: "Transformer",
        its_states: Tensor,
        how: ops.Divergence,
    ) -> ops.DivergenceSums:
        """Over this rank's targets. The weights and the teacher's states are of all targets."""
        places, is_own = self._targets(labels)
        # A rank without a target still takes one, so that all ranks use the same weights.
        own = np.flatnonzero(is_own) if is_own.any() else np.zeros(1, np.int64)
        if len(own) < len(places):
            its_states = its_states.gather(to_device(own))
        targets = np.where(is_own, labels[labels >= 0], -1)[own]
        states = self._head_inputs(hidden, places[own])
        given = targets, label_weights[own], teacher.head, its_states, how
        return self.head.divergence(states, *given)

    def classify(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        """From the tokens at these places of a packed row to [places, classes]."""
        return self.score(self._for_head(hidden), places)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """From [rows, width] to this rank's part of the logits, of tokens or of classes."""
        head = self.score if self.spec.num_classes else self.head
        return head.own_logits(self._for_head(hidden))

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of [rows, width], its label's log-probability and the likeliest token."""
        return self.head.scores(self._for_head(hidden), labels)

    def _skips(self, needed: np.ndarray, chunk: int) -> bool:
        """Whether only the needed tokens pass the last MLP."""
        # Sequence parallelism would have to divide them among its ranks anew.
        if self.layout.sequence_parallel or not self.layout.is_last_chunk(chunk):
            return False
        return needed.mean() <= _MOST_NEEDED and not self.blocks.chunks[chunk][-1].needs_all_tokens

    def _targets(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's place among its context-parallel rank's tokens, and whether that is ours."""
        length = labels.shape[1] // self.layout.sep.size
        rows, columns = np.nonzero(labels >= 0)
        owners, columns = np.divmod(columns, length)
        return rows * length + columns, owners == self.layout.sep.rank

    def _head_inputs(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        return rows_at(copy_to_tensor_parallel(self._for_head(hidden), self.layout), places)

    def _for_head(self, hidden: Tensor) -> Tensor:
        scaling = 1 if self.spec.num_classes else self.spec.logits_scaling
        return dropout_add(self.norm(hidden), None, None, None, 1 / scaling)
