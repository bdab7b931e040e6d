"""Paddle's launcher writes its environment to files, which must not outlast a rank's start."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fleetx.common.launcher import LAUNCHER, erase_logged_environment
from tests.helpers import ROOT, SMALL, TEXT, contents, environment
from tests.parallel.jobs import launcher

SECRET = "made-up-for-this-test"
PAGES = ["README.md", "docs/*.md", "projects/*/README.md", "configs/*.yaml", "fleetx/**/*.py"]


def holders(folder="."):
    return sorted(str(path) for path, text in contents(folder).items() if SECRET.encode() in text)


def test_a_rank_erases_its_own_copies_and_the_first_rank_all(monkeypatch):
    Path("log").mkdir()
    for rank in range(3):
        Path(f"log/envlog.{rank}").write_text(f"TOKEN={SECRET}\n")
        backup = {"TOKEN": SECRET, "PADDLE_TRAINER_ENDPOINTS": "a:1,b:2"}
        Path(f"log/backup_env.{rank}.json").write_text(json.dumps(backup))
    for pod in ("now", "earlier"):
        Path(f"log/default.{pod}.log").write_text(f"environ({{'TOKEN': '{SECRET}'}})\n")
    Path("log/my.own.log").write_text("notes")
    Path("log/backup_env.3.json").write_text('{"half')
    monkeypatch.setenv("POD_NAME", "now")

    def start(rank):
        monkeypatch.setenv("PADDLE_BACKUP_ENV_PATH", f"log/backup_env.{rank}.json")
        for name in ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK"):
            monkeypatch.setenv(name, str(rank))
        erase_logged_environment()
        return {Path(path).name for path in holders()}

    others = {"envlog.0", "envlog.2", "backup_env.0.json", "backup_env.2.json"}
    assert start(1) == {*others, "default.earlier.log"}
    assert start(0) == set() and Path("log/my.own.log").read_text() == "notes"
    assert Path("log/backup_env.2.json").read_text() == '{"PADDLE_TRAINER_ENDPOINTS": "a:1,b:2"}'


def test_the_manual_always_gives_the_launcher_a_private_folder():
    texts = [path.read_text() for pattern in PAGES for path in ROOT.glob(pattern)]
    bare = [x for text in texts for x in text.splitlines() if "-m paddle.distributed.launch" in x]
    assert bare and [line for line in bare if LAUNCHER not in line] == []


@pytest.mark.slow
@pytest.mark.parametrize(("option", "code"), [("Engine.max_steps=1", 0), ("Engine.unknown=1", 2)])
def test_the_plain_launcher_leaves_no_secret(option, code):
    Path("text.txt").write_text(TEXT)
    command = launcher(2, ROOT / "tools/train.py", "-c", SMALL, "-o", option)
    variables = environment(TOKEN=SECRET, GLOO_SOCKET_IFNAME="lo")
    done = subprocess.run(command, env=variables, capture_output=True, timeout=300)
    assert (done.returncode, holders()) == (code, [])
    assert Path("log/workerlog.1").exists()


@pytest.mark.slow
def test_the_manuals_launcher_hides_the_secret_even_if_no_rank_starts():
    Path("tmp").mkdir()
    command = LAUNCHER.replace("python", shlex.quote(sys.executable), 1)
    command += " --host 127.0.0.1 --nproc_per_node 2 absent.py"
    variables = environment(TOKEN=SECRET, TMPDIR=str(Path("tmp").absolute()))
    subprocess.run(command, shell=True, env=variables, capture_output=True, timeout=300)
    (folder,) = {Path(path).parent for path in holders()}
    assert (folder.parent, folder.stat().st_mode & 0o777) == (Path("tmp"), 0o700)
