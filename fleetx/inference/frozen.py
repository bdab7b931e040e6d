"""A teacher or a reference: another model, which scores a training run's batches."""

from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from fleetx.common.console import log
from fleetx.common.errors import InputError
from fleetx.config import Config
from fleetx.config.fields import Origins
from fleetx.config.model_section import ModelConfig
from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import CompressConfig
from fleetx.data.tokenizers.base import Tokenizer
from fleetx.distributed.collectives import Group
from fleetx.distributed.mappings import context_parallel_slice
from fleetx.distributed.mesh import Layout
from fleetx.inference.decoder import running, through_stages
from fleetx.inference.loading import load_transformer
from fleetx.models.setup import set_up
from fleetx.nn.context import Batch, context_of
from fleetx.ops import amp


class FrozenModel:
    """The run's tensor-parallel ranks and pipeline stages divide it. Each replica has a copy."""

    def __init__(
        self,
        name: str,
        run: Config,
        layout: Layout,
        precision: PrecisionPolicy,
        tokenizer: Tokenizer | None,
    ) -> None:
        keys = run.model.model_dump(include={"sequence_parallel", "virtual_pp_degree"})
        keys["revision"] = run.model.revision if name == run.model.pretrained else None
        config = run.replace(model=ModelConfig(pretrained=name, **keys), compress=CompressConfig())
        config = config.updated({"Distributed.ep_degree": 1}).with_origins(Origins())
        setup = set_up(config, layout.control, tokenizer is not None, key="the frozen model")
        if tokenizer and setup.tokenizer:
            _require_same_tokens(name, setup.tokenizer, tokenizer)
        alone = Group()
        layout = replace(layout, sharding=alone, ep=alone, expert_axes={}, zero_stage=0)
        setup.require_room_for_weights(layout)
        log.info(f"loading the frozen model {setup.describe()['weights']}")
        self._model, self._precision = load_transformer(setup, layout), precision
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


def _require_same_tokens(name: str, its: Tokenizer, ours: Tokenizer) -> None:
    for number in range(ours.vocab_size):
        if number >= its.vocab_size or its.spelling(number) != ours.spelling(number):
            raise InputError(
                f"the frozen model {name} has another tokenizer: its token {number} is not "
                f"{ours.spelling(number)!r}"
            )
