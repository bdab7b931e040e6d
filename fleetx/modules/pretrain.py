"""Next-token pretraining."""

from typing import Any

from paddle import Tensor

from fleetx.checkpoint.source import TensorSource
from fleetx.config.schema import Config, Split
from fleetx.data.samples import Samples
from fleetx.data.windows import TokenBatch
from fleetx.distributed.flow import own_segment
from fleetx.distributed.layout import Layout
from fleetx.engine.module import Losses, Module
from fleetx.models.gpt import GPT, sizes
from fleetx.modules.gpt_setup import GPTSetup
from fleetx.modules.pretrain_data import PretrainData


class GPTModule(Module):
    splits_model = True

    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        self.setup = GPTSetup(config, layout.world)
        self._data = PretrainData(config, self.setup)

    def build_model(self) -> GPT:
        return GPT(self.config.model, self.layout)

    def build_data(self, split: Split) -> Samples | None:
        return self._data.samples(split)

    def step(self, batch: TokenBatch) -> Losses:
        return self.step_chunk(batch, 0, None)  # without a pipeline there is one chunk

    def step_chunk(self, batch: TokenBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens, labels = (own_segment(ids, self.layout) for ids in batch)
        hidden = self.model(self.model.embed(tokens) if chunk == 0 else hidden, chunk)
        if chunk < self.layout.chunk_count - 1:
            return hidden  # [batch, length, width]
        return Losses(self.model.loss_sum(hidden, labels), int((labels >= 0).sum()))

    def identity(self) -> dict[str, Any]:
        keys = [*sizes.ARCHITECTURE, *(["pretrained"] if self.config.model.pretrained else [])]
        return {f"Model.{key}": getattr(self.config.model, key) for key in keys}

    def describe(self) -> dict[str, str]:
        return self.setup.describe()

    def flops_per_token(self) -> float:
        model = self.config.model
        length = self.config.data.train.dataset.max_seq_len or model.max_position_embeddings
        return sizes.training_flops_per_token(model, length)

    def initial_weights(self) -> TensorSource | None:
        return self.setup.pretrained.weights if self.setup.pretrained else None

    def assets(self) -> dict[str, bytes]:
        return self.setup.loaded_tokenizer.files() if self.setup.loaded_tokenizer else {}
