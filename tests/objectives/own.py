"""Objectives as users would write them, with some of their mistakes."""

from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F

import fleetx
from tests.helpers import code_in

ON_POLICY = "Model.objective=tests.objectives.own.OnPolicy"


def write_objectives():
    """The manual's."""
    for name, code in zip(
        ("orpo", "brevity"), code_in("docs/objectives.md", "python"), strict=True
    ):
        Path(f"{name}.py").write_text(code)


class Focal(fleetx.Objective):
    rows = "chats"

    def loss(self, batch, hidden):
        log_p = self.token_log_probs(batch, hidden)
        return self.mean_of(-((1 - log_p.exp()) ** 2) * log_p)


class SquaredRows(fleetx.Objective):
    rows, mean_over = "text", "examples"

    def loss(self, batch, hidden):
        return self.mean_of(self.mean_log_probs(batch, hidden).square())


class Labels(fleetx.Objective):
    rows = "labelled"

    def loss(self, batch, hidden):
        logits, classes = self.class_logits(batch, hidden), paddle.to_tensor(batch.targets, "int64")
        return self.mean_of(F.cross_entropy(logits, classes, reduction="none"))


class Drift(fleetx.Objective):
    rows, has_reference = "chats", True

    def loss(self, batch, hidden):
        log_probs = self.log_probs(batch, hidden)
        return self.mean_of(-log_probs, drift=(log_probs - self.reference_log_probs(batch)).abs())


class Taught(fleetx.Objective):
    """Weighs each target by how likely the run's base model finds it."""

    rows = "chats"

    def prepare(self, batches):
        for batch in batches:
            batch.values["teacher"] = self.frozen(self.config.model.pretrained).token_log_probs(
                batch
            )
        return batches

    def loss(self, batch, hidden):
        return self.mean_of(self.token_log_probs(batch, hidden) * batch.values["teacher"])


class OnPolicy(fleetx.Objective):
    """It samples the reverse divergence at its own tokens."""

    rows = "chats"

    def prepare(self, batches):
        teacher = self.frozen(self.config.model.options["teacher"])
        batches = self.generate(batches, max_dec_len=32)
        for batch in batches:
            batch.values["teacher"] = teacher.token_log_probs(batch)
        return batches

    def loss(self, batch, hidden):
        student = self.token_log_probs(batch, hidden)
        kl = student.detach() - batch.values["teacher"]
        return self.mean_of(kl * student, kl=kl)


class Reinforce(fleetx.Objective):
    """Rewards the share of an answer's characters that are lower-case letters."""

    rows = "chats"

    def prepare(self, batches):
        return self.generate(batches, max_dec_len=4, num_return_sequences=4)

    def loss(self, batch, hidden):
        shares = [np.mean([x.islower() for x in text or "."]) for text in self.answers(batch)]
        rewards = np.float32(shares).reshape(-1, 4).T
        advantages = paddle.to_tensor(rewards - rewards.mean(0))
        return self.mean_of(-advantages * self.log_probs(batch, hidden), reward=rewards)


class WithoutLoss(fleetx.Objective):
    rows = "chats"


class Averaged(Focal):
    def loss(self, batch, hidden):
        return self.mean_of(-self.log_probs(batch, hidden).mean())


class Bare(Focal):
    def loss(self, batch, hidden):
        return -self.log_probs(batch, hidden).sum()


class UnevenTerm(Focal):
    def loss(self, batch, hidden):
        return self.mean_of(-self.token_log_probs(batch, hidden), length=batch.counts("targets"))


class ForgetsBatches(Focal):
    def prepare(self, batches):
        pass
