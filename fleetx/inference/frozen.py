"""A teacher or a reference: another model, which scores a training run's batches."""

from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config.fields import Origins
from fleetx.config.model_section import ModelConfig
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import CompressConfig
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.collectives import Group
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.mappings import context_parallel_slice
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.store import ParameterStore
from fleetx.distributed.parameters.weights import initialize
from fleetx.inference.decoder import running, through_stages
from fleetx.inference.loading import load_transformer
from fleetx.models.setup import ModelSetup, set_up
from fleetx.nn.context import Batch, context_of
from fleetx.ops import amp


class FrozenModel:
    """The run's tensor-parallel ranks and pipeline stages divide it. Each replica has a copy."""

    def __init__(self, setup: ModelSetup, layout: Layout, precision: PrecisionPolicy) -> None:
        """Without pretrained weights it is random, but unlike the run's initial model."""
        alone = Group()
        layout = replace(layout, sharding=alone, ep=alone, expert_axes={}, zero_stage=0)
        setup.require_room_for_weights(layout)
        if setup.pretrained:
            log.info(f"loading the frozen model {setup.pretrained.weights.location}")
            model = load_transformer(setup, layout)
        else:
            (model := setup.build(layout)).eval()
            initialize(ParameterStore(model, layout).weights, setup.config.global_.seed + 1)
        self._model, self._precision = model, precision
        amp.cast_weights(self._model, precision)

    def token_log_probs(self, batch: Batch) -> Tensor:
        """[targets], on every rank."""
        model, layout, labels = self._model, self._model.layout, batch.labels
        tokens = context_parallel_slice(np.atleast_2d(batch.tokens), layout)
        with running(self._precision):
            hidden = through_stages(model, tokens, context_of(batch), self._precision)
            if not layout.is_last_stage:
                return layout.pp.all_reduce(paddle.zeros([int((labels >= 0).sum())]))
            return layout.pp.all_reduce(model.target_log_probs(hidden, labels))


def set_up_frozen(name: str, run: ModelSetup, control: ControlPlane) -> ModelSetup:
    model = run.config.model
    keys = model.model_dump(include={"sequence_parallel", "virtual_pp_degree"})
    keys["revision"] = model.revision if name == model.pretrained else None
    config = run.config.replace(
        model=ModelConfig(pretrained=name, **keys), compress=CompressConfig()
    )
    config = config.updated({"Distributed.ep_degree": 1}).with_origins(Origins())
    setup = set_up(config, control, run.tokenizer is not None, key="the frozen model")
    if run.tokenizer and setup.tokenizer:
        _require_same_tokens(name, setup.tokenizer, run.tokenizer)
    return setup


def stand_in_for(run: ModelSetup) -> ModelSetup:
    """For `verify`, whose small model fits no real teacher."""
    config = run.config.replace(compress=CompressConfig()).updated({"Model.lora": None})
    return replace(run, config=config, pretrained=None)


def _require_same_tokens(name: str, its: Tokenizer, ours: Tokenizer) -> None:
    for number in range(ours.vocab_size):
        if number >= its.vocab_size or its.spelling(number) != ours.spelling(number):
            raise InputError(
                f"the frozen model {name} has another tokenizer: its token {number} is not "
                f"{ours.spelling(number)!r}"
            )
