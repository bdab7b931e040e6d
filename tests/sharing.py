"""Rows whose examples share prefixes in every way, and runs on them."""

from fleetx.verification.trial import LEAST_EPSILON
from tests.families import MODELS
from tests.finetuning import BASE, write_csv, write_lines
from tests.peers import random_model

# Trunks within trunks, a prompt with several answers, equal rows, a row that another continues,
# rows on both sides of LongRoPE's border of 12, and rows that share nothing.
PROMPTS = ["the fish", "the fish swims far", "the fish swims in é", "a", "the fish swims far"]
ANSWERS = [" is", " away, and back", " away", " is", "!", " away, or not"]
ROWS = [(PROMPTS[n % 5], ANSWERS[n % 6], ANSWERS[(n + 1) % 6]) for n in [*range(14), 1, 1]]
RUN = [
    *BASE,
    "Global={global_batch_size: 8, micro_batch_size: 4}",
    "Engine={max_steps: 2, balance_loss_weight: 0.3}",
    f"Optimizer.epsilon={LEAST_EPSILON}",
]
UNSHARED = "Engine.share_prefixes=false"


def _on(name, file, **more):
    keys = {"name": name, "input_dir": file, **more}
    return [*RUN, f"Data.Train.dataset={keys}", f"Data.Eval.dataset.input_dir={file}"]


SFT = _on("InstructionDataset", "shared.jsonl", pack=False)
DPO = _on("PreferenceDataset", "shared_pairs.jsonl")
CLASSIFY = _on("TableDataset", "shared.csv")


def write_rows():
    write_lines("shared.jsonl", [{"prompt": x, "response": y} for x, y, _ in ROWS])
    pairs = [{"prompt": x, "chosen": y, "rejected": z} for x, y, z in ROWS]
    write_lines("shared_pairs.jsonl", pairs)
    write_csv("shared.csv", [{"text": x + y, "label": "ab"[len(z) > 4]} for x, y, z in ROWS])


def model_of(name, folder="hf"):
    kind, options = MODELS[name]
    return random_model(kind, folder, **{"max_position_embeddings": 48} | options)
