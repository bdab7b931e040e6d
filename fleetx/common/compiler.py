"""Compiles C++ into a library in the cache, once for all processes."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from fleetx.common.files import cache_folder, sync
from fleetx.common.heartbeat import heartbeat
from fleetx.common.machine import processor


class BuildError(Exception):
    """The kernels cannot be built here. The message is one line."""


def cached_library(name: str, key: str, build: Callable[[Path], Path]) -> Path:
    """If it is not there yet, `build` makes it in the scratch folder that it gets."""
    folder = cache_folder("kernels") / key
    library = folder / f"fleetx_{name}.so"
    if library.exists():
        return library
    from fleetx.common.locks import locked  # its import is slow, and a build is rare

    folder.mkdir(exist_ok=True)
    with locked(folder / "lock", f"to build the {name}"):
        if not library.exists():
            for abandoned in folder.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
                built = build(Path(scratch))
                sync(built)
                built.replace(library)
    return library


def cache_key(sources: Iterable[Path], *facts: object) -> str:
    digest = hashlib.sha256()
    for source in [*sources, Path(__file__)]:
        digest.update(source.read_bytes())
    # Hosts of different kinds may share a cache.
    digest.update(repr([*facts, processor(), platform.libc_ver(), os.environ.get("CXX")]).encode())
    return digest.hexdigest()[:20]


def find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found (install g++, or set CXX)")


def processor_flags() -> list[str]:
    return ["-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"]


def run_compiler(command: list[str], scratch: Path) -> None:
    done = subprocess.run(command, capture_output=True, check=False)
    heartbeat.beat()
    if done.returncode:
        record = scratch.parent / "build.log"
        record.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + done.stdout + done.stderr)
        raise BuildError(f"the kernels did not compile (see {record})")
