"""Whole commands, each in a fresh process: LoRA finetuning against TRL, and a first token.

Both sides get the same rows, rank and target layers, save their adapter, and do not validate.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.turns import report_turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
ROWS, OUTPUT = "rows.jsonl", "output"
# Each word is one token. With the chat template's own, the three parts have 90, 30 and 12.
_SYSTEM_WORDS, _QUESTION_WORDS, _ANSWER_WORDS = 85, 21, 11
_WORDS = (
    "the a of to and in is for that with on as it by at from or this be are we you can will not "
    "order price help time day week item store card account number answer question short clear"
)


def random_message(chance: random.Random, role: str, words: int) -> list[dict[str, str]]:
    return [{"role": role, "content": " ".join(chance.choices(_WORDS.split(), k=words))}]


def write_rows(
    objective: str, examples: int, shared: bool, seed: int, system_words: int = _SYSTEM_WORDS
) -> None:
    """Unless the system prompt is `shared`, each example has its own."""
    chance = random.Random(seed)
    message = partial(random_message, chance)

    def near(words: int) -> int:
        return words + chance.randint(-2, 2)

    common = message("system", system_words)
    answers = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[objective]
    with Path(ROWS).open("w") as file:
        for _ in range(examples):
            system = common if shared else message("system", system_words)
            row = {"prompt": system + message("user", near(_QUESTION_WORDS))}
            row |= {name: message("assistant", near(_ANSWER_WORDS)) for name in answers}
            print(json.dumps(row), file=file)


def train_fleetx(
    objective: str, steps: int, shared: bool, bfloat16: bool, model: str = MODEL
) -> None:
    keys = ["Engine.num_train_epochs=1", f"Engine.mix_precision.enable={bfloat16}"]
    keys += [f"Global.global_batch_size={BATCH}", "Data.Train.dataset.hold_out=0"]
    command = ["-m", "fleetx", "train", "-c", objective, "--model", model, "--data", ROWS]
    command += ["--output", OUTPUT, "-o", *keys]
    _repeat(command, lambda turn: write_rows(objective, steps * BATCH, shared, turn))


def train_trl(objective: str, steps: int, shared: bool, bfloat16: bool, model: str = MODEL) -> None:
    settings = {"per_device_train_batch_size": BATCH, "bf16": bfloat16}
    command = ["-m", "benchmarks.trl_job", objective, model, ROWS, OUTPUT, json.dumps(settings)]
    _repeat(command, lambda turn: write_rows(objective, steps * BATCH, shared, turn))


def first_token(model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    """Into a pipe, `generate` prints a completion whole. So this one has a single token."""
    command = ["-m", "fleetx", "generate", model, "--prompt", "Once upon a time"]
    _repeat([*command, "-o", "Generation.max_dec_len=1"], until_output=True)


def import_paddle() -> None:
    _repeat(["-c", "import paddle; print(flush=True)"], until_output=True)


def _repeat(
    arguments: list[str],
    prepare: Callable[[int], None] = lambda turn: None,
    until_output: bool = False,
) -> None:
    """Runs Python once in each turn. `prepare` writes new rows, which no cache has seen."""
    for turn in count():
        prepare(turn)
        began = time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
            assert process.stdout
            process.stdout.read(1)
            printed = time.perf_counter()
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = (printed if until_output else time.perf_counter()) - began
        if status:
            sys.exit(f"{' '.join(arguments)} failed")
        shutil.rmtree(OUTPUT, ignore_errors=True)
        os.environ["HF_HUB_OFFLINE"] = "1"  # the untimed first turn has fetched the model
        report_turn(1 / seconds, usage.ru_maxrss << 10)
