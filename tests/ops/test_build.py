"""Building on first use, and what happens when that cannot be done."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fleetx.common import compiler
from fleetx.ops.runtime import build
from tests.helpers import SMALL, column, environment, run_command, train

PROBE = [sys.executable, "-c", "from fleetx.ops.runtime import native; print(native.available())"]


@pytest.mark.slow
def test_a_killed_build_blocks_nobody_and_racing_ranks_build_once(tmp_path):
    env = environment(FLEETX_CACHE=str(tmp_path))
    killed = subprocess.Popen(PROBE, env=env, start_new_session=True, stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("kernels/*/build-*")):
        assert killed.poll() is None
        time.sleep(0.02)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(PROBE, env=env, **pipes) for _ in range(8)]
    outputs = [rank.communicate(timeout=300) for rank in ranks]
    assert [out for out, _ in outputs] == ["True\n"] * 8
    assert sum("building the kernels" in err for _, err in outputs) == 1
    assert not list(tmp_path.glob("kernels/*/build-*"))


def test_without_a_working_compiler_the_references_run_and_one_line_says_so():
    train(out="kernels")
    for cxx, cause in [("no-such-compiler", "no C++ compiler"), ("false", "build.log")]:
        output = f"Engine.save_load.output_dir={cxx}"
        done = run_command("train", "-c", SMALL, "-o", output, CXX=cxx)
        assert done.returncode == 0, done.stderr
        (warning,) = [line for line in done.stderr.splitlines() if "warning" in line.lower()]
        assert cause in warning
        assert "stock Paddle ops" in warning
        for found, expected in zip(column("loss", cxx), column("loss", "kernels"), strict=True):
            assert abs(found - expected) < 1e-5


def test_the_cache_follows_the_source_paddle_and_the_processor(monkeypatch):
    keys = {build._cache_key(cuda=False)}
    monkeypatch.setattr(build, "SOURCES", Path(shutil.copytree(build.SOURCES, "csrc")))
    assert build._cache_key(cuda=False) in keys
    with (build.SOURCES / "cpu/simd.h").open("a") as file:
        file.write("\n")
    keys.add(build._cache_key(cuda=False))
    monkeypatch.setattr(build.paddle, "__version__", "9.9")
    keys.add(build._cache_key(cuda=False))
    monkeypatch.setattr(compiler, "processor", lambda: ["another"])
    keys.add(build._cache_key(cuda=False))
    assert len(keys) == 4
