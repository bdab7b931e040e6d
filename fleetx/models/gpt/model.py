"""The whole model, or the layers of one pipeline stage."""

from functools import cached_property

import numpy as np
from paddle import Tensor, nn

from fleetx import ops
from fleetx.config.schema import ModelConfig
from fleetx.data.packing import PackedBatch
from fleetx.distributed import flow
from fleetx.distributed.layout import Layout
from fleetx.models.gpt.attention import Context
from fleetx.models.gpt.block import Block
from fleetx.models.gpt.sizes import SCORE, padded_vocabulary
from fleetx.models.layers import Classifier, LayerNorm, PositionEmbedding, Residual, TiedEmbedding


class GPT(nn.Layer):
    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        super().__init__()
        assert config.vocab_size, "the module resolves the vocabulary first"
        width, std = config.hidden_size, config.initializer_range
        self.layout, predicts_tokens = layout, config.num_classes is None
        self._is_plain = layout.world.size == 1 and not config.use_recompute
        if layout.is_first_stage or (layout.is_last_stage and predicts_tokens):
            sizes = config.vocab_size, padded_vocabulary(config, layout.mp.size), width
            self.words = TiedEmbedding(
                "gpt.embeddings.word_embeddings", *sizes, std, layout, is_head=predicts_tokens
            )
        if layout.is_first_stage:
            length = config.max_position_embeddings
            self.positions = PositionEmbedding(
                "gpt.embeddings.position_embeddings", length, width, std, layout
            )
            self.dropout = Residual("gpt.embeddings.dropout", config.hidden_dropout_prob, layout)
        self.chunks = nn.LayerDict()
        for chunk in layout.own_chunks:
            layers = layout.layers_of(chunk, config.num_layers)
            self.chunks[str(chunk)] = nn.LayerList(Block(i, config, layout) for i in layers)
        if layout.is_last_stage:
            self.norm = LayerNorm("gpt.decoder.norm", width)
            if config.num_classes:
                self.score = Classifier(SCORE, width, config.num_classes, layout)

    def embed(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Tensor:
        """[batch, length] to [batch, length, width]."""
        hidden = self.words(tokens)
        if positions is None:
            _, positions = flow.token_places(hidden, self.layout)
        return self.dropout(self.positions(hidden, positions), None, None, None)

    def embed_packed(self, batch: PackedBatch) -> Tensor:
        hidden = self.words(flow.own_segment(batch.tokens[None], self.layout))
        _, places = flow.token_places(hidden, self.layout)
        return self.dropout(self.positions(hidden, batch.positions[places]), None, None, batch)

    def forward(self, hidden: Tensor, chunk: int = 0, context: Context = None) -> Tensor:
        """Runs one chunk of blocks. Without a pipeline, chunk 0 has them all."""
        if self._is_plain and self.training and context is None:
            return self._replay(hidden)
        return self._blocks(hidden, chunk, context)

    def at(self, hidden: Tensor, places: np.ndarray, context: Context = None) -> Tensor:
        """For inference: the result of all blocks at only these tokens, as [places, width]."""
        *earlier, last = self.chunks["0"]
        for block in earlier:
            hidden = block(hidden, context)
        return last.at(hidden, context, places)

    @cached_property
    def _replay(self) -> ops.TrainingReplay:
        return ops.TrainingReplay(self._blocks, self.chunks.parameters())

    def _blocks(self, hidden: Tensor, chunk: int = 0, context: Context = None) -> Tensor:
        for block in self.chunks[str(chunk)]:
            hidden = block(hidden, context)
        return hidden

    def loss_sum(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """The summed cross entropy over the labels that are not negative."""
        return self.words.loss_sum(self.norm(hidden), labels)

    def classify(self, hidden: Tensor, places: np.ndarray) -> Tensor:
        """The tokens at these places of a packed row to [places, classes]."""
        return self.score(self.norm(hidden), places)

    def logits(self, hidden: Tensor) -> np.ndarray:
        """[rows, width] to [rows, tokens]."""
        return self.words.logits(self.norm(hidden))

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of [rows, width], its label's log-probability and the likeliest token."""
        return self.words.scores(self.norm(hidden), labels)
