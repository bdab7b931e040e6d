"""Prompts, reward functions with some of their faults, and GRPO on a random model."""

import asyncio
import json
import os
import time
from pathlib import Path

from tests.chats import prepare_chats, user
from tests.finetuning import BASE, write_lines

PROMPTS = [
    {"prompt": [user(f"{n} green bottles" + " on the wall" * (n % 3))], "answer": n, "level": n % 4}
    for n in range(20)
]
GRPO = [
    *BASE,
    "Model={objective: grpo, grpo: {rewards: tests.rl.recorded, num_generations: 4}}",
    "Data.Train.dataset.input_dir=prompts.jsonl",
    "Generation.max_dec_len=6",
]


def prepare_prompts(kind="llama", **options):
    write_lines("prompts.jsonl", PROMPTS)
    return prepare_chats(kind, **options)


def parity(completion_ids, level, **kwargs):
    """The groups of level 0 have equal rewards."""
    return [0.1 + sum(ids) % 3 * x for ids, x in zip(completion_ids, level, strict=True)]


def sometimes(completion_ids, **kwargs):
    return [None if ids[0] % 2 else len(ids) / 4 for ids in completion_ids]


def recorded(completion_ids, answer, level, trainer_state):
    """Each rank appends its groups to a file in the newest run's folder."""
    newest = max(Path().glob("*/.fleetx-job"), key=lambda mark: mark.stat().st_mtime_ns)
    with newest.with_name(f"draws{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps([trainer_state.global_step, answer[0], completion_ids]), file=file)
    return parity(completion_ids, level)


def draws(out="out"):
    """The completions by step and row."""
    lines = (line for path in Path(out).glob("draws*") for line in path.read_text().splitlines())
    return {(step, row): ids for step, row, ids in map(json.loads, lines) if len(ids) > 1}


async def patient(completion_ids, level, **kwargs):
    await asyncio.sleep(0)
    return parity(completion_ids, level)


def faulty(completion_ids, answer, level, trainer_state):
    """From step 3 on, it does what the file `fault` says on the row that it names."""
    values = parity(completion_ids, level)
    fault, row = Path("fault").read_text().split() if Path("fault").exists() else ("", -1)
    if trainer_state.global_step < 2 or int(row) != answer[0]:
        return values
    if fault == "hang":
        time.sleep(1000)
    if fault == "exit":
        raise SystemExit(0)
    if fault == "raise":
        return [1 / (ids != draws()[2, answer[0]][2]) for ids in completion_ids]
    return {"nan": [0, 0, float("nan"), 0], "count": values[:3], "text": list("1234"), "one": 1.0}[
        fault
    ]
