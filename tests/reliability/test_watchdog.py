"""Stalls, in real jobs and in a tree of light processes."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fleetx.common.errors import RankLostError
from fleetx.verification.ranks import free_ports
from tests.helpers import SMALL, column, command, environment, train
from tests.parallel.processes import start_ranks, wait_until
from tests.parallel.standing_job import LAYOUT
from tests.reliability.io_faults import io_fault

FAULTY = "Model.module=tests.faulty_modules.Faulty"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
pytestmark = pytest.mark.usefixtures("kernels")  # so that no job has to build them


def two_ranks(started, *overrides):
    options = [LAYOUT, "Distributed.stall_timeout=4", "Engine.save_load.output_dir=out", *overrides]
    started += start_ranks(2, command("train", "-c", SMALL, "-o", *options), **PIPES)
    return started


def test_a_stuck_rank_is_named_with_its_stack(started):
    Path("fault").write_text("sleep")
    outputs = [rank.communicate(timeout=90)[0] for rank in two_ranks(started, FAULTY)]
    assert [rank.returncode for rank in started] == [2, 2]
    log = Path("out/train.log").read_text()
    assert "s; waiting for rank 1, which is in step 3" in log
    for text in (*outputs, log):
        assert "the job was waiting for rank 1, which is in step 3" in text
        assert "faulty_modules.py" in text and "time.sleep(600)" in text


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_rank_that_gets_sigstop_is_named(started, victim):
    ranks = two_ranks(started, "Engine.max_steps=-1")
    wait_until(lambda: Path("out/metrics.jsonl").exists() and column("step"), ranks[0])
    ranks[victim].send_signal(signal.SIGSTOP)
    output = ranks[1 - victim].communicate(timeout=90)[0]
    assert ranks[1 - victim].returncode == 2
    assert f"s; waiting for rank {victim}, which has not answered" in output
    assert f"the job was waiting for rank {victim}, which has not answered" in output


@pytest.mark.slow
def test_a_stuck_background_save_is_named_with_its_stack(started, monkeypatch):
    for name, value in io_fault("stall", "model-00001", rank=1).items():
        monkeypatch.setenv(name, value)
    output = two_ranks(started, "Engine.save_load.save_steps=2")[0].communicate(timeout=90)[0]
    assert "the job was waiting for rank 1, which is in the save of step 2" in output
    assert "Its save thread" in output and "writer.py" in output
    assert all(rank.wait(60) for rank in started)


def test_one_process_ends_too():
    Path("fault").write_text("sleep")
    with pytest.raises(RankLostError, match=r"progress for [12] s .* rank 0, which is in step 3"):
        train(FAULTY, "Distributed.stall_timeout=1")


@pytest.mark.parametrize("trap", ["slow_passes", "slow_files", "slow_tokenizer", "busy_module"])
def test_slow_work_is_progress(trap, monkeypatch):
    """Each takes two seconds or more in all."""
    from tests.parallel import traps

    getattr(traps, trap)(monkeypatch)
    Path("text.txt").write_text(f"{trap} is not in the cache yet. " * 20)
    run = ["Distributed.stall_timeout=1", "Engine.max_steps=1", "Global.micro_batch_size=1"]
    started = time.monotonic()
    assert train(*run).step == 1
    assert time.monotonic() - started > 2, "the trap did not slow it down"


LIGHT_RANK = """
import ctypes, sys, time
from pathlib import Path
from fleetx.common.errors import RankLostError
from fleetx.common.heartbeat import heartbeat
from fleetx.distributed.control import failures, rendezvous, watchdog

port, rank, size = map(int, sys.argv[1:])
rendezvous.FAN_OUT, watchdog._SENTINEL_GRACE_SECONDS, watchdog.BUSY_TIMEOUTS = 2, 2, 3
control = rendezvous.meet("127.0.0.1", port, rank, size, 60)
role = "root" if not control.parent else "relay" if control.children else "leaf"
try:
    with failures.sharing_failures(control), watchdog.watching(control, 1.5):
        while True:
            if control.on_first("a step", Path("finish").exists):
                break
            heartbeat.begin("a step")
            Path(f"{role}-{rank}").touch()
            while Path(f"spin-{rank}").exists():
                pass
            if Path(f"freeze-{rank}").exists():
                ctypes.PyDLL(None).sleep(600)  # with the GIL
            time.sleep(600 if Path(f"sleep-{rank}").exists() else 0.05)
except RankLostError as error:
    sys.exit(str(error))
"""


def light_ranks(started, size):
    (port,) = free_ports(1)
    for rank in range(size):
        arguments = [sys.executable, "-c", LIGHT_RANK, *map(str, (port, rank, size))]
        started.append(subprocess.Popen(arguments, env=environment(), **PIPES))
    wait_until(lambda: len(list(Path().glob("[rl]*-*"))) == size)
    return started


@pytest.mark.parametrize(
    ("role", "fault"),
    [("root", "stop"), ("relay", "stop"), ("leaf", "stop"), ("leaf", "sleep"), ("leaf", "spin")],
)
def test_every_rank_of_a_deep_tree_names_the_stalled_one(started, role, fault):
    ranks = light_ranks(started, 7)
    victim = int(max(Path().glob(f"{role}-*")).name.split("-")[1])
    if fault == "stop":
        ranks[victim].send_signal(signal.SIGSTOP)
    Path(f"{fault}-{victim}").touch()
    for rank in ranks[:victim] + ranks[victim + 1 :]:
        assert f"the job was waiting for rank {victim}, " in rank.communicate(timeout=60)[0]
        assert rank.returncode


def test_a_process_that_hangs_with_the_gil_still_gives_its_stack_and_ends(started):
    (rank,) = light_ranks(started, 1)
    Path("freeze-0").touch()
    output = rank.communicate(timeout=60)[0]
    assert rank.returncode == -signal.SIGKILL
    assert 'File "<string>", line 22 in <module>' in output
    assert "error: rank 0 was frozen" in output


def test_a_job_that_is_suspended_as_a_whole_goes_on(started):
    ranks = [psutil.Process(rank.pid) for rank in light_ranks(started, 3)]
    for rank in ranks:
        rank.suspend()
    time.sleep(5)  # beyond the timeouts of the watchdog and of its sentinel
    for rank in ranks:
        rank.resume()
    time.sleep(1)
    Path("finish").touch()
    assert [rank.communicate(timeout=60)[0] for rank in started] == [""] * 3
    assert [rank.returncode for rank in started] == [0] * 3
