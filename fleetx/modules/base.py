"""What the modules that train the built-in transformer share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.checkpoint.adapters import untrained_rows
from fleetx.checkpoint.source import TensorSource
from fleetx.common.console import log
from fleetx.config.data_section import Split
from fleetx.config.fields import Section
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import Config
from fleetx.config.transformer import transformer_spec
from fleetx.data.samples import Samples
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Losses, Module
from fleetx.inference.completions import Completer, Prompt
from fleetx.inference.decoder import ModelDecoder, borrowed_from_training
from fleetx.models.setup import ModelSetup, set_up, without_weights
from fleetx.models.small_copy import small_transformer
from fleetx.models.transformer import Transformer
from fleetx.nn.quantization import update_scales
from fleetx.spec.transformer import TransformerSpec


class TransformerModule(Module):
    splits_model = True
    follows_split = True

    def __init__(self, setup: ModelSetup, layout: Layout) -> None:
        super().__init__(setup.config, layout)
        self.setup = setup
        self.files = setup.tokenizer.files() if setup.tokenizer else {}  # for the checkpoints
        self.files |= setup.base.files() if setup.base else {}

    @classmethod
    def model_spec(cls, config: Config) -> TransformerSpec:
        return transformer_spec(config)

    @classmethod
    def with_model_sizes(cls, config: Config) -> Config:
        return set_up(without_weights(config), ControlPlane(), needs_tokenizer=False).config

    @classmethod
    def small_copy(cls, config: Config, folder: Path) -> Config:
        return small_transformer(config, folder)

    def build_model(self) -> Transformer:
        return self.setup.build(self.layout)

    def step(self, batch: Any) -> Losses:
        return self.step_chunk(batch, 0, None)  # without a pipeline there is one chunk

    def use_initial_weights(
        self,
        data: Mapping[Split, Samples],
        predict: Callable[[Samples], np.ndarray],
        resumed: Path | None,
    ) -> None:
        base, model = self.setup.base, self.config.model
        if base and base.note and (model.lora or model.dpo):
            hold = partial(base.note.hold, base.checkpoint, self.config.output_folder)
            self.layout.control.on_first("the keeping of the base", hold)

    def train_untrained_tokens(self, targets: np.ndarray) -> None:
        """Under LoRA the head is frozen, so a token whose row was never trained is never said."""
        lora, base, tokenizer = self.config.model.lora, self.setup.pretrained, self.setup.tokenizer
        if not (lora and lora.train_embeddings is None and base and tokenizer):
            return
        special = {*tokenizer.special_tokens().values(), *tokenizer.end_ids}
        find = partial(untrained_rows, base, np.intersect1d(targets, [*special]))
        if found := self.layout.control.on_first("the search for untrained tokens", find):
            names = ", ".join(map(tokenizer.spelling, found))
            log.info(f"the base has not learnt {names}, so the embeddings are trained too")
            self.config = self.config.updated({"Model.lora.train_embeddings": True})
            self.setup = replace(self.setup, config=self.config)

    def as_prompt(self, text: str) -> Prompt:
        return text

    def sample(self, precision: PrecisionPolicy) -> list[tuple[str, str]]:
        texts, tokenizer = self.config.engine.sample_prompts, self.setup.tokenizer
        assert tokenizer
        with borrowed_from_training(self.model):
            decoder = ModelDecoder(self.model, tokenizer.vocab_size, precision, cached_tokens=0)
            found = list(self._completer().complete(decoder, range(len(texts))))
        each = len(found) // len(texts)
        return [(texts[number // each], x.text) for number, x in enumerate(found)]

    def _completer(self) -> Completer:
        config, tokenizer = self.config, self.setup.tokenizer
        assert tokenizer
        prompts = [self.as_prompt(text) for text in config.engine.sample_prompts]
        template = ChatTemplate(tokenizer, config.model.chat_day)
        positions, seed = self.setup.spec.context_length, config.global_.seed
        return Completer(prompts, template, positions, config.generation, seed)

    def after_update(self, applied: Tensor) -> None:
        if self.config.quantization:
            update_scales(self.model, self.layout, applied)

    def identity(self) -> dict[str, Any]:
        model, spec = self.config.model, self.setup.spec
        keys = (
            spec.size_keys()
            | spec.keys_beyond_gpt2()
            | {
                "num_classes": model.num_classes,
                "labels": model.labels,
            }
        )
        return {f"Model.{key}": value for key, value in keys.items()} | {
            "Model.pretrained": self.setup.base.name if self.setup.base else model.pretrained,
            "Model.lora": _without_defaults(model.lora),
            "Compress.Quantization": _without_defaults(self.config.quantization),
        }

    def describe(self) -> dict[str, str]:
        return self.setup.describe()

    def initial_weights(self) -> TensorSource | None:
        return self.setup.initial_weights()

    def assets(self) -> dict[str, bytes]:
        return self.files


def _without_defaults(section: Section | None) -> dict[str, Any] | None:
    """So that a key which a later release adds does not make an old run a different one."""
    return None if section is None else section.model_dump(exclude_defaults=True)
