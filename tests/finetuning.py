"""Small finetuning sets, and runs on them from a random GPT-2."""

import csv
import json
from pathlib import Path

import fleetx
from tests.helpers import small_config
from tests.peers import random_gpt2

ANIMALS = ["cat", "horse", "a grey owl", "é", "dog"]
ROWS = [
    {"text": f"{ANIMALS[n % 5]}{'!' * (n % 4)}", "more": "so" * (n % 3), "label": "xyz"[n % 5 % 3]}
    | {"score": n % 5 / 2 - 1}
    for n in range(22)
]
LESSONS = [
    {"prompt": f"{n}+{n}=" * (n % 3), "response": f"{2 * n}" * (n % 2 + 1)} for n in range(30)
]

BASE = ["Model.pretrained=hf", "Engine.max_steps=", "Engine.run_mode=epoch"]
NO_DROPOUT = "Model={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"
CLASSIFY = [
    *BASE,
    "Data.Train.dataset={name: TableDataset, input_dir: rows.csv}",
    "Data.Eval.dataset.input_dir=rows.csv",
]
INSTRUCT = [
    *BASE,
    "Data.Train.dataset={name: InstructionDataset, input_dir: lessons.jsonl}",
    "Data.Eval.dataset.input_dir=lessons.jsonl",
]
QUANTIZE = "Compress.Quantization.enable=true"


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def prepare():
    """Returns the model that the folder `hf` holds."""
    write_csv("rows.csv", ROWS)
    write_lines("lessons.jsonl", LESSONS)
    return random_gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def evaluate(*overrides, out="out"):
    return fleetx.evaluate(small_config(*overrides, out=out))
