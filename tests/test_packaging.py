"""An installed fleetx works far from its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

SHORT = ["-o", "Engine={max_steps: 2, eval_iters: 1}"]


def run(*command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def copy_of_the_source():
    for name in ("fleetx", "configs"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    return Path("source").absolute()


def test_the_wheel_carries_the_configurations_and_the_kernel_sources():
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o.", copy_of_the_source())
    (wheel,) = Path().glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target=site", wheel)
    shutil.rmtree("source")
    site = str(Path("site").absolute())
    assert site in run(sys.executable, "-c", "import fleetx; print(fleetx)", PYTHONPATH=site)
    shown = run("site/bin/fleetx", "train", "-c", "gpt_tiny", *SHORT, PYTHONPATH=site)
    assert "fleetx kernels" in shown
    assert "finished at step 2" in shown
    shipped = {path.name for path in Path("site/fleetx/ops/csrc").rglob("*")}
    assert shipped == {path.name for path in (ROOT / "fleetx/ops/csrc").rglob("*")}


@pytest.mark.slow
def test_a_new_environment_installs_from_a_git_url():
    source = copy_of_the_source()
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *step)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", f"git+{source.as_uri()}")
    shown = run("env/bin/fleetx", "train", "-c", "gpt_tiny", *SHORT, FLEETX_CACHE="cache")
    assert "fleetx kernels" in shown
    assert "finished at step 2" in shown
