"""Checks and times the CUDA optimizer beside PyTorch's fused AdamW. It needs nvcc, not Paddle.

The target is 85% of the GPU's copy bandwidth, and at least the speed of PyTorch's.
"""

import importlib.util
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [ROOT / "benchmarks/optimizer_harness.cu", ROOT / "fleetx/ops/csrc/optimizer/cuda.cu"]
_WIDTH = 768
_BLOCK = [1, 1, 3 * _WIDTH, 3, _WIDTH, 1, 1, 1, 4 * _WIDTH, 4, 4 * _WIDTH, 1]
ROWS = [50304, 1024, 1, 1, *_BLOCK * 12]  # of GPT-2 small's tensors, as in the harness


def run_harness() -> float:
    """Prints its checks, and returns the seconds of its step."""
    if not shutil.which("nvcc"):
        sys.exit("error: nvcc is not on the PATH; install the CUDA toolkit")
    with tempfile.TemporaryDirectory() as folder:
        harness = Path(folder, "harness")
        command = ["nvcc", "-std=c++17", "-O3", "-arch=native", *SOURCES, "-o", harness]
        if subprocess.run(command).returncode:
            sys.exit("error: nvcc could not build the harness")
        done = subprocess.run([harness], stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="")
    if done.returncode or not (timing := re.search(r"([\d.]+) ms", done.stdout)):
        sys.exit("error: the CUDA optimizer did not pass its checks")
    return float(timing[1]) / 1e3


def time_pytorch(device: str, rows: list[int]) -> float:
    """The seconds of the same clipped step, by the harness's method."""
    import torch

    weights = [torch.zeros(count, _WIDTH, device=device, requires_grad=True) for count in rows]
    for weight in weights:
        weight.grad = torch.full_like(weight, 0.01)
    optimizer, seconds = torch.optim.AdamW(weights, 1e-4, weight_decay=0.1, fused=True), []
    synchronize = getattr(torch, device).synchronize
    for _ in range(11):
        synchronize()
        start = time.perf_counter()
        for _ in range(10):
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
        synchronize()
        seconds.append((time.perf_counter() - start) / 10)
    return statistics.median(seconds)


def main() -> None:
    ours = run_harness()
    if not importlib.util.find_spec("torch"):
        sys.exit("error: the comparison needs PyTorch for CUDA")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"error: PyTorch {torch.__version__} finds no GPU")
    theirs = time_pytorch("cuda", ROWS)
    print(
        f"PyTorch {torch.__version__}, fused: {theirs * 1e3:.3f} ms. On this "
        f"{torch.cuda.get_device_name()}, fleetx is {theirs / ours:.2f} times as fast."
    )


if __name__ == "__main__":
    main()
