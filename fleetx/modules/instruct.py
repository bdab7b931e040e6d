"""Instruction tuning."""

from functools import cached_property
from typing import Any

from paddle import Tensor

from fleetx.checkpoint.lookup import resumed_run
from fleetx.common.console import log
from fleetx.config.data_section import Split
from fleetx.config.fields import value_at
from fleetx.data.finetuning.dataset import FinetuneData
from fleetx.data.finetuning.instructions import Lessons, read_rows
from fleetx.data.finetuning.packing import Example, PackedBatch, PackedSamples, pack
from fleetx.data.finetuning.released import released_examples
from fleetx.engine.module import Losses
from fleetx.modules.answers import AnswerModule

_READING = "tokenized as whole texts"


class InstructionModule(AnswerModule):
    def build_data(self, split: Split) -> PackedSamples | None:
        data = FinetuneData(self.config, split)
        if not (rows := data.rows(read_rows)):
            return None
        if self._began_in_first_release:
            tokenizer = self.template.tokenizer
            return _samples(data, released_examples(rows, data.dataset, tokenizer, data.length))
        lessons = Lessons(data.name, data.dataset, self.template)
        samples = _samples(data, lessons.examples(rows, data.length))
        self.introduce(lessons, split)
        return samples

    def losses(self, batch: PackedBatch, hidden: Tensor) -> Losses:
        labels = self.own_part(batch.labels)
        return Losses(self.model.cross_entropy(hidden, labels), int((labels >= 0).sum()))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {_READING: not self._began_in_first_release or None}

    @cached_property
    def _began_in_first_release(self) -> bool:
        stored = resumed_run(self.config, self.layout.control) if self.trains else {}
        identity = value_at(stored, "state.identity") or {}
        began = bool(identity) and not identity.get(_READING)
        if began:
            log.info("this run goes on with its examples as version 0.1 tokenized them")
        return began


def _samples(data: FinetuneData, examples: list[Example]) -> PackedSamples:
    sequences = pack(examples, data.length) if data.dataset.pack else [[x] for x in examples]
    return data.samples(sequences, PackedSamples)
