"""Step time and peak memory in the layouts of one and two ranks, beside `plan`'s figures.

The peak is the fuller rank's, over the start, the steps and the last checkpoint.
"""

import argparse
import json
import statistics
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np

from fleetx.cli.plan import describe_workload
from fleetx.config.loader import load_config_for_any_launch
from fleetx.config.parallel import Degrees
from fleetx.planner import devices
from fleetx.planner.candidates import Candidate, Candidates
from fleetx.planner.search import estimates
from fleetx.verification.ranks import run_ranks

MODES = {
    "one": [],
    "dp": ["Distributed.dp_degree=2"],
    "mp": ["Distributed.mp_degree=2"],
    "sequence": ["Distributed.mp_degree=2", "Model.sequence_parallel=true"],
    "sep": ["Distributed.sep_degree=2"],
    "pp": ["Distributed.pp_degree=2"],
    **{
        f"stage{n}": [f"Distributed.sharding={{sharding_degree: 2, sharding_stage: {n}}}"]
        for n in (1, 2, 3)
    },
}
# The model, the batch, the micro-batch and the length; and the modes, with + for full recompute.
GROUPS = {
    "124M/8/1/128": "one dp mp sequence sep pp stage1 stage2 stage3",
    "124M/4/2/1024": "one one+ dp mp sequence+ pp stage3+",
    "345M/4/1/256": "one one+ dp+ mp pp+ stage1 stage2+ stage3",
    "unlike/2/1/256": "one pp",
    "unlike/1/1/1024": "one",
    "unlike/2/2/1024": "one",
}
# A Qwen3-MoE whose first two blocks are dense, and 64 times as wide as its experts.
_UNLIKE = [
    "Model={architecture: qwen3_moe, num_layers: 8, hidden_size: 512, num_attention_heads: 4}",
    "Model={moe_configs: {num_experts: 16, top_k: 2}, ffn_hidden_size: 256}",
    "Model={mlp_only_layers: [0, 1], dense_ffn_hidden_size: 16384, tie_word_embeddings: true}",
]
_TIMED_STEPS = 2
_DISTINCT = 1.2  # runs whose times differ by more have an order
_RANK = """
import sys
from pathlib import Path
from fleetx.cli import main
from fleetx.common.machine import own_rank
from fleetx.common.machine import peak_resident_bytes
code = main(sys.argv[1:])
Path(f"peak-{own_rank()}").write_text(str(peak_resident_bytes()))
sys.exit(code)
"""


def overrides_of(group: str, mode: str) -> tuple[str, list[str]]:
    size, batch, micro, length = group.split("/")
    file, model = ("gpt_124M", _UNLIKE) if size == "unlike" else (f"gpt_{size}", [])
    return file, [
        *model,
        f"Global={{global_batch_size: {batch}, micro_batch_size: {micro}}}",
        f"Engine={{max_steps: {_TIMED_STEPS + 1}, save_load: {{output_dir: out}}}}",
        f"Data.Train.dataset={{input_dir: tokens.npy, split: , max_seq_len: {length}}}",
        f"Model={{vocab_size: 50257, use_recompute: {mode.endswith('+')}}}",
        *MODES[mode.removesuffix("+")],
    ]


def planned(file: str, overrides: list[str]) -> tuple[int, float, float]:
    """The ranks, the seconds of a step, and the peak in GiB."""
    config = load_config_for_any_launch(file, overrides)
    ranks = Degrees.of(config).ranks
    work = describe_workload(config, devices.cpu(ranks))
    (estimate,) = estimates(work, Candidates.of([Candidate.of(config)]))
    return ranks, estimate.seconds, estimate.peak / 2**30


def measured(file: str, overrides: list[str], ranks: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "tokens.npy", np.random.default_rng(0).integers(50257, size=1 << 18))
        command = [sys.executable, "-c", _RANK, "train", "-c", file, "-o", *overrides]
        run_ranks(ranks, command, folder, 3600, cwd=folder)
        _, *lines = (folder / "out/metrics.jsonl").read_text().splitlines()
        peak = max(int(path.read_text()) for path in folder.glob("peak-*"))
    return statistics.median(json.loads(line)["avg_batch_cost"] for line in lines), peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--groups", nargs="+", default=list(GROUPS), metavar="SIZE/BATCH/MICRO/LENGTH"
    )
    parser.add_argument(
        "--modes", nargs="+", metavar="MODE", help=f"{', '.join(MODES)}; + recomputes"
    )
    options = parser.parse_args()
    print("| Run | Mode | Step, s | Planned | Peak, GiB | Planned | Error |\n" + "|---" * 7 + "|")
    times = []
    for group in options.groups:
        for mode in options.modes or GROUPS.get(group, "one").split():
            job = overrides_of(group, mode)
            ranks, planned_seconds, planned_peak = planned(*job)
            seconds, peak = measured(*job, ranks)
            times.append((f"{group} {mode}", seconds, planned_seconds))
            print(
                f"| {group} | {mode} | {seconds:.1f} | {planned_seconds:.1f} | {peak:.2f} | "
                f"{planned_peak:.2f} | {planned_peak / peak - 1:+.0%} |",
                flush=True,
            )
    by_time = sorted(times, key=lambda run: run[1])
    pairs = [(a, b) for a, b in combinations(by_time, 2) if b[1] > _DISTINCT * a[1]]
    wrong = [f"{a[0]} before {b[0]}" for a, b in pairs if a[2] >= b[2]]
    print(
        f"\n{len(pairs) - len(wrong)} of {len(pairs)} pairs are planned in order", *wrong, sep="\n"
    )


if __name__ == "__main__":
    main()
