"""Instruction tuning."""

from collections.abc import Iterable, Iterator

from paddle import Tensor

from fleetx.config.data_section import Split
from fleetx.data.finetuning.instructions import Lessons
from fleetx.data.finetuning.packing import Example, PackedBatch, PackedSamples
from fleetx.data.readers.chats import Row
from fleetx.engine.module import Losses
from fleetx.modules.answers import AnswerModule


class InstructionModule(AnswerModule):
    def build_data(self, split: Split) -> PackedSamples | None:
        packs = self.config.data.section(split).dataset.pack
        return self.samples_of(split, Lessons, _one_by_one, PackedSamples, packs)

    def losses(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        labels = self.own_part(batch.labels)
        return Losses(self.model.cross_entropy(hidden, labels), int((labels >= 0).sum()))


def _one_by_one(lessons: Lessons, rows: Iterable[Row], length: int) -> Iterator[list[Example]]:
    return ([example] for example in lessons.examples(rows, length))
