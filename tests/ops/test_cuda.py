"""The CUDA optimizer, as far as it can be checked without a GPU, and on one where there is one."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetx.ops.runtime import build
from tests.helpers import ROOT

pytestmark = pytest.mark.portability

SOURCES = build.SOURCES / "optimizer"
HARNESS = [ROOT / "benchmarks/optimizer_harness.cu", SOURCES / "cuda.cu"]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_kernels_pass_their_harness_on_cpu_threads():
    shim = Path(__file__).with_name("cuda_on_cpu")
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    run(
        "g++", "-std=c++17", "-O1", "-pthread", *checks, f"-I{shim}", "-xc++", *HARNESS, "-oharness"
    )
    assert run("./harness", "--check-only").count("ok ") == 6


@needs_nvcc
@pytest.mark.slow
def test_the_harness_compiles_without_spills():
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90)]
    report = run("nvcc", "-std=c++17", "-O3", *targets, "-Xptxas=-v", *HARNESS, "-o", "harness")
    assert report.count(" 0 bytes spill stores") == report.count("spill stores") > 0


@needs_nvcc
def test_adamw_moves_weights_and_moments_16_bytes_at_a_time():
    run("nvcc", "-std=c++17", "-O3", "-arch=sm_80", "-ptx", SOURCES / "cuda.cu", "-o", "cuda.ptx")
    kernels = Path("cuda.ptx").read_text().split(".entry ")
    (adamw,) = (kernel for kernel in kernels if "update_chunksILi2" in kernel.split("(")[0])
    assert len(re.findall(r"ld\.global\.v4\.[fbu]32", adamw)) >= 4
    assert len(re.findall(r"st\.global\.v4\.[fbu]32", adamw)) == 3


@needs_nvcc
def test_the_gpu_library_compiles_and_links(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "_gpu_flag", lambda: "-arch=sm_80")
    symbols = run("nm", "-DC", build._build(tmp_path, cuda=True))
    assert "T fleetx::optimizer::cuda::step" in symbols
    assert "U paddle::Tensor::stream() const" in symbols  # which only Paddle's GPU build has


@needs_nvcc
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_the_kernels_pass_their_harness_on_the_gpu():
    run("nvcc", "-std=c++17", "-O3", "-arch=native", *HARNESS, "-o", "harness")
    assert run("./harness", "--check-only").count("ok ") == 6
