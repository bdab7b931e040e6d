"""Next-token pretraining."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.data.pretraining.windows import TokenBatch
from fleetx.engine.module import Losses
from fleetx.objectives.objective import Objective


class Pretrain(Objective):
    rows = "text"

    def loss(self, batch: TokenBatch, hidden: Tensor) -> Losses:
        losses = self.cross_entropy(batch, hidden)
        if self.model.training or not self.setup.tokenizer:
            return losses
        return replace(losses, terms={"bytes": self._bytes_of(self.own_part(batch.labels))})

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Bits per byte are comparable between tokenizers, unlike the loss."""
        if bytes_per_token := scores.pop("bytes", 0):
            scores["bits_per_byte"] = scores["loss"] / math.log(2) / bytes_per_token
        return scores

    def _bytes_of(self, ids: np.ndarray) -> int:
        sizes = self._token_bytes
        ids = ids[(ids >= 0) & (ids < len(sizes))]
        for token in np.unique(ids[sizes[ids] < 0]).tolist():
            sizes[token] = len(self.tokenizer.bytes_of(token))
        return int(sizes[ids].sum())

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        sizes = np.full(self.tokenizer.vocab_size, -1)  # found when first needed
        sizes[[self.tokenizer.end_of_text, *self.tokenizer.prefix]] = 0  # no text holds them
        return sizes
