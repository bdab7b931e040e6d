"""Beam search, by the rules that transformers follows with `early_stopping=False`."""

import numpy as np

from fleetx.config.schema import GenerationConfig
from fleetx.inference.search import Hypothesis, Logits, Search, log_softmax
from fleetx.inference.transcript import Transcript


class BeamSearch(Search):
    def __init__(
        self, prompt: list[int], limit: int, transcript: Transcript, config: GenerationConfig
    ) -> None:
        super().__init__(prompt, limit, transcript, config)
        self.width = config.num_beams or 1

    def extend(self, logits: Logits) -> None:
        # Even if each beam ends in every way that it can, this leaves enough that go on.
        ranked = self._best_extensions(
            logits, (1 + len(self.ends) + len(self.config.stop)) * self.width
        )
        self.finished += [
            hypothesis for hypothesis in ranked[: self.width] if hypothesis.finish_reason
        ]
        self.finished = sorted(self.finished, key=self.score, reverse=True)[: self.width]
        self.live = [hypothesis for hypothesis in ranked if not hypothesis.finish_reason]
        del self.live[self.width :]
        is_full = self.live and len(self.finished) == self.width
        if is_full and self.score(self.live[0]) <= self.score(self.finished[-1]):
            self.live = []

    def results(self) -> list[Hypothesis]:
        return self.finished[: self.config.num_return_sequences]

    def _best_extensions(self, logits: Logits, count: int) -> list[Hypothesis]:
        extensions = []
        for hypothesis in self.live:
            values = self.penalised(log_softmax(logits[hypothesis.row]), hypothesis)
            best = np.argpartition(-values, min(count, len(values)) - 1)[:count]
            allowed = np.sort(best[values[best] > -np.inf]).tolist()
            extensions += [(hypothesis, token, float(values[token])) for token in allowed]
        extensions.sort(key=lambda extension: -(extension[0].log_probability + extension[2]))
        return [self.extended(*extension) for extension in extensions[:count]]
