"""The memory that a model of Llama 3 8B's shape needs for a QLoRA step, a merge and a conversion.

Its weights are random, and stored in bfloat16. With all 32 blocks the files take 32 GiB at most.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.report import hardware, print_table
from fleetx.checkpoint.formats import huggingface
from fleetx.checkpoint.source import Computed, Pretrained
from fleetx.config.model_section import ModelConfig
from fleetx.distributed.parameters.shard import Shard
from fleetx.spec.transformer import TransformerSpec

LLAMA_3_8B = {
    "architecture": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "num_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 5e5,
    "tie_word_embeddings": False,
}
TOKENS, STEPS = 512, 2
_FLEETX = [sys.executable, "-m", "fleetx"]


def write_base(folder: Path, keys: dict[str, object]) -> None:
    """Drawing 8 billion values would take minutes, so all tensors repeat one stretch of them."""
    spec = TransformerSpec.of(ModelConfig.model_validate(keys))
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * np.float32(0.02)

    def read(shard: Shard) -> np.ndarray:
        is_norm = len(shard.global_shape) == 1
        return np.ones(shard.shape, np.float32) if is_norm else np.resize(noise, shard.shape)

    model = Pretrained(Computed("random weights", spec.shapes(), read), spec)
    huggingface.write(folder, model, None, "bfloat16")


def write_run(folder: Path, vocabulary: int, base_type: str, recompute: bool) -> None:
    tokens = np.random.default_rng(0).integers(vocabulary, size=16 * TOKENS, dtype=np.int32)
    np.save(folder / "tokens.npy", tokens)
    lora = {"rank": 16, "alpha": 32, "base_type": base_type}
    dataset = {"input_dir": "tokens.npy", "max_seq_len": TOKENS, "split": [1, 0, 0]}
    config = {
        "Global": {"global_batch_size": 1, "device": "cpu"},
        "Engine": {"max_steps": STEPS, "logging_freq": 1, "save_load": {"output_dir": "out"}},
        "Model": {"pretrained": "base", "lora": lora, "use_recompute": recompute},
        "Data": {"Train": {"dataset": dataset}},
    }
    config["Model"]["tokenizer"] = "bytes"
    (folder / "run.yaml").write_text(json.dumps(config))


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """The seconds of a command, and its peak resident GiB."""
    started = time.perf_counter()
    with subprocess.Popen([*_FLEETX, *arguments], cwd=folder, stdout=sys.stderr) as job:
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"fleetx {' '.join(arguments)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def planned(folder: Path, recompute: bool) -> float:
    command = [*_FLEETX, "plan", "-c", "run.yaml", "--device", "cpu", "--json", "--top", "9"]
    layouts = json.loads(subprocess.check_output(command, cwd=folder))
    wanted = "full" if recompute else None
    return next(float(x["peak_gib"]) for x in layouts if (x["recompute"] or None) == wanted)


def run(folder: Path, keys: dict[str, object], base_type: str, recompute: bool) -> list[list[str]]:
    write_base(folder / "base", keys)
    write_run(folder, int(str(keys["vocab_size"])), base_type, recompute)
    prediction = planned(folder, recompute)
    seconds, peak = measure(folder, "train", "-c", "run.yaml")
    records = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
    step = [x["avg_batch_cost"] for x in records if x["split"] == "train"][-1]
    error = f"{prediction:.2f} ({prediction / peak - 1:+.1%})"
    rows = [[f"Load, {STEPS} steps and save", f"{seconds:.0f}", f"{peak:.2f}", error]]
    rows.append([f"The last step of {TOKENS} tokens", f"{step:.1f}", "", ""])
    conversions = {
        "Merge to bfloat16": ["merged", "--to", "hf", "--dtype", "bfloat16"],
        "Merge to GGUF in Q4_0": ["merged.gguf", "--to", "gguf", "--dtype", "q4_0"],
    }
    for title, arguments in conversions.items():
        seconds, peak = measure(folder, "convert", "out", *arguments, "--allow-differences")
        rows.append([title, f"{seconds:.0f}", f"{peak:.2f}", ""])
        target = folder / arguments[0]
        shutil.rmtree(target) if target.is_dir() else target.unlink()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.one_device", description=__doc__)
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B["num_layers"])
    parser.add_argument("--vocabulary", type=int, default=LLAMA_3_8B["vocab_size"])
    parser.add_argument("--base-type", choices=["int4", "int8"], default="int4")
    parser.add_argument("--no-recompute", action="store_true", help="keep all activations")
    parser.add_argument("--folder", help="for the files, which are deleted afterwards")
    options = parser.parse_args()
    keys = LLAMA_3_8B | {"num_layers": options.layers, "vocab_size": options.vocabulary}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows = run(Path(folder).absolute(), keys, options.base_type, not options.no_recompute)
    print(f"\n{hardware()}\n")
    print_table(["Work", "Seconds", "Peak GiB", "Planned GiB"], rows)


if __name__ == "__main__":
    main()
