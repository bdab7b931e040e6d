"""The built-in transformer as a module: its weights, its rows, and what its checkpoints hold."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from fleetx.checkpoint.bases import untrained_rows
from fleetx.checkpoint.data_commits import pin_for_training
from fleetx.checkpoint.lookup import resumed_checkpoint
from fleetx.checkpoint.manifest import read_manifest
from fleetx.checkpoint.source import TensorSource
from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.data_section import RowKind, Split
from fleetx.config.fields import Section
from fleetx.config.objectives import METRIC, with_answer_length
from fleetx.config.parallel import batch_sizes
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import Config
from fleetx.config.transformer import transformer_spec
from fleetx.data.finetuning.labelled import LabelledData
from fleetx.data.finetuning.packing import PackedSamples
from fleetx.data.finetuning.preferences import PreferenceData
from fleetx.data.finetuning.prefix_tree import PrefixTree
from fleetx.data.finetuning.prompts import PromptData, PromptSamples
from fleetx.data.finetuning.sft import ChatData
from fleetx.data.pretraining.dataset import PretrainData, needs_tokenizer
from fleetx.data.samples import Dataset, Samples
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.device import on_gpu
from fleetx.distributed.mesh import Layout
from fleetx.engine.module import Module
from fleetx.inference.completions import Completer
from fleetx.models.setup import ModelSetup, set_up, without_weights
from fleetx.models.small_copy import small_transformer
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Batch
from fleetx.nn.quantization import update_scales
from fleetx.nn.router import SelectionBiases
from fleetx.nn.sharing import tree_of
from fleetx.objectives.rewards import Rewards
from fleetx.objectives.sampler import Sampler
from fleetx.objectives.validation import score_answers
from fleetx.spec.transformer import TransformerSpec

_DATASETS: dict[RowKind, type[Dataset]] = {
    "text": PretrainData,
    "chats": ChatData,
    "preferences": PreferenceData,
    "prompts": PromptData,
    "labelled": LabelledData,
}
_SURVEYED = 64  # samples, from which the table of settings tells how much is shared


class TransformerModule(Module):
    rows: RowKind
    splits_model = True
    follows_split = True

    def __init__(self, config: Config, layout: Layout, trained: ModelSetup | None = None) -> None:
        """`trained` has the weights to evaluate."""
        self.rewards = Rewards(config.model)  # first, so that a wrong name costs no download
        if self.rewards.functions:
            self.best_metric = self.rewards.headline
        pins = {} if trained else pin_for_training(config, layout.control)
        setup = trained or set_up(
            config, layout.control, self.rows != "text" or needs_tokenizer(config)
        )
        self.data = _DATASETS[self.rows](setup.config, setup.tokenizer, layout.control)
        super().__init__(with_answer_length(self.data.config), layout)
        self.setup, self.trains = replace(setup, config=self.config), trained is None
        self.files = setup.tokenizer.files() if setup.tokenizer else {}  # for the checkpoints
        self.files |= pins | (setup.base.files() if setup.base else {})
        self._training_samples: Samples | None = None
        self._prompts: dict[Split, PromptSamples] = {}  # whose answers an evaluation scores
        if self.trains:
            self._settle_selection_bias_rate()
        generation = self.config.generation
        if generation.json_schema or generation.logit_bias:
            # It checks these keys now, so that they cannot fail the first validation.
            Completer([], [], self.template, setup.spec.context_length, generation)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.data.tokenizer

    @property
    def template(self) -> ChatTemplate:
        return self.data.template

    @property
    def inference_precision(self) -> PrecisionPolicy:
        return self.precision if on_gpu() else PrecisionPolicy()

    @classmethod
    def model_spec(cls, config: Config) -> TransformerSpec:
        return transformer_spec(config)

    @classmethod
    def with_model_sizes(cls, config: Config) -> Config:
        config = with_answer_length(without_weights(config))
        return set_up(config, ControlPlane(), needs_tokenizer=False).config

    @classmethod
    def small_copy(cls, config: Config, folder: Path) -> Config:
        return small_transformer(config, folder)

    def build_model(self) -> Transformer:
        return self.setup.build(self.layout)

    def build_data(self, split: Split) -> Samples | None:
        samples = self.data.samples(split)
        if split == "train":
            self._training_samples = samples
        learns_tokens = split == "train" and self.trains and self.rows in ("chats", "preferences")
        if learns_tokens and isinstance(samples, PackedSamples):
            self._train_untrained_tokens(samples.examples.targets)
        if self.rewards.functions:
            self._find_prompts(split, samples)
        return samples

    def _find_prompts(self, split: Split, samples: Samples | None) -> None:
        prompts = samples if isinstance(samples, PromptSamples) else None
        if samples and not prompts and split != "train":
            data = PromptData(self.config, self.tokenizer, self.layout.control)
            prompts = data.prompts_of(split)
        if prompts:
            self.rewards.check(prompts, is_training=split == "train")
            self._prompts[split] = prompts
        elif split == "eval" and self.config.model.answer_metric:
            raise InputError(
                f"{METRIC} scores the answers to held-out rows, but there are none; set "
                "Data.Eval.dataset.input_dir, or Data.Train.dataset.hold_out with 10 rows or more"
            )

    def score(
        self, split: Split, folder: Callable[[], Path], on_progress: Callable[[float], None]
    ) -> dict[str, float | None]:
        if not (prompts := self._prompts.get(split)):
            return {}
        at, config = self.progress, self.config.generation
        name = f"answers/{split}_step_{at.step}.jsonl" if self.trains else "answers.jsonl"
        return score_answers(
            self.sampler, prompts, config, self.rewards, at, lambda: folder() / name, on_progress
        )

    def scoring(self) -> dict[str, Any]:
        if not self.rewards.functions:
            return {}
        weights = self.rewards.weights if self.best_metric == "reward" else None
        return {"reward_weights": weights, "max_dec_len": self.config.generation.max_dec_len}

    def tree_of(self, batch: Batch) -> PrefixTree | None:
        """None if this pass computes each example whole."""
        if not self.config.engine.share_prefixes or (self.model.training and self.has_dropout):
            return None
        return tree_of(batch, self.model.spec)

    @cached_property
    def has_dropout(self) -> bool:
        """One mask for a shared prefix would depend on which examples meet in a micro-batch."""
        spec = self.setup.spec
        in_lora = spec.lora and spec.lora.dropout
        return bool(spec.hidden_dropout_prob or spec.attention_probs_dropout_prob or in_lora)

    def _describe_sharing(self) -> dict[str, str]:
        samples = self._training_samples
        if not (self.config.engine.share_prefixes and isinstance(samples, PackedSamples)):
            return {}
        if isinstance(samples, PromptSamples):  # its examples are yet to be generated
            return {}
        micro = batch_sizes(self.config, "train").micro
        first = range(min(len(samples), micro * -(-_SURVEYED // micro)))
        batches = (samples.batch(first[start : start + micro]) for start in first[::micro])
        trees = (tree_of(batch, self.setup.spec) for batch in batches)
        if not (repeats := sum(tree.repeats for tree in trees if tree)):
            return {}
        share = f"{repeats / samples.token_count(first):.0%} of the tokens"
        if self.has_dropout:
            return {"prefixes": f"not shared in training; without dropout, that would save {share}"}
        return {"prefixes": f"shared, which saves about {share}"}

    def keep_base(self) -> None:
        """For a run that needs the model it started from, whatever happens to that model's run."""
        if (base := self.setup.base) and base.note:
            hold = partial(base.note.hold, base.checkpoint, self.config.output_folder)
            self.layout.control.on_first("the keeping of the base", hold)

    def _settle_selection_bias_rate(self) -> None:
        """A run that is resumed without the key keeps the rate that it had."""
        config, key = self.config, "Engine.selection_bias_rate"
        has_bias = config.model.moe and config.model.moe.has_selection_bias
        rate = config.engine.selection_bias_rate
        if rate and not has_bias:
            raise InputError(f"{key} is {rate:g}, but this model has no selection bias; unset it")
        if rate and config.model.lora:
            raise InputError(
                f"{key} is {rate:g}, but under LoRA the selection bias is part of the frozen base; "
                "unset it, and use Engine.balance_loss_weight"
            )
        if (
            rate is None
            and has_bias
            and (resumed := resumed_checkpoint(config, self.layout.control))
        ):
            self.config = config.updated({key: read_manifest(resumed).setting(key)})
            self.setup = replace(self.setup, config=self.config)

    def _train_untrained_tokens(self, targets: np.ndarray) -> None:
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

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, self.setup, self.template, self.inference_precision)

    def sample(self) -> list[tuple[str, str]]:
        config, texts = self.config, self.config.engine.sample_prompts
        prompts = [[{"role": "user", "content": x}] if self.data.has_chats else x for x in texts]
        positions, seed = self.setup.spec.context_length, config.global_.seed
        completer = Completer.of(prompts, self.template, positions, config.generation, seed)
        found = self.sampler.run(completer, len(texts), Completer.complete)
        each = config.generation.num_return_sequences
        return [(texts[number // each], x.text) for number, x in enumerate(found)]

    def use_loads(self, loads: Mapping[str, Tensor], applied: Tensor) -> None:
        if self._selection_biases:
            self._selection_biases.update(loads, applied)

    @cached_property
    def _selection_biases(self) -> SelectionBiases | None:
        rate = self.config.selection_bias_rate
        return SelectionBiases(self.model, self.layout, rate) if rate else None

    def after_update(self, applied: Tensor) -> None:
        if self.config.quantization:
            update_scales(self.model, self.layout, applied)

    def identity(self) -> dict[str, Any]:
        model, spec = self.config.model, self.setup.spec
        keys = spec.size_keys() | spec.keys_beyond_gpt2()
        keys |= model.model_dump(include={"num_classes", "labels", "added_tokens"})
        return {f"Model.{key}": value for key, value in keys.items()} | {
            "Model.pretrained": self.setup.base.name if self.setup.base else model.pretrained,
            "Model.objective": model.own_objective,  # the data tells ours apart
            "Model.lora": _without_defaults(model.lora),
            "Compress.Prune": _without_defaults(self.config.pruning),
            "Compress.Quantization": _without_defaults(self.config.quantization),
        }

    def describe(self) -> dict[str, str]:
        own, options = self.config.model.own_objective, self.config.model.options or {}
        shown = ", ".join([own or "", *(f"{key} {value}" for key, value in options.items())])
        rows = self.setup.describe() | ({"objective": shown} if own else {})
        rewards = [f"{name} x {weight:g}" for name, weight in self.rewards.weights.items()]
        rows |= {"rewards": " + ".join(x.removesuffix(" x 1") for x in rewards)} if rewards else {}
        return rows | self._describe_sharing()

    def initial_weights(self) -> TensorSource | None:
        return self.setup.initial_weights()

    def assets(self) -> dict[str, bytes]:
        return self.files | self.data.files


def _without_defaults(section: Section | None) -> dict[str, Any] | None:
    """So that a key which a later release adds does not make an old run a different one."""
    return section.model_dump(exclude_defaults=True) if section else None
