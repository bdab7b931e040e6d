"""Next-token pretraining."""

import math
from typing import Any

from paddle import Tensor

from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.pretraining.dataset import PretrainData, needs_tokenizer
from fleetx.data.pretraining.token_bytes import ByteCounter
from fleetx.data.pretraining.windows import TokenBatch
from fleetx.data.samples import Samples
from fleetx.distributed.mappings import context_parallel_slice
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses
from fleetx.models.setup import set_up
from fleetx.modules.base import TransformerModule
from fleetx.nn.context import WHOLE_ROWS, PackedContext


class GPTModule(TransformerModule):
    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(set_up(config, layout.control, needs_tokenizer(config)), layout)
        self._data = PretrainData(self.config, self.setup.tokenizer, layout.control)
        self._bytes = self.setup.tokenizer and ByteCounter(self.setup.tokenizer)

    def build_data(self, split: Split) -> Samples | None:
        return self._data.samples(split)

    def step_chunk(self, batch: TokenBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens, labels = (context_parallel_slice(ids, self.layout) for ids in batch[:2])
        context = WHOLE_ROWS if batch.starts is None else PackedContext.of_documents(batch.starts)
        hidden = self.model(tokens, context, chunk, hidden)
        if not self.layout.is_last_chunk(chunk):
            return hidden  # [batch, length, width]
        total, counter = self.model.cross_entropy(hidden, labels), self._bytes
        terms = {"bytes": counter.count(labels)} if counter and not self.model.training else {}
        return Losses(total, int((labels >= 0).sum()), terms=terms)

    def summarize(self, scores: dict[str, Any]) -> dict[str, Any]:
        if bytes_per_token := scores.pop("bytes", 0):
            scores["bits_per_byte"] = scores["loss"] / math.log(2) / bytes_per_token
        return scores
