"""Compiles the kernels into one library, once per source, Paddle version and processor."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paddle

from fleetx.common.console import log
from fleetx.common.files import cache_folder, sync
from fleetx.common.heartbeat import heartbeat
from fleetx.common.locks import locked
from fleetx.common.machine import processor, thread_count

SOURCES = Path(__file__).parents[1] / "csrc"
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast"]
# For some processors GCC would split the multiply-adds of some loops, whose bits would then differ.
CXX_FLAGS += ["--param=avoid-fma-max-bits=0"]


class BuildError(Exception):
    """The kernels cannot be built here. The message is one line."""


def build_library(cuda: bool) -> Path:
    """Returns the cached library, building it first if need be. `cuda` adds the GPU optimizer."""
    folder = cache_folder("kernels") / _cache_key(cuda)
    library = folder / "fleetx_kernels.so"
    if library.exists():
        return library
    folder.mkdir(exist_ok=True)
    with locked(folder / "lock", "to build the kernels"):
        if not library.exists():
            for abandoned in folder.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
                built = _build(Path(scratch), cuda)
                sync(built)
                built.replace(library)
    return library


def paddle_flags(cuda: bool) -> list[str]:
    """What it takes to compile the Paddle binding."""
    headers = Path(paddle.sysconfig.get_include())
    flags = [f"-I{headers}", f"-I{headers / 'third_party'}", "-DPADDLE_NO_PYTHON"]
    return [*flags, "-DPADDLE_WITH_CUDA"] if cuda else flags


def _build(scratch: Path, cuda: bool) -> Path:
    cxx = _find_compiler()
    nvcc = _find_nvcc(cxx) if cuda else None
    log.info("building the kernels (once; this takes about twenty seconds)")
    binding, tuned = SOURCES / "optimizer/paddle_op.cc", [*cxx, *CXX_FLAGS, *_processor_flags()]
    compiler = [*nvcc, "-x", "cu"] if nvcc else [*cxx, "-fPIC"]  # Paddle's headers hold CUDA
    commands = {binding: [*compiler, "-std=c++17", "-O1", *paddle_flags(cuda)]}
    for source in [*sorted(SOURCES.glob("cpu/*.cc")), SOURCES / "optimizer/cpu.cc"]:
        commands[source] = tuned
    if nvcc:
        commands[SOURCES / "optimizer/cuda.cu"] = [*nvcc, "-std=c++17", "-O3", _gpu_flag()]

    def compile_source(source: Path) -> str:
        target = str(scratch / f"{source.stem}.o")
        _run([*commands[source], "-c", str(source), "-o", target], scratch)
        return target

    with ThreadPoolExecutor(max(2, thread_count())) as pool:
        objects = list(pool.map(compile_source, commands))
    library = scratch / "library.so"
    _run([*(nvcc or cxx), "-shared", *objects, *_link_flags(cuda), "-o", str(library)], scratch)
    return library


def _find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found (install g++, or set CXX)")


def _find_nvcc(cxx: list[str]) -> list[str]:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if nvcc := shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc"):
        return [nvcc, "-ccbin", cxx[-1], "-Xcompiler", "-fPIC"]
    raise BuildError("nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)")


def _processor_flags() -> list[str]:
    return ["-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"]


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


def _run(command: list[str], scratch: Path) -> None:
    done = subprocess.run(command, capture_output=True, check=False)
    heartbeat.beat()
    if done.returncode:
        record = scratch.parent / "build.log"
        record.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stdout + done.stderr)
        raise BuildError(f"the kernels did not compile (see {record})")


def _cache_key(cuda: bool) -> str:
    digest = hashlib.sha256()
    for source in [*sorted(SOURCES.glob("*/*")), Path(__file__)]:
        digest.update(source.read_bytes())
    facts = [paddle.__version__, paddle.version.commit, paddle.version.cuda()]
    facts += [processor()]  # hosts of different kinds may share a cache
    facts += [platform.libc_ver(), os.environ.get("CXX"), cuda and _gpu_flag()]
    digest.update(repr(facts).encode())
    return digest.hexdigest()[:20]
