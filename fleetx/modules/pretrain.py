"""Next-token pretraining."""

from paddle import Tensor

from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.samples import Samples
from fleetx.data.windows import TokenBatch
from fleetx.distributed.flow import own_segment
from fleetx.distributed.layout import Layout
from fleetx.engine.module import Losses
from fleetx.modules.gpt_training import GPTTraining
from fleetx.modules.pretrain_data import PretrainData


class GPTModule(GPTTraining):
    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        self._data = PretrainData(config, self.setup, layout.control)

    def build_data(self, split: Split) -> Samples | None:
        return self._data.samples(split)

    def step_chunk(self, batch: TokenBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens, labels = (own_segment(ids, self.layout) for ids in batch)
        hidden = self.model(self.model.embed(tokens) if chunk == 0 else hidden, chunk)
        if chunk < self.layout.chunk_count - 1:
            return hidden  # [batch, length, width]
        return Losses(self.model.loss_sum(hidden, labels), int((labels >= 0).sum()))
