"""The whole model, or the layers of one pipeline stage."""

import numpy as np
from paddle import Tensor, nn

from fleetx.config.schema import ModelConfig
from fleetx.distributed.layout import Layout
from fleetx.models.gpt.block import Block
from fleetx.models.gpt.cache import KeyValueCache
from fleetx.models.gpt.sizes import padded_vocabulary
from fleetx.models.layers import LayerNorm, PositionEmbedding, Residual, TiedEmbedding


class GPT(nn.Layer):
    def __init__(self, config: ModelConfig, layout: Layout) -> None:
        super().__init__()
        assert config.vocab_size, "the module resolves the vocabulary first"
        width, std = config.hidden_size, config.initializer_range
        if layout.is_first_stage or layout.is_last_stage:
            padded = padded_vocabulary(config, layout.mp.size)
            self.words = TiedEmbedding(
                "gpt.embeddings.word_embeddings", config.vocab_size, padded, width, std, layout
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

    def embed(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Tensor:
        """[batch, length] to [batch, length, width]."""
        return self.dropout(self.positions(self.words(tokens), positions), None, None)

    def forward(self, hidden: Tensor, chunk: int = 0, cache: KeyValueCache | None = None) -> Tensor:
        """Runs one chunk of blocks. Without a pipeline, chunk 0 has them all."""
        for block in self.chunks[str(chunk)]:
            hidden = block(hidden, cache)
        return hidden

    def loss_sum(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        """The summed cross entropy over the labels that are not negative."""
        return self.words.loss_sum(self.norm(hidden), labels)

    def logits(self, hidden: Tensor) -> np.ndarray:
        """[rows, width] to [rows, tokens]."""
        return self.words.logits(self.norm(hidden))

    def scores(self, hidden: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of [rows, width], its label's log-probability and the likeliest token."""
        return self.words.scores(self.norm(hidden), labels)
