"""A scheduler's signals, a terminal that goes away, and the Slurm script."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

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
    train,
)
from tests.parallel.jobs import Case, run_cases
from tests.parallel.processes import ranks_of, wait_until

ENDLESS = ["-o", "Engine.max_steps=-1", "Engine.save_load={output_dir: out, save_steps: -1}"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def steps_reported():
    path = Path("out/metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def assert_saved_and_goes_on_as_if_unbroken():
    (step,) = saved_steps()
    assert step == column("step")[-1]
    for out in ("out", "unbroken"):
        train(f"Engine.max_steps={step + 2}", out=out)
    assert_same_bits(tensors(), tensors("unbroken"))


def test_sigusr1_saves_and_under_nohup_a_hang_up_is_ignored(started):
    arguments = ["nohup", *command("train", "-c", SMALL, *ENDLESS)]
    started.append(job := subprocess.Popen(arguments, env=environment(), **QUIET))
    wait_until(steps_reported, job)
    job.send_signal(signal.SIGHUP)
    before = steps_reported()
    wait_until(lambda: steps_reported() > before + 20, job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 128 + signal.SIGUSR1
    assert_saved_and_goes_on_as_if_unbroken()


def test_a_terminal_that_hangs_up_gets_a_save(started):
    window, terminal = pty.openpty()
    job = subprocess.Popen(
        command("train", "-c", SMALL, *ENDLESS),
        env=environment(TERM="xterm"),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        stdout=terminal,
        stderr=terminal,
    )
    started.append(job)
    os.close(terminal)
    wait_until(lambda: os.read(window, 1 << 16) and steps_reported(), job)
    os.close(window)  # from now on every write fails
    job.send_signal(signal.SIGHUP)
    assert job.wait(60) == 128 + signal.SIGHUP
    assert_saved_and_goes_on_as_if_unbroken()


def test_a_closed_log_does_not_end_a_run(started):
    options = ["Model.module=tests.faulty_modules.Prints", "Engine.save_load.output_dir=out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    arguments = command("train", "-c", SMALL, "-o", *options, "Engine.max_steps=40")
    job = subprocess.Popen(arguments, env=environment(), **pipes)
    job.stdout.readline()
    job.stdout.close()  # as `head` does
    assert job.wait(120) == 0
    assert saved_steps() == [40]
    assert "[train] step 40/40" in Path("out/train.log").read_text()


def test_data_parallel_replicas_share_the_writing():
    stock = ["Model.module=tests.toy_module.WithStockLayers"]
    run_cases(2, [Case("out", command="train"), Case("stock", stock, command="train")])
    folder = Path("out/checkpoints/step_00000006")
    files = json.loads((folder / "manifest.json").read_text())["files"]
    sizes = [sum(x["size"] for name, x in files.items() if f"-0000{n}-" in name) for n in (0, 1)]
    values = sum(tensor.nbytes for tensor in tensors().values())
    assert values < sum(sizes) < 1.05 * values
    assert max(sizes) < 1.05 * min(sizes)
    from safetensors.numpy import load_file

    first = load_file("stock/checkpoints/step_00000006/model-00000-000.safetensors")
    assert {"1._mean", "1._variance"} <= first.keys()  # which differ between the replicas


# Stand-ins for the script's two Slurm commands. srun ends with its tasks' highest status.
SRUN = f"""#!{sys.executable}
import os, subprocess, sys
command = sys.argv[sys.argv.index("bash") :]
ranks = [dict(os.environ, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
sys.exit(max(task.wait() for task in [subprocess.Popen(command, env=rank) for rank in ranks]))
"""
SCONTROL = '#!/bin/sh\n[ "$1" = show ] && echo "$3" || echo "$@" >> requeued\n'


def test_the_slurm_script_saves_on_notice_requeues_and_finishes(started):
    Path("bin").mkdir()
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    Path("tools").symlink_to(ROOT / "tools")
    script = ROOT / "projects/gpt/train.slurm"
    assert "#SBATCH --signal=USR1@" in script.read_text()  # without B:, the tasks get it
    variables = environment(
        PATH=f"{Path('bin').absolute()}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        SLURM_JOB_ID="7",
        SLURM_JOB_NODELIST="127.0.0.1",
        SLURM_NTASKS_PER_NODE="2",
        MASTER_PORT=str(*free_ports(1)),
    )
    started.append(
        job := subprocess.Popen(["bash", script, SMALL, *ENDLESS], env=variables, **QUIET)
    )
    wait_until(steps_reported, job)
    for task in ranks_of(*ranks_of(job)):
        task.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 128 + signal.SIGUSR1
    (step,) = saved_steps()
    again = ["bash", script, SMALL, *ENDLESS, f"Engine.max_steps={step + 2}"]
    subprocess.run(again, env=variables, check=True, timeout=120, **QUIET)
    assert column("step") == list(range(1, step + 3))
    assert Path("requeued").read_text() == "requeue 7\n"
