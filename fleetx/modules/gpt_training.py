"""What the modules that train a GPT share."""

from typing import Any

from paddle import Tensor

from fleetx.checkpoint import adapters
from fleetx.checkpoint.source import TensorSource
from fleetx.config.fields import Section
from fleetx.config.schema import Config
from fleetx.distributed.layout import Layout
from fleetx.engine.module import Losses, Module
from fleetx.engine.output import output_folder
from fleetx.models.gpt import sizes
from fleetx.models.gpt.model import GPT
from fleetx.models.quantization import update_scales
from fleetx.modules import budget
from fleetx.modules.gpt_setup import GPTSetup
from fleetx.planner.report import duration, peak_in_words
from fleetx.planner.work import Work


class GPTTraining(Module):
    splits_model = True

    def __init__(self, config: Config, layout: Layout, setup: GPTSetup | None = None) -> None:
        super().__init__(config, layout)
        self.setup = setup or GPTSetup(config, layout.control)
        self.trains = setup is None
        self._longest = (
            config.data.train.dataset.max_seq_len or config.model.max_position_embeddings
        )
        # In training and on average: a sample's tokens, and those of each example that it packs.
        self.sample_length = self.sequence_length = self._longest
        self._estimate: dict[str, str] = {}
        self._base_note: dict[str, bytes] = {}  # made now, so that no save has to read the base
        self._base_fingerprint: str | None = None
        if config.model.lora and (base := self.setup.pretrained):
            self._base_fingerprint = adapters.fingerprint(base)
            self._base_note = adapters.base_note(
                base, self._base_fingerprint, output_folder(config)
            )

    def build_model(self) -> GPT:
        if self.trains:
            device = budget.own_device(self.layout.control)
            work = Work(self.config, device, self.sample_length, self.sequence_length)
            estimate = budget.fit_training(work, self._longest, self.layout.control)
            self._estimate = {
                "estimate": f"{duration(estimate.seconds)} per step, {peak_in_words(estimate)}"
            }
        else:
            budget.require_room_for_weights(self.config, self.layout.control)
        return self.setup.build(self.layout)

    def step(self, batch: Any) -> Losses:
        return self.step_chunk(batch, 0, None)  # without a pipeline there is one chunk

    def after_update(self, applied: Tensor) -> None:
        if self.config.quantization:
            update_scales(self.model, self.layout, applied)

    def identity(self) -> dict[str, Any]:
        model, quantization = self.config.model, self.config.quantization
        keys = [*sizes.ARCHITECTURE, "num_classes", "labels"]
        return {f"Model.{key}": getattr(model, key) for key in keys} | {
            "Model.lora": _without_defaults(model.lora),
            "frozen weights": self._base_fingerprint,
            "Compress.Quantization": _without_defaults(quantization),
        }

    def describe(self) -> dict[str, str]:
        return self.setup.describe() | self._estimate

    def flops_per_token(self) -> float:
        return sizes.training_flops_per_token(self.config.model, self.sequence_length)

    def initial_weights(self) -> TensorSource | None:
        return self.setup.initial_weights()

    def assets(self) -> dict[str, bytes]:
        files = self.setup.loaded_tokenizer.files() if self.setup.loaded_tokenizer else {}
        return files | self._base_note


def _without_defaults(section: Section | None) -> dict[str, Any] | None:
    """So that a key which a later release adds does not make an old run a different one."""
    return None if section is None else section.model_dump(exclude_defaults=True)
