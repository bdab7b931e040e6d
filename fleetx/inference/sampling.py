"""Greedy decoding, and sampling with temperature, top-k and top-p."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fleetx.common.hashing import mix
from fleetx.config.schema import GenerationConfig
from fleetx.inference.search import Hypothesis, Logits, Search, log_softmax
from fleetx.inference.transcript import Transcript


class Sampling(Search):
    def __init__(
        self,
        prompt: list[int],
        limit: int,
        transcript: Transcript,
        config: GenerationConfig,
        key: int,
    ) -> None:
        """Every draw is a hash of `key`, so it does not depend on the batch or the rank."""
        super().__init__(prompt, limit, transcript, config)
        self.width = config.num_return_sequences
        self.live = [Hypothesis([], transcript, number=number) for number in range(self.width)]
        # Is told each longer hypothesis, and the log-probabilities from which its token came.
        self.on_token: Callable[[Hypothesis, Logits], None] = lambda *_: None
        self._keys = mix(np.array([key], np.uint64), np.arange(self.width))

    def extend(self, logits: Logits) -> None:
        longer: list[Hypothesis] = []
        for hypothesis in self.live:
            own = logits[hypothesis.row]
            token = self._choose(self.penalised(own, hypothesis), hypothesis)
            log_probs = log_softmax(own)
            hypothesis = self.extended(hypothesis, token, float(log_probs[token]))
            (self.finished if hypothesis.finish_reason else longer).append(hypothesis)
            self.on_token(hypothesis, log_probs)
        self.live = longer

    def results(self) -> list[Hypothesis]:
        return sorted([*self.finished, *self.live], key=lambda hypothesis: hypothesis.number)

    def _choose(self, logits: Logits, hypothesis: Hypothesis) -> int:
        if self.config.decode_strategy == "greedy_search" or self.config.temperature == 0:
            return int(logits.argmax())
        (bits,) = mix(self._keys[[hypothesis.number]], np.array([len(hypothesis.tokens)]))
        uniform = (int(bits) >> 11) / 2**53
        tokens, weights = candidates(logits, self.config)
        bounds = weights.cumsum()
        return int(tokens[bounds.searchsorted(uniform * bounds[-1], side="right")])


def candidates(
    logits: Logits, config: GenerationConfig
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that may be drawn, and weights in proportion to their probabilities.

    Tokens that tie at a cut all stay.
    """
    if 0 < config.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -config.top_k)[-config.top_k])
        logits = logits[tokens]
    else:
        tokens = np.arange(len(logits))
    weights = (logits - logits.max()).astype(np.float64)
    with np.errstate(over="ignore"):  # minus infinity is right for a tiny temperature
        weights /= config.temperature
    np.exp(weights, out=weights)
    if config.top_p == 1:
        return tokens, weights
    falling = np.sort(weights)[::-1]
    totals = falling.cumsum()
    kept = np.flatnonzero(weights >= falling[totals.searchsorted(config.top_p * totals[-1])])
    return tokens[kept], weights[kept]
