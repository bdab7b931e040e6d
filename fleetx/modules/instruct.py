"""Instruction tuning."""

from paddle import Tensor

from fleetx.config.data_section import Split
from fleetx.data.finetuning.dataset import FinetuneData
from fleetx.data.finetuning.instructions import Lessons, read_rows
from fleetx.data.finetuning.packing import Example, PackedBatch, PackedSamples, pack
from fleetx.engine.module import Losses
from fleetx.modules.answers import AnswerModule


class InstructionModule(AnswerModule):
    def build_data(self, split: Split) -> PackedSamples | None:
        data = FinetuneData(self.config, split)
        if not (rows := data.rows(read_rows)):
            return None
        lessons = Lessons(data.name, data.dataset, self.template)
        samples = _samples(data, lessons.examples(rows, data.length))
        self.introduce(lessons, split)
        return samples

    def losses(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        labels = self.own_part(batch.labels)
        return Losses(self.model.cross_entropy(hidden, labels), int((labels >= 0).sum()))


def _samples(data: FinetuneData, examples: list[Example]) -> PackedSamples:
    sequences = pack(examples, data.length) if data.dataset.pack else [[x] for x in examples]
    return data.samples(sequences, PackedSamples)
