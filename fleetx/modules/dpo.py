"""Direct preference optimization (Rafailov et al., 2023)."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fleetx.common.console import log
from fleetx.config.data_section import Split
from fleetx.data.finetuning.preferences import PreferenceBatch, Preferences, PreferenceSamples
from fleetx.data.samples import Samples
from fleetx.engine.module import Losses
from fleetx.modules.answers import AnswerModule
from fleetx.ops import to_device


class DpoModule(AnswerModule):
    def build_data(self, split: Split) -> PreferenceSamples | None:
        return self.samples_of(split, Preferences, Preferences.pairs, PreferenceSamples)

    def losses(self, batch: PreferenceBatch, hidden: Tensor) -> Losses:
        log_probs = self.answer_log_probs(batch, hidden).reshape([-1, 2])  # chosen, rejected
        if batch.reference is None:  # this is the pass that finds it
            return Losses(paddle.zeros([]), 0, predictions=log_probs)
        assert self.config.model.dpo
        rewards = self.config.model.dpo.beta * (log_probs - to_device(batch.reference))
        chosen, rejected = rewards.unbind(1)
        margin = chosen - rejected
        terms = {"reward_accuracy": margin > 0, "reward_margin": margin}
        terms |= {"reward_chosen": chosen, "reward_rejected": rejected}
        return self.mean_of(-F.log_sigmoid(margin), terms)

    def use_initial_weights(
        self,
        data: Mapping[Split, Samples],
        predict: Callable[[Samples], np.ndarray],
        resumed: Path | None,
    ) -> None:
        """The reference is the model before training. The checkpoints keep its scores."""
        super().use_initial_weights(data, predict, resumed)
        for split, samples in data.items():
            assert isinstance(samples, PreferenceSamples)
            name = f"reference-{samples.digest}.bin"
            if resumed and (resumed / name).exists():
                scores = np.fromfile(resumed / name, "<f4").reshape(-1, 2)
            else:
                log.info(f"scoring {len(samples):,} {split} pairs with the reference model")
                scores = samples.in_file_order(predict(samples)).astype("<f4")
            samples.reference, self.files[name] = scores, scores.tobytes()

    def describe(self) -> dict[str, str]:
        assert self.config.model.dpo
        return super().describe() | {"task": f"DPO, beta {self.config.model.dpo.beta:g}"}
