"""The log-probabilities of a prompt's own tokens."""

from typing import NamedTuple

import numpy as np

from fleetx.common.errors import InputError
from fleetx.config.precision import PrecisionPolicy
from fleetx.inference.decoder import gathered, running
from fleetx.inference.draws import Draw, Logits
from fleetx.inference.fast_draws import draw_tokens
from fleetx.inference.search import NOT_FINITE
from fleetx.models.transformer import Transformer
from fleetx.nn.context import PaddedRows

_MOST_LOGITS = 1 << 23  # at once


class TokenScore(NamedTuple):
    log_probability: float
    alternatives: list[tuple[int, float]]  # the likeliest tokens first, with theirs


def prompt_scores(
    model: Transformer, precision: PrecisionPolicy, tokens: int, prompt: np.ndarray, count: int
) -> list[TokenScore]:
    """For all but the prompt's first token, among the tokenizer's `tokens`."""
    scores: list[TokenScore] = []
    if not (length := len(prompt) - 1):
        return scores
    step, size = max(1, _MOST_LOGITS // tokens), model.spec.vocab_size
    with running(precision):
        inputs = prompt[None, :-1].astype(np.int64)
        hidden = model.forward_at(inputs, np.arange(length), PaddedRows([length]))
        for start in range(0, length, step):
            logits = gathered(model.own_logits(hidden[start : start + step]), model)
            greedy = [Draw(row, 0, is_greedy=True) for row in range(logits.shape[0])]
            tops = draw_tokens(logits, greedy, tokens, size)[:, 1]
            if not np.isfinite(tops).all():
                raise InputError(NOT_FINITE)
            rows = zip(logits.numpy()[:, :tokens], tops.tolist(), prompt[start + 1 :], strict=False)
            scores += [_scored(*row, count) for row in rows]
    return scores


def _scored(logits: Logits, top: float, token: int, count: int) -> TokenScore:
    """`top` is the likeliest token's log-probability."""
    count = min(count, len(logits))
    best = np.argpartition(logits, -count)[-count:] if count > 1 else np.array([logits.argmax()])
    best = best[np.lexsort((best, -logits[best]))]
    own, *others = (logits[[token, *best]].astype(np.float64) - logits[best[0]] + top).tolist()
    return TokenScore(own, [*zip(best.tolist(), others, strict=True)][:count])
