"""What may be published of a training run. Only what is listed here is taken from it."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetx.checkpoint.manifest import Manifest
from fleetx.checkpoint.publishing.lineage import Stage, Value
from fleetx.config import Config
from fleetx.config.objective_sections import EXACT_MATCH

# Each holds a number, a switch, or one of a few fixed words.
_SETTINGS = {
    "Global": "global_batch_size seed",
    "Data.Train.dataset": "max_seq_len",
    "Optimizer": "name weight_decay grad_clip.clip_norm",
    "Optimizer.lr": "name learning_rate max_lr min_lr warmup warmup_rate decay decay_steps",
    "Model.lora": "rank alpha targets dropout train_embeddings base_type",
    "Model.dpo": "beta",
    "Model.grpo": "reward_weights num_generations loss_type scale_rewards beta epsilon "
    "epsilon_high num_iterations importance_sampling_level mask_truncated_completions",
    "Model.distill": "temperature divergence label_weight on_policy",
}
# Other metrics may be named after the user's files.
_METRICS = (
    *("loss", "bits_per_byte", "accuracy", "precision", "recall", "f1", "mcc", "pearson"),
    *(
        "spearman",
        "reward_accuracy",
        "reward_margin",
        "reward",
        EXACT_MATCH,
        "completion_length",
        "divergence",
        "cross_entropy",
    ),
)
_SPLITS = {"eval": "Validation", "test": "Test", "train": "Training"}


def stage_of(checkpoint: Path, manifest: Manifest, config: Config) -> Stage:
    return Stage(
        method="custom" if config.model.own_objective else config.objective,
        step=manifest.state["step"],
        settings=_settings(manifest, config),
        results=_results(checkpoint, manifest.state),
    )


def _settings(manifest: Manifest, config: Config) -> dict[str, Value]:
    engine, model = config.engine, config.model
    keys = ["Engine.num_train_epochs" if engine.run_mode == "epoch" else "Engine.max_steps"]
    keys += [f"{section}.{name}" for section, names in _SETTINGS.items() for name in names.split()]
    if "Adam" in config.optimizer.name:
        at = keys.index("Optimizer.weight_decay")
        keys[at:at] = ["Optimizer.beta1", "Optimizer.beta2"]
    keys += ["Generation.temperature", "Generation.max_dec_len"] if model.grpo else []
    keys += ["Compress.Quantization.weight_bits"] if config.quantization else []
    found = {key: value for key in keys if (value := manifest.setting(key)) is not None}
    if model.grpo:
        rewards = model.grpo.rewards
        found["Model.grpo.rewards"] = [x if x == EXACT_MATCH else "custom" for x in rewards]
    return found


def _results(checkpoint: Path, state: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Of this very step, and of the weights that the run began with."""
    initial, best = state.get("initial") or {}, state.get("best") or {}
    reports = _reports(checkpoint, state["step"])
    if best.get("step") == state["step"]:  # for a checkpoint that has left its run
        reports.setdefault("eval", best.get("scores") or best)
    columns = {"Validation before training": initial.get("scores", {})}
    columns |= {title: reports.get(split, {}) for split, title in _SPLITS.items()}
    names = (best or initial).get("data", {}).get("metric"), *_METRICS
    found = {
        title: {name: scores[name] for name in names if _is_number(scores.get(name))}
        for title, scores in columns.items()
    }
    return {title: scores for title, scores in found.items() if scores}


def _reports(checkpoint: Path, step: int) -> dict[str, dict[str, Any]]:
    """By split. A checkpoint may be older than the reports of its own step, so the run has them."""
    folder, reports = checkpoint.resolve().parent, {}
    path, mark = folder.parent / "metrics.jsonl", f'"step": {step},'.encode()
    if folder.name == "checkpoints" and path.is_file():
        with path.open("rb") as file:
            for line in (line for line in file if mark in line):
                with suppress(ValueError, KeyError, TypeError):  # a kill may have cut it short
                    record = json.loads(line)
                    reports[record["split"]] = record
    return reports


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
