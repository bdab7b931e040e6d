"""Time and memory until a tiny model's first step on large finetuning sets, and for `predict`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import hardware, print_table
from fleetx.common.files import cache_folder

_WORDS = "the king and queen of a far land did speak with love to my good lord what say you now sir"
_CHATS, _TABLE_ROWS, _CHAT_ROWS = 256, 500_000, 200_000
_CONFIG = """
Global: {global_batch_size: 2}
Engine: {max_steps: 1, logging_freq: 1}
Model: {module: GPTFinetuneModule, architecture: llama, tokenizer: tokenizer, hidden_size: 64,
        num_layers: 2, num_attention_heads: 4, max_position_embeddings: 8192}
Optimizer: {lr: {name: Constant, learning_rate: 0.001}}
"""
_chance = random.Random(1)


class Cost(NamedTuple):
    seconds: float  # until the first step's report, or the end of a command without one
    cpu_seconds: float  # of the whole command
    peak_bytes: int


def text(least: int, most: int) -> str:
    return " ".join(_chance.choices(_WORDS.split(), k=_chance.randint(least, most)))


def chat(exchanges: int, least: int, most: int) -> str:
    roles = ["user", "assistant"] * exchanges
    return json.dumps({"messages": [{"role": x, "content": text(least, most)} for x in roles]})


def write(name: str, lines: Iterable[str]) -> str:
    with Path(name).open("w") as file:
        file.writelines(line + "\n" for line in lines)
    return name


def fleetx(*arguments: str) -> Cost:
    began, stepped, said = time.perf_counter(), None, []
    command = [sys.executable, "-m", "fleetx", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        for line in process.stdout:
            said.append(line.decode())
            if line.startswith(b"[train] step"):
                stepped = stepped or time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(said))
    seconds = (stepped or time.perf_counter()) - began
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10)


def run_on(file: str, length: int) -> list[str]:
    name = "TableDataset" if file.endswith(".csv") else "InstructionDataset"
    dataset = f"Data.Train.dataset={{name: {name}, input_dir: {file}, max_seq_len: {length}}}"
    return ["-c", "run.yaml", "-o", dataset, f"Engine.save_load.output_dir={Path(file).stem}"]


def measure() -> dict[str, Cost]:
    Path("run.yaml").write_text(_CONFIG)
    words = write("words.txt", (text(5, 20) for _ in range(1000)))
    fleetx("tokenizer", words, "--vocab-size", "300", "--output", "tokenizer")
    fleetx("train", *run_on(write("warm.jsonl", [chat(2, 3, 12)]), 256))  # builds the kernels
    costs = {"One chat": fleetx("train", *run_on(write("one.jsonl", [chat(2, 3, 12)]), 256))}

    for exchanges in 4, 40:
        file = write(f"long{exchanges}.jsonl", (chat(exchanges, 20, 40) for _ in range(_CHATS)))
        costs[f"{_CHATS} chats of {exchanges} exchanges"] = fleetx("train", *run_on(file, 8192))

    rows = (f"{text(3, 9)},{'ab'[n % 2]}" for n in range(_TABLE_ROWS))
    run = run_on(write("table.csv", chain(["text,label"], rows)), 64)
    costs[f"A table of {_TABLE_ROWS:,} rows"] = fleetx("train", *run)
    costs["`predict` on that table"] = fleetx(
        "predict", "table.csv", "--output", "predicted.csv", *run, "Global.global_batch_size=64"
    )

    run = run_on(write("many.jsonl", (chat(2, 3, 12) for _ in range(_CHAT_ROWS))), 256)
    costs[f"{_CHAT_ROWS:,} chats, first start"] = fleetx("train", *run)
    costs[f"{_CHAT_ROWS:,} chats, resumed"] = fleetx("train", *run, "Engine.max_steps=2")
    return costs


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels").symlink_to(cache_folder("kernels"))
        os.environ["FLEETX_CACHE"] = folder  # otherwise empty, so that first starts are first
        os.chdir(folder)
        costs = measure()
    print(f"{hardware()}\n")
    rows = [
        [name, f"{x.seconds:.1f}", f"{x.cpu_seconds:.1f}", f"{x.peak_bytes >> 20:,}"]
        for name, x in costs.items()
    ]
    print_table(["Data", "Seconds", "CPU seconds", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
