"""Times a training step of fleetx and of PyTorch, in turns, and measures their peak memory.

Each turn is a fresh process. fleetx runs its real `train` command with default settings, on
random tokens. PyTorch gets the same threads, and the allocator settings that fleetx makes itself.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fleetx.common.machine import peak_resident_bytes, thread_count

WARM_UP_STEPS = 2
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


@dataclass(frozen=True)
class Size:
    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int


SIZES = {"124M": Size(50257, 1024, 768, 12, 12), "tiny": Size(257, 64, 128, 4, 4)}


def run_fleetx(options: argparse.Namespace, folder: Path) -> tuple[list[float], int]:
    import fleetx

    size, steps = SIZES[options.size], WARM_UP_STEPS + options.steps
    count = steps * options.batch * options.length + 1
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(size.vocabulary, size=count))
    config = {
        "Global": {"global_batch_size": options.batch},
        "Engine": {"max_steps": steps, "logging_freq": 1, "save_load": {"output_dir": str(folder)}},
        "Model": {
            "vocab_size": size.vocabulary,
            "max_position_embeddings": size.positions,
            "hidden_size": size.width,
            "num_layers": size.layers,
            "num_attention_heads": size.heads,
            "hidden_dropout_prob": options.dropout,
            "attention_probs_dropout_prob": options.dropout,
        },
        "Data": {
            "Train": {
                "dataset": {"input_dir": str(folder / "tokens.npy"), "max_seq_len": options.length}
            }
        },
        "Optimizer": {"weight_decay": 0.1, "grad_clip": {"clip_norm": 1.0}},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    fleetx.train(fleetx.load_config(folder / "run.yaml"))
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["avg_batch_cost"] for line in lines], peak_resident_bytes()


def run_torch(options: argparse.Namespace, compiled: bool) -> tuple[list[float], int]:
    import torch
    from torch_gpt import GPT, fused_adamw

    torch.set_num_threads(thread_count())
    size = SIZES[options.size]
    padded = -(-size.vocabulary // 64) * 64  # faster for its matrix products
    model = GPT(padded, size.positions, size.width, size.layers, size.heads, options.dropout)
    optimizer = fused_adamw(model, 3e-4, 0.1)
    forward = torch.compile(model) if compiled else model
    seconds = []
    for _ in range(WARM_UP_STEPS + options.steps):
        tokens = torch.randint(size.vocabulary, (options.batch, options.length + 1))
        start = time.perf_counter()
        loss = forward(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start)
    return seconds, peak_resident_bytes()


def take_turn(contestant: str) -> tuple[list[float], int]:
    environment = os.environ | ({} if contestant == "fleetx" else ALLOCATOR)
    command = [sys.executable, __file__, *sys.argv[1:], "--turn", contestant]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{contestant} failed:\n{done.stderr}")
    seconds, peak = json.loads(done.stdout.splitlines()[-1])
    return seconds[WARM_UP_STEPS:], peak


def compare(options: argparse.Namespace) -> None:
    names = ["fleetx", "PyTorch eager", *(["PyTorch compiled"] if options.compiled else [])]
    rates: dict[str, list[float]] = {name: [] for name in names}
    peaks: dict[str, list[int]] = {name: [] for name in names}
    for round_ in range(options.rounds):
        for name in names:
            seconds, peak = take_turn(name)
            rates[name].append(options.batch * options.length / statistics.median(seconds))
            peaks[name].append(peak)
            print(f"round {round_ + 1}, {name}: {rates[name][-1]:.0f} tokens/s", file=sys.stderr)

    print(
        f"{options.size}, batch {options.batch} x {options.length}, dropout {options.dropout:g}, "
        f"{thread_count()} threads; medians of {options.rounds} turns"
    )
    print(f"{'':18}{'tokens/s':>10}{'peak GiB':>10}{'fleetx speed':>14}{'fleetx memory':>15}")
    own_rate, own_peak = statistics.median(rates["fleetx"]), statistics.median(peaks["fleetx"])
    for name in names:
        rate, memory = statistics.median(rates[name]), statistics.median(peaks[name])
        print(
            f"{name:18}{rate:10.0f}{memory / 2**30:10.2f}"
            f"{own_rate / rate:13.2f}x{own_peak / memory:14.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="124M")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile")
    parser.add_argument("--turn", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.turn is None:
        compare(options)
    elif options.turn == "fleetx":
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(run_fleetx(options, Path(folder))))
    else:
        print(json.dumps(run_torch(options, compiled=options.turn.endswith("compiled"))))


if __name__ == "__main__":
    main()
