"""Instruction tuning."""

import numpy as np
from paddle import Tensor

from fleetx.config.data_section import Split
from fleetx.config.schema import Config
from fleetx.data.finetuning import instructions
from fleetx.data.finetuning.dataset import FinetuneData
from fleetx.data.finetuning.packing import PackedBatch, PackedSamples, pack
from fleetx.distributed.mappings import context_parallel_slice
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses
from fleetx.models.setup import ModelSetup, set_up
from fleetx.modules.base import TransformerModule
from fleetx.nn.context import PackedContext


class InstructionModule(TransformerModule):
    def __init__(self, config: Config, layout: Layout, trained: ModelSetup | None = None) -> None:
        """`trained` has the weights to evaluate."""
        super().__init__(trained or set_up(config, layout.control, needs_tokenizer=True), layout)

    def build_data(self, split: Split) -> PackedSamples | None:
        data = FinetuneData(self.config, split)
        if not (dialogues := data.rows(instructions.read_dialogues)):
            return None
        assert self.setup.tokenizer
        examples = instructions.to_examples(dialogues, self.setup.tokenizer, data.length)
        sequences = pack(examples, data.length) if data.dataset.pack else [[x] for x in examples]
        return data.samples(sequences)

    def step_chunk(self, batch: PackedBatch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        tokens = context_parallel_slice(batch.tokens[None], self.layout)
        hidden = self.model(tokens, PackedContext.of_examples(batch), chunk, hidden)
        if not self.layout.is_last_chunk(chunk):
            return hidden
        labels = np.full((1, len(batch.tokens)), -1, np.int64)
        labels[0, batch.scored] = batch.targets
        labels = context_parallel_slice(labels, self.layout)
        return Losses(self.model.cross_entropy(hidden, labels), int((labels >= 0).sum()))
