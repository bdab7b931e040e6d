"""The dropout and the balance loss that a model was trained with. They travel with its weights."""

from dataclasses import dataclass
from typing import Any

from fleetx.common.errors import InputError
from fleetx.config.schema import Config


@dataclass(frozen=True)
class Regularization:
    """None where the format does not tell."""

    hidden_dropout_prob: float | None = None
    embedding_dropout_prob: float | None = None  # GPT-2's files have a rate of its own for that
    attention_probs_dropout_prob: float | None = None
    router_aux_loss_coef: float | None = None
    output_router_logits: bool = False  # without it, transformers trains with no balance loss

    @classmethod
    def of_run(cls, config: Config) -> "Regularization":
        model, moe = config.model, config.model.moe
        return cls(
            hidden_dropout_prob=model.hidden_dropout_prob,
            embedding_dropout_prob=model.hidden_dropout_prob,
            attention_probs_dropout_prob=model.attention_probs_dropout_prob,
            router_aux_loss_coef=config.balance_loss_weight / moe.top_k if moe else None,
        )

    def stored_keys(self) -> dict[str, Any]:
        """For a checkpoint that holds only weights, and from which `of_run` is to read them."""
        keys = {
            "Model.hidden_dropout_prob": self.hidden_dropout_prob,
            "Model.attention_probs_dropout_prob": self.attention_probs_dropout_prob,
            "Engine.router_aux_loss_coef": self.router_aux_loss_coef,
        }
        return {key: value for key, value in keys.items() if value is not None}

    def applied_to(self, config: Config) -> Config:
        """For a run that starts from these weights. The keys that it sets itself stay."""
        keys, engine = self.stored_keys(), config.engine
        for name in config.model.model_fields_set:
            keys.pop(f"Model.{name}", None)
        weights = engine.balance_loss_weight, engine.router_aux_loss_coef
        if weights != (None, None) or not self.output_router_logits:
            keys.pop("Engine.router_aux_loss_coef", None)
        hidden = keys.get("Model.hidden_dropout_prob")
        if hidden is not None and self.embedding_dropout_prob not in (None, hidden):
            raise InputError(
                f"the pretrained model has embd_pdrop {self.embedding_dropout_prob:g} and "
                f"resid_pdrop {hidden:g}, but fleetx has one rate for both; set it as "
                "Model.hidden_dropout_prob"
            )
        return config.updated(keys)
