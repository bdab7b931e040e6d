"""Compiles the kernels into one library, once per source, Paddle version and processor."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle

from fleetx.common.compiler import (
    BuildError,
    cache_key,
    cached_library,
    find_compiler,
    processor_flags,
    run_compiler,
)
from fleetx.common.console import log
from fleetx.common.machine import thread_count

SOURCES = Path(__file__).parents[1] / "csrc"
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast"]
# For some processors GCC would split the multiply-adds of some loops, whose bits would then differ.
CXX_FLAGS += ["--param=avoid-fma-max-bits=0"]


def build_library(cuda: bool) -> Path:
    """Returns the cached library, building it first if need be. `cuda` adds the GPU optimizer."""
    return cached_library("kernels", _cache_key(cuda), lambda scratch: _build(scratch, cuda))


def paddle_flags(cuda: bool) -> list[str]:
    """What it takes to compile the Paddle binding."""
    headers = Path(paddle.sysconfig.get_include())
    flags = [f"-I{headers}", f"-I{headers / 'third_party'}", "-DPADDLE_NO_PYTHON"]
    return [*flags, "-DPADDLE_WITH_CUDA"] if cuda else flags


def _build(scratch: Path, cuda: bool) -> Path:
    cxx = find_compiler()
    nvcc = _find_nvcc(cxx) if cuda else None
    log.info("building the kernels (once; this takes about twenty seconds)")
    binding, tuned = SOURCES / "optimizer/paddle_op.cc", [*cxx, *CXX_FLAGS, *processor_flags()]
    compiler = [*nvcc, "-x", "cu"] if nvcc else [*cxx, "-fPIC"]  # Paddle's headers hold CUDA
    commands = {binding: [*compiler, "-std=c++17", "-O1", *paddle_flags(cuda)]}
    for source in [*sorted(SOURCES.glob("cpu/*.cc")), SOURCES / "optimizer/cpu.cc"]:
        commands[source] = tuned
    if nvcc:
        commands[SOURCES / "optimizer/cuda.cu"] = [*nvcc, "-std=c++17", "-O3", _gpu_flag()]

    def compile_source(source: Path) -> str:
        target = str(scratch / f"{source.stem}.o")
        run_compiler([*commands[source], "-c", str(source), "-o", target], scratch)
        return target

    with ThreadPoolExecutor(max(2, thread_count())) as pool:
        objects = list(pool.map(compile_source, commands))
    library = scratch / "library.so"
    run_compiler(
        [*(nvcc or cxx), "-shared", *objects, *_link_flags(cuda), "-o", str(library)], scratch
    )
    return library


def _find_nvcc(cxx: list[str]) -> list[str]:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if nvcc := shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc"):
        return [nvcc, "-ccbin", cxx[-1], "-Xcompiler", "-fPIC"]
    raise BuildError("nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)")


def _gpu_flag() -> str:
    major, minor = paddle.device.cuda.get_device_capability()
    return f"-arch=sm_{major}{minor}"


def _link_flags(cuda: bool) -> list[str]:
    libraries = Path(paddle.sysconfig.get_lib())
    # Two OpenMP runtimes would spin against each other, so use Paddle's where it ships one.
    compilers_own = "-lgomp" if cuda else "-fopenmp"
    openmp = "-liomp5" if (libraries / "libiomp5.so").exists() else compilers_own
    # Paddle has loaded these libraries before ours, so ours needs no path to them.
    core = libraries.parent / "base"
    return [f"-L{libraries}", f"-L{core}", openmp, "-lpaddle"]


def _cache_key(cuda: bool) -> str:
    sources = [*sorted(SOURCES.glob("*/*")), Path(__file__)]
    paddles = [paddle.__version__, paddle.version.commit, paddle.version.cuda()]
    return cache_key(sources, *paddles, cuda and _gpu_flag())
