"""`fleetx.Objective`: a loss on the built-in transformer, and what it may ask of that model.

Each value that it hands to a loss is whole, and the same on all ranks that divide the model.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, get_args

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, either
from fleetx.config.data_section import WITH_PROMPTS, Split
from fleetx.config.resolve import with_options
from fleetx.data.batching import Unit
from fleetx.data.finetuning.dataset import token_unit
from fleetx.data.finetuning.packing import PackedBatch, PackedSamples
from fleetx.data.samples import Samples
from fleetx.distributed.mappings import context_parallel_slice, reduce_over_context
from fleetx.engine.module import Losses
from fleetx.inference.frozen import FrozenModel, Predictions, token_log_probs
from fleetx.models.frozen_setup import stand_in_for
from fleetx.models.setup import REFERENCE_SCORES
from fleetx.nn.context import Batch
from fleetx.nn.linear import without_adapters
from fleetx.nn.sharing import ModelInput
from fleetx.objectives.rollouts import Groups, roll_out, with_generated_answers
from fleetx.objectives.teachers import WithTeachers
from fleetx.ops import Divergence, to_device


class Objective(WithTeachers):
    """Subclass this, set `rows`, write `loss`, and name the class in `Model.objective`."""

    has_reference: ClassVar[bool] = False  # True scores each example before training
    mean_over: ClassVar[Unit | None] = None  # if None, "prompts" for pairs, and else "targets"
    reads_only_targets: ClassVar[bool] = False  # True lets `hidden` be zeros at other tokens

    @abstractmethod
    def loss(self, batch: Any, hidden: Tensor) -> Losses:
        """From this rank's part of the last block's output."""

    def cross_entropy(self, batch: Batch, hidden: Tensor) -> Losses:
        """The mean over the targets. It never holds all logits at once."""
        self._require_unit(batch, int(batch.counts("targets").sum()))
        labels = self.own_part(batch.labels)
        return Losses(self.model.cross_entropy(hidden, labels), int((labels >= 0).sum()))

    def divergence(
        self,
        batch: Batch,
        hidden: Tensor,
        teacher: Predictions,
        temperature: float = 1,
        reverse: bool = False,
        label_weight: float | np.ndarray = 0,
    ) -> Losses:
        """The targets' mean KL divergence from the teacher, times the temperature's square.

        The cross entropy gets the share `label_weight`, which may have a value for each target.
        """
        self._require_unit(batch, count := int(batch.counts("targets").sum()))
        assert teacher.states is not None
        if len(teacher.states) != count:
            raise InputError(f"{self._name}: the teacher's predictions are of another batch")
        weights, kind = np.broadcast_to(label_weight, count), Divergence(temperature, reverse)
        sums = self.model.divergence(
            hidden, batch.labels, weights, teacher.model, teacher.states, kind
        )
        terms = {"divergence": sums.divergence, "cross_entropy": sums.cross_entropy}
        return Losses(sums.loss, int((self.own_part(batch.labels) >= 0).sum()), terms=terms)

    def token_log_probs(self, batch: Batch, hidden: Tensor, temperature: float = 1) -> Tensor:
        """[targets], in the order of the batch."""
        return self.model.target_log_probs(hidden, batch.labels, temperature)

    def log_probs(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Each example's sum over its targets: [examples], or for pairs [2, pairs]."""
        return _by_group(batch, self._example_log_probs(batch, hidden))

    def mean_log_probs(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.log_probs(batch, hidden) / self.lengths(batch)

    def lengths(self, batch: Batch) -> Tensor:
        """Each example's number of targets, in the shape of `log_probs`."""
        counts = np.bincount(batch.examples[batch.labels >= 0])
        return _by_group(batch, to_device(counts.astype(np.float32)))

    def reference_log_probs(self, batch: PackedBatch) -> Tensor:
        """What `log_probs` gave before training."""
        if not self.has_reference:
            raise InputError(f"{self._name} needs has_reference = True for reference_log_probs")
        assert batch.reference is not None
        return _by_group(batch, to_device(batch.reference))

    def class_logits(self, batch: PackedBatch, hidden: Tensor) -> Tensor:
        """For labelled rows: [examples, classes], from each text's last token."""
        return self.model.classify(hidden, batch.scored)

    def mean_of(self, losses: Tensor, **terms: Tensor | np.ndarray) -> Losses:
        """From a value for each target, example or pair. Terms are reported as their means."""
        count = int(losses.size)
        self._require_unit(self._batch, count)
        if odd := [name for name, values in terms.items() if values.size != count]:
            raise InputError(f"{self._name}: the term {odd[0]} needs a value for each loss")
        share = int(self.layout.sep.rank == 0)  # all context-parallel ranks have them; one counts
        sums = {name: share * values.astype("float32").sum() for name, values in terms.items()}
        return Losses(share * losses.sum(), share * count, terms=sums)

    def own_part(self, of_tokens: np.ndarray) -> np.ndarray:
        """Of [rows, length], the positions that this context-parallel rank has."""
        return context_parallel_slice(of_tokens, self.layout)

    def initial_log_probs(self, batch: Batch, temperature: float = 1) -> Tensor:
        """For `prepare`: what `token_log_probs` would have given before training."""
        lora, shares = self.config.model.lora, self.config.engine.share_prefixes
        if not lora or lora.train_embeddings:
            return self._initial_model.token_log_probs(batch, temperature)
        with without_adapters():
            return token_log_probs(self.sampler.view, batch, self.precision, shares, temperature)

    def roll_out(self, batches: list[PackedBatch], count: int, shares_all: bool = False) -> Groups:
        """For `prepare`: `count` answers to each prompt of the step, with their rewards."""
        prompts = {position: x for batch in batches for position, x in batch.prompts.items()}
        config = self.config.generation.replace(num_return_sequences=count)
        rewards, at, is_training = self.rewards, self.progress, self.model.training
        return roll_out(self.sampler, prompts, config, rewards, at, is_training, shares_all)

    def generate(
        self, batches: list[PackedBatch], share: float = 1, **options: Any
    ) -> list[PackedBatch]:
        """For `prepare`: the same prompts, with answers by the current weights as the targets.

        All but this `share` of the samples keep theirs. `options` are keys of `Generation`.
        """
        if self.rows not in WITH_PROMPTS or self.has_reference:
            raise InputError(
                f"{self._name} generates only for {either(WITH_PROMPTS)} without has_reference"
            )
        config = with_options(self.config.generation, options)
        if share < 1 and config.num_return_sequences > 1:
            raise InputError(f"{self._name}: a share of the samples can get only one answer each")
        has_chats, unit = self.data.has_chats, token_unit(self.config)
        return with_generated_answers(
            self.sampler, batches, config, share, has_chats, self.model.training, unit
        )

    def answers(self, batch: PackedBatch) -> list[str]:
        """The text of each example's targets."""
        examples = (example for sample in batch.contents.values() for example in sample)
        ends = {*self.tokenizer.end_ids, *self.template.end_tokens.values()}
        targets = ([x for x in example.targets.tolist() if x not in ends] for example in examples)
        return [self.tokenizer.decode(ids) for ids in targets]

    def step(self, batch: Batch) -> Losses:
        return self.step_chunk(batch, 0, None)  # without a pipeline there is one chunk

    def step_chunk(self, batch: Batch, chunk: int, hidden: Tensor | None) -> Tensor | Losses:
        self._batch, tree = batch, self.tree_of(batch)
        given = ModelInput(batch, tree, self.layout, self._unit)
        if not self.layout.is_last_chunk(chunk):
            hidden = self.model(given.tokens, given.context, chunk, given.received(hidden))
            return given.sent(hidden)
        needed, is_reference_pass = None, False
        if isinstance(batch, PackedBatch):
            is_reference_pass = self.has_reference and batch.reference is None
            if is_reference_pass or self._reads_only_targets:
                needed = given.marked(batch.scored)
        hidden = self.model(given.tokens, given.context, chunk, given.received(hidden), needed)
        hidden = given.of_each_token(hidden)
        if is_reference_pass:
            return Losses(paddle.zeros([]), 0, self._example_log_probs(batch, hidden)[:, None])
        if not isinstance(losses := self.loss(batch, hidden), Losses):
            raise InputError(f"{self._name}.loss must return self.mean_of(...) or fleetx.Losses")
        if isinstance(batch, PackedBatch):
            losses = replace(losses, spared=(tree.repeats if tree else 0, batch.unpadded_size))
        return losses

    def use_initial_weights(
        self,
        data: Mapping[Split, Samples],
        predict: Callable[[Samples], np.ndarray],
        resumed: Path | None,
    ) -> None:
        """The checkpoints keep the reference's scores, so it is never loaded beside the model."""
        if self.config.model.lora or self.has_reference:
            self.keep_base()
        if not self.has_reference:
            return
        sets = [(split, x) for split, whole in data.items() for x in whole.scored_sets()]
        for split, samples in sets:
            if self.rows == "labelled" or not isinstance(samples, PackedSamples):
                raise InputError(f"{self._name}: has_reference is for chats or preferences")
            name = REFERENCE_SCORES.format(samples.digest)
            if resumed and (resumed / name).exists():
                scores = np.fromfile(resumed / name, "<f4")
            else:
                what = counted(samples.example_count, f"{split} {samples.noun}")
                log.info(f"scoring {what} with the reference model")
                once = samples.each_once()
                scores = once.in_file_order(predict(once).ravel()).astype("<f4")
            samples.reference, self.files[name] = scores, scores.tobytes()

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _unit(self) -> Unit:
        return self.mean_over or ("prompts" if self.rows == "preferences" else "targets")

    @cached_property
    def _initial_model(self) -> FrozenModel:
        if not (base := self.setup.base):
            raise InputError(f"{self._name} needs Model.pretrained for initial_log_probs")
        weights = self.setup.fitted(base.open())
        lora = self.config.model.lora  # a quantized base is rounded as in training
        run = self.setup if lora and lora.base_type else stand_in_for(self.setup)
        setup = replace(run, pretrained=weights)
        return FrozenModel(setup, self.layout, self.inference_precision)

    @cached_property
    def _reads_only_targets(self) -> bool:
        """The promise is about one `loss`, so a subclass with another does not inherit it."""
        members = (vars(kind) for kind in type(self).__mro__)
        own = next(x for x in members if "reads_only_targets" in x or "loss" in x)
        return bool(own.get("reads_only_targets"))

    def _require_unit(self, batch: Batch, count: int) -> None:
        """A mean over anything else would depend on how the batch is divided."""
        fitting = [unit for unit in get_args(Unit) if batch.counts(unit).sum() == count]
        if not fitting:
            raise InputError(
                f"{self._name} gave mean_of {counted(count, 'value')}; give one for each of the "
                f"batch's {either(get_args(Unit))}, and leave the mean to it"
            )
        if self._unit not in fitting and self.config.model.moe and self.config.balance_loss_weight:
            raise InputError(
                f'{self._name} needs mean_over = "{fitting[0]}", since the balance loss is '
                "weighed before the loss is known"
            )

    def _example_log_probs(self, batch: Batch, hidden: Tensor) -> Tensor:
        per_token = self.model.log_probs(hidden, self.own_part(batch.labels)).reshape([1, -1])
        examples = np.arange(batch.counts("examples").sum())
        is_its_token = to_device(self.own_part(batch.examples).ravel() == examples[:, None])
        return reduce_over_context((per_token * is_its_token.astype("float32")).sum(1), self.layout)


def _by_group(batch: Batch, values: Tensor) -> Tensor:
    return values if batch.group_size == 1 else values.reshape([-1, batch.group_size]).T
