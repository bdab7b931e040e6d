"""The log-probabilities of a batch's targets, from a model that takes no part in the passes."""

import paddle
from paddle import Tensor

from fleetx.config.precision import PrecisionPolicy
from fleetx.inference.decoder import running, through_stages
from fleetx.models.transformer import Transformer
from fleetx.nn.context import Batch
from fleetx.nn.sharing import ModelInput, tree_of


def token_log_probs(
    model: Transformer,
    batch: Batch,
    precision: PrecisionPolicy,
    shares_prefixes: bool,
    temperature: float,
) -> Tensor:
    """[targets], on every rank."""
    layout, labels = model.layout, batch.labels
    given = ModelInput(batch, tree_of(batch, model.spec) if shares_prefixes else None, layout)
    with running(precision):
        hidden = through_stages(model, given.tokens, given.context, precision)
        if not layout.is_last_stage:
            return layout.pp.all_reduce(paddle.zeros([int((labels >= 0).sum())]))
        hidden = given.of_each_token(hidden)
        return layout.pp.all_reduce(model.target_log_probs(hidden, labels, temperature))
