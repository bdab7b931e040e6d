"""The frozen models that an objective may ask: `Model.teacher`, and any other by its name."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from fleetx.checkpoint.publishing import tracing
from fleetx.common.errors import InputError
from fleetx.config.data_section import Split
from fleetx.config.objective_sections import TeacherConfig
from fleetx.config.objectives import TEACHER
from fleetx.data.samples import Samples
from fleetx.inference.frozen import FrozenModel
from fleetx.inference.loading import type_as_stored
from fleetx.models.frozen_setup import identity_of, set_up_frozen, stand_in_for, with_pinned_teacher
from fleetx.models.setup import ModelSetup
from fleetx.objectives.module import TransformerModule
from fleetx.spec.model import FrozenSizes


class WithTeachers(TransformerModule):
    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self.config = with_pinned_teacher(self.config, self.layout.control)
        self.setup = replace(self.setup, config=self.config)
        self._frozen: dict[str, FrozenModel] = {}
        self._longest = 0  # of the examples that the teacher may get

    @cached_property
    def teacher(self) -> FrozenModel:
        """For `prepare`: `Model.teacher`."""
        weight_type = self._teacher_keys.weight_type
        return FrozenModel(self._teacher_setup, self.layout, self.precision, weight_type)

    def frozen(self, name: str) -> FrozenModel:
        """For `prepare`: any `Model.pretrained` with our tokenizer. It is loaded once."""
        if name not in self._frozen:
            run, control = self.setup, self.layout.control
            setup = stand_in_for(run) if self.is_small_copy else set_up_frozen(name, run, control)
            self._frozen[name] = FrozenModel(setup, self.layout, self.precision)
        return self._frozen[name]

    def build_data(self, split: Split) -> Samples | None:
        if samples := super().build_data(split):
            longest, keys = samples.longest or samples.tokens_per_sample, self.config.model.distill
            longest += self.config.generation.max_dec_len if keys and keys.on_policy else 0
            self._longest = max(self._longest, min(longest, self.setup.spec.context_length))
        return samples

    def teacher_sizes(self) -> FrozenSizes | None:
        if not self.config.model.teacher:
            return None
        setup = self._teacher_setup
        return FrozenSizes(setup.spec, type_as_stored(setup.as_trained()))

    def identity(self) -> dict[str, Any]:
        if not self.config.model.teacher:
            return super().identity()
        return super().identity() | self._teacher_identity

    def describe(self) -> dict[str, str]:
        if not (keys := self.config.model.teacher):
            return super().describe()
        held = f", in {keys.weight_type}" if keys.weight_type else ""
        about = self._teacher_setup.describe()
        return super().describe() | {"teacher": f"{about['weights']}{held}: {about['model']}"}

    @property
    def _teacher_keys(self) -> TeacherConfig:
        if not ((keys := self.config.model.teacher) and keys.pretrained):
            raise InputError(f"{self.config.objective} needs a teacher; name it in {TEACHER}")
        return keys

    @cached_property
    def _teacher_setup(self) -> ModelSetup:
        """Not before it is needed, since `plan` downloads no weights."""
        name, revision = self._teacher_keys.pretrained or "", self._teacher_keys.revision
        setup = set_up_frozen(name, self.setup, self.layout.control, "the teacher", revision)
        if self._longest > (positions := setup.spec.context_length):
            raise InputError(
                f"the teacher {name} has {positions:,} positions, and a sample may have "
                f"{self._longest:,} tokens; lower Data.Train.dataset.max_seq_len, or for "
                "generated answers Generation.max_dec_len"
            )
        return setup

    @cached_property
    def _teacher_identity(self) -> dict[str, Any]:
        """It also notes the teacher for a model card, while all ranks take part."""
        setup, control = self._teacher_setup, self.layout.control
        assert setup.pretrained
        self.files |= tracing.note_files(setup.pretrained, control, tracing.TEACHER)
        return identity_of(setup, control)
