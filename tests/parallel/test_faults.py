"""Real signals, failures and missing ranks."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from fleetx import InputError
from fleetx.distributed.control.rendezvous import meet
from fleetx.verification.ranks import free_ports
from tests.helpers import (
    ROOT,
    SMALL,
    assert_same_bits,
    column,
    command,
    environment,
    saved_steps,
    tensors,
)
from tests.parallel.jobs import launcher
from tests.parallel.processes import (
    have_ended,
    on_threads,
    ranks_of,
    start_ranks,
    wait_until,
)
from tests.parallel.standing_job import LAYOUT
from tests.reliability.drill import drill

FAULTY = ["Model.module=tests.faulty_modules.Faulty", "Engine.save_load.output_dir=out"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
HYBRID = "Distributed={mp_degree: 2, pp_degree: 2}"


def launched(started, fault, size, layout):
    """Returns the launcher and its ranks, when the fault has struck."""
    Path("fault").write_text(fault)
    script = [ROOT / "tools/train.py", "-c", SMALL, "-o", *FAULTY, layout]
    # Unbuffered, so that the launcher's two streams keep their order in one pipe.
    env = environment(GLOO_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
    options = {"env": env, "start_new_session": True}
    started.append(job := subprocess.Popen(launcher(size, *script), **options, **PIPES))
    wait_until(lambda: len(ranks_of(job)) == size, job)
    ranks = ranks_of(job)
    wait_until(Path("struck").exists, job)
    return job, ranks


def assert_goes_on_as_if_unbroken(standing_job):
    last = f"Engine.max_steps={saved_steps()[-1] + 2}"
    for out in ("out", "unbroken"):
        standing_job.train([*FAULTY, last, f"Engine.save_load.output_dir={out}"])
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("loss") == column("loss", "unbroken")


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_ending_the_launcher_within_a_long_step_saves(number, started, standing_job):
    job, ranks = launched(started, "sleep", 2, LAYOUT)
    os.killpg(job.pid, number)
    wait_until(lambda: have_ended(ranks), seconds=30)  # then the launcher would kill them
    assert saved_steps() == [2]
    assert_goes_on_as_if_unbroken(standing_job)


@pytest.mark.slow
def test_a_pipeline_saves_within_a_long_step(started):
    job, ranks = launched(started, "sleep", 4, HYBRID)
    job.terminate()
    wait_until(lambda: have_ended(ranks), seconds=30)
    assert saved_steps() == [2]
    assert tensors()


def test_a_signal_to_one_rank_stops_all_at_the_same_step(started, standing_job):
    endless = command("train", "-c", SMALL, "-o", *FAULTY, LAYOUT, "Engine.max_steps=-1")
    started += start_ranks(2, endless, **PIPES)
    wait_until(lambda: Path("out/metrics.jsonl").exists() and column("step"), started[0])
    started[1].terminate()
    outputs = [rank.communicate(timeout=30)[0] for rank in started]
    assert [rank.returncode for rank in started] == [143, 143]
    assert f"stopped at step {saved_steps()[-1]}," in outputs[0]
    assert_goes_on_as_if_unbroken(standing_job)


@pytest.mark.parametrize(
    ("size", "layout"), [(2, LAYOUT), pytest.param(4, HYBRID, marks=pytest.mark.slow)]
)
def test_a_failing_ranks_error_comes_last_and_no_process_stays(started, size, layout):
    job, ranks = launched(started, "raise", size, layout)
    *_, last, farewell = job.communicate(timeout=60)[0].splitlines()
    assert last == "ZeroDivisionError: a planted fault"
    assert "Exit code" in farewell
    assert job.returncode and have_ended(ranks)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "ZeroDivisionError: a planted fault"), ("die", "error: rank 1 has ended")],
)
def test_without_a_launcher_the_other_ranks_end_and_name_the_cause(started, fault, message):
    Path("fault").write_text(fault)
    started += start_ranks(2, command("train", "-c", SMALL, "-o", *FAULTY, LAYOUT), **PIPES)
    assert started[0].communicate(timeout=60)[0].splitlines()[-1].startswith(message)
    assert started[0].returncode == 2
    assert started[1].wait(30)


def test_a_rank_that_never_starts_is_named_after_a_bounded_wait(started):
    alone = command("train", "-c", SMALL, "-o", "Distributed.start_timeout=0.2")
    started += start_ranks(2, alone, only=[0], **PIPES)
    (line,) = started[0].communicate(timeout=60)[0].splitlines()
    assert "rank 1 did not come within 0.2 seconds" in line
    assert started[0].returncode == 2


def test_a_rank_that_is_ended_before_training_prints_no_crash_report(started):
    started += start_ranks(2, command("train", "-c", SMALL), only=[0], **PIPES)
    sockets = psutil.Process(started[0].pid).net_connections
    wait_until(lambda: any(one.status == psutil.CONN_LISTEN for one in sockets()), started[0])
    started[0].terminate()
    assert started[0].communicate(timeout=60)[0] == ""
    assert started[0].returncode == -signal.SIGTERM


def test_the_ranks_that_came_learn_which_did_not_and_a_stranger_is_none():
    (port,) = free_ports(1)

    def come(rank):
        if rank == 2:
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            return
        with pytest.raises(InputError, match="ranks 2, 3 did not come"):
            meet("127.0.0.1", port, rank, 4, 0.5)

    on_threads(come, 3)
    with pytest.raises(InputError, match="rank 0 did not answer"):
        meet("127.0.0.1", port, 1, 2, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one", "dp2", "mp2pp2"])
def test_a_short_drill(layout, tmp_path):
    drill(layout, ["kill", "read", "kill", "write", "stall", "read"], seed=1, folder=tmp_path)
