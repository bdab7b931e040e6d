"""What our recipes do, as a user of TRL would write it, at its fastest on a CPU."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

from benchmarks.turns import end_turn
from projects.rl.rewards import similarity


def exact_match(completions: list[Any], answer: list[str], **kwargs: Any) -> list[float]:
    texts = [completion[0]["content"].strip() for completion in completions]
    return [float(text == right) for text, right in zip(texts, answer, strict=True)]


# Padding-free rows, eager attention, micro-batches and a precomputed reference gain nothing.
_SETTINGS = {
    "use_cpu": True,
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,  # by default it pads to 128 tokens
    "model_init_kwargs": {"dtype": "float32"},
    "optim": "adamw_torch_fused",
    "num_train_epochs": 1,
    "save_strategy": "no",
    "report_to": [],
}
_OBJECTIVES = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {"learning_rate": 2e-4}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {"learning_rate": 1e-5}),
    "grpo": (partial(trl.GRPOTrainer, reward_funcs=[exact_match, similarity]), trl.GRPOConfig, {}),
}


class Turns(transformers.TrainerCallback):
    def on_step_end(self, *arguments: Any, **more: Any) -> None:
        end_turn(1)


def _distillation() -> tuple[Any, Any, dict[str, Any]]:
    """The forward divergence on given samples. DistillationTrainer takes only the student's own."""
    from trl.experimental import gkd  # here, since the other jobs are timed with their imports

    return gkd.GKDTrainer, gkd.GKDConfig, {"beta": 0, "lmbda": 0, "learning_rate": 1e-4}


def trainer_for(
    objective: str, model: str, rows: str, output: str, settings: dict[str, Any], **more: Any
) -> Any:
    trainer_class, config_class, own = _OBJECTIVES.get(objective) or _distillation()
    examples = [json.loads(line) for line in Path(rows).read_text().splitlines()]
    return trainer_class(
        model,
        args=config_class(output, **_SETTINGS | own | settings),
        train_dataset=datasets.Dataset.from_list(examples),
        **{"peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")} | more,
    )


def main(objective: str, model: str, rows: str, output: str, settings: str) -> None:
    trainer = trainer_for(objective, model, rows, output, json.loads(settings))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
