"""A model that a run only asks, such as a teacher."""

from dataclasses import dataclass, replace

import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.config.precision import PrecisionPolicy
from fleetx.data.finetuning.packing import PackedBatch
from fleetx.distributed.collectives import Group
from fleetx.distributed.mesh import Layout
from fleetx.inference.decoder import running, through_stages
from fleetx.inference.loading import inference_types, load_with_store, type_as_stored
from fleetx.models.setup import ModelSetup
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Batch
from fleetx.nn.sharing import ModelInput, tree_of
from fleetx.spec.model import ModelSpec


@dataclass(frozen=True)
class Predictions:
    """A model's distribution for each target of a batch, as what its head would make them from."""

    model: Transformer
    states: Tensor | None  # [targets, width], on a pipeline's last stage


class FrozenModel:
    """The ranks divide it as they do the run's model, so all of them must ask it together."""

    def __init__(
        self,
        setup: ModelSetup,
        layout: Layout,
        precision: PrecisionPolicy,
        weight_type: str | None = None,
    ) -> None:
        """`weight_type` is as `Generation.weight_type`, but no matmul rounds its input to int8."""
        layout = _layout_for(setup.spec, layout)
        if weight_type is None:
            setup = setup if setup.config.model.lora else setup.as_trained()
            weight_type = type_as_stored(setup)
        key = "the frozen model's weight_type"
        types = replace(inference_types(setup, layout, precision, weight_type, key), in_a_run=True)
        setup.require_room_for_weights(layout, types)
        if setup.pretrained:
            held = "" if weight_type == "float32" else f" in {weight_type}"
            log.info(f"loading the frozen model {setup.pretrained.weights.location}{held}")
        self._model, self._store = load_with_store(setup, layout, types)
        for parameter in self._model.parameters():
            parameter.stop_gradient = True
        self._precision, self._shares = types.precision, setup.config.engine.share_prefixes

    def token_log_probs(self, batch: Batch, temperature: float = 1) -> Tensor:
        """[targets], on every rank."""
        with self._store.running("log-probabilities"):
            return token_log_probs(self._model, batch, self._precision, self._shares, temperature)

    def predictions(self, batch: Batch) -> Predictions:
        """For `Objective.divergence`."""
        with self._store.running("predictions"), running(self._precision):
            hidden = _last_states(self._model, batch, self._precision, self._shares)
            states = None if hidden is None else self._model.target_states(hidden, batch.labels)
        return Predictions(self._model, states)


def token_log_probs(
    model: Transformer,
    batch: Batch,
    precision: PrecisionPolicy,
    shares_prefixes: bool,
    temperature: float,
) -> Tensor:
    """[targets], on every rank, from a model that takes no part in the passes."""
    pp, labels = model.layout.pp, batch.labels
    with running(precision):
        if (hidden := _last_states(model, batch, precision, shares_prefixes)) is None:
            return pp.all_reduce(paddle.zeros([int((labels >= 0).sum())]))
        return pp.all_reduce(model.target_log_probs(hidden, labels, temperature))


def _layout_for(spec: ModelSpec, run: Layout) -> Layout:
    """Below stage 3, ZeRO divides nothing that a frozen model has."""
    if run.zero_stage < 3:
        axes = {**run.expert_axes, "sharding": Group()} if run.expert_axes else {}
        run = replace(run, sharding=Group(), zero_stage=0, expert_axes=axes)
    divides_experts = spec.expert_counts and not any(n % run.ep.size for n in spec.expert_counts)
    return run if divides_experts else replace(run, ep=Group(), expert_axes={})


def _last_states(
    model: Transformer, batch: Batch, precision: PrecisionPolicy, shares_prefixes: bool
) -> Tensor | None:
    """Only the last stage has them, and only those of the targets count."""
    given = ModelInput(batch, tree_of(batch, model.spec) if shares_prefixes else None, model.layout)
    needed = given.marked(batch.scored) if isinstance(batch, PackedBatch) else None
    hidden = through_stages(model, given.tokens, given.context, precision, needed)
    return given.of_each_token(hidden) if model.layout.is_last_stage else None
