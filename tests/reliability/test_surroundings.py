"""Locks, dashboards, the hub and the Python version: none ends a run in silence or in riddles."""

import errno
import fcntl
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from visualdl import LogReader

from fleetx import InputError
from fleetx.common import locks
from fleetx.common.heartbeat import heartbeat
from fleetx.ops.runtime.build import build_library
from tests.finetuning import CLASSIFY, prepare
from tests.helpers import ROOT, SMALL, column, rewrite_manifest, run_command, train
from tests.mock_hub import serving_hub


@pytest.fixture
def dead_holder(monkeypatch):
    """A file system without flock, on which a process of another host died with every lock."""

    def flock(descriptor, _):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    class Stale(locks.FileLock):
        def acquire(self, *arguments, **options):
            Path(self.lock_file).write_text("12345\nanother-host\n")
            return super().acquire(*arguments, **options)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.2)
    monkeypatch.setenv("FLEETX_CACHE", "cache")
    return lambda module: monkeypatch.setattr(f"fleetx.{module}.FileLock", Stale)


@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize(
    ("module", "work", "lock"),
    [
        ("engine.output", train, r"out/\.lock"),
        ("common.locks", train, r"\S+/cache/tokens/\w+\.lock"),
        ("common.locks", lambda: build_library(cuda=False), r"\S+/cache/kernels/\w+/lock"),
    ],
    ids=["output", "corpus", "kernels"],
)
def test_a_dead_holders_lock_file_is_named_after_a_bounded_wait(dead_holder, module, work, lock):
    dead_holder(module)
    with pytest.raises(InputError, match=f"delete the lock file {lock},"):
        work()


@pytest.mark.parametrize("advances", [True, False])
def test_a_live_holder_is_awaited_while_it_advances(monkeypatch, advances):
    for name, seconds in (("SILENT_SECONDS", 1), ("STUCK_SECONDS", 1), ("_POLL_SECONDS", 0.05)):
        monkeypatch.setattr(locks, name, seconds)
    held, order = threading.Event(), []

    def hold():
        with locks.locked(Path("lock"), "to work"):
            held.set()
            for _ in range(20):
                time.sleep(0.1)
                heartbeat.count += advances
            order.append("holder")

    (holder := threading.Thread(target=hold)).start()
    held.wait()
    monkeypatch.setattr(heartbeat, "beat", lambda: None)  # the waiter's, in this one process
    try:
        with locks.locked(Path("lock"), "to work"):
            order.append("waiter")
    except InputError as error:
        order.append(str(error).split(" for ")[0])
    holder.join()
    gave_up = "another process began to work, and has made no progress"
    assert order == (["holder", "waiter"] if advances else [gave_up, "holder"])


@pytest.mark.draws
def test_any_name_of_a_metric_reaches_the_dashboards(logged):
    run = ["Model.module=tests.faulty_modules.OddNames"]
    train(*run, "Engine.max_steps=3")
    train(*run)
    assert column("top1%") == [1] * 6
    reader = LogReader(file_path="out/visualdl/vdlrecords.fleetx.log")
    assert [x.id for x in reader.get_data("scalar", "train/top1_percent")] == column("step")
    assert Path("out/curves.png").exists()
    assert "failed" not in logged.text


@pytest.mark.parametrize("member", ["__init__", "show", "close"])
def test_no_dashboards_error_ends_a_run(monkeypatch, logged, member):
    from fleetx.engine.reporting.dashboards import VisualDL

    monkeypatch.setattr(VisualDL, member, lambda *_: 1 / 0)
    assert train().step == 6
    assert logged.text.count("VisualDL failed: division by zero") == 1


@pytest.fixture
def hub():
    prepare()
    with serving_hub() as server:
        server.publish("hf")
        yield server


@pytest.mark.parametrize(
    "arguments", [["convert", "output", "merged", "--to", "hf"], ["export", "-c", SMALL]], ids=str
)
def test_a_lora_runs_base_comes_from_the_hub_without_the_clients_log(hub, arguments):
    folder = train(*CLASSIFY, "Model.lora.rank=2", out="output").checkpoint
    note = json.loads((folder / "base.json").read_text())
    (folder / "base.json").write_text(json.dumps(note | {"location": "org/open", "relative": None}))
    rewrite_manifest(folder, "base.json")

    done = run_command(*arguments, **hub.variables)
    assert done.returncode == 0, done.stderr
    assert not re.search("HTTP|Fetching|matched", done.stderr + done.stdout)


def test_the_readme_the_package_and_make_name_the_same_python_versions():
    assert "Python 3.10 to 3.13" in (ROOT / "README.md").read_text()
    assert 'requires-python = ">=3.10,<3.14"' in (ROOT / "pyproject.toml").read_text()
    Path("sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    python = f"PYTHON=PYTHONPATH={Path.cwd()} {sys.executable}"
    make = ["make", "-C", ROOT, "docs", python, f"VENV={Path('venv').absolute()}"]
    done = subprocess.run(make, capture_output=True, text=True)
    assert "fleetx needs Python 3.10 to 3.13, and this is 3.14" in done.stderr
    assert done.returncode and not Path("venv").exists()
