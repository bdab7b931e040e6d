"""Breaks a run at random moments and restarts it. It must end as the unbroken run does."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from tests.helpers import (
    ROOT,
    SMALL,
    TEXT,
    assert_same_bits,
    environment,
    records,
    saved_steps,
    tensors,
)
from tests.parallel.jobs import launcher
from tests.parallel.processes import have_ended, ranks_of, wait_until
from tests.reliability.io_faults import io_fault

LAYOUTS = {
    "one": (1, []),
    "dp2": (2, []),
    "mp2pp2": (4, ["Distributed={mp_degree: 2, pp_degree: 2}"]),
}
FAULTS = {"kill": 2, "read": 1, "write": 1, "stall": 1}  # and how often each is chosen
STALL_SECONDS = 4
# Dropout and clipping are on, the rate changes, and a save takes about as long as a step.
RUN = [
    "Model={hidden_size: 192, num_layers: 4, initializer_range: 0.02}",
    "Global.micro_batch_size=2",
    "Engine={eval_freq: 4, eval_iters: 1, save_load: {save_steps: 3, keep_last: 2}}",
    "Optimizer.lr={_inherited_: false, max_lr: 1e-3, decay_steps: 1000}",
    "Data.Train.dataset.split=[9, 1, 0]",
]


class Job:
    def __init__(self, folder, layout, out, last_step, *more, **variables):
        ranks, overrides = LAYOUTS[layout]
        script = [ROOT / "tools/train.py", "-c", SMALL, "-o", *RUN, *overrides, *more]
        script += [f"Engine.save_load.output_dir={out}", f"Engine.max_steps={last_step}"]
        self.out, self.terminal, self.size = folder / out, folder / "terminal.txt", ranks
        self._log_start = len(self._whole_log())
        with self.terminal.open("w") as terminal:
            self.process = subprocess.Popen(
                launcher(ranks, *script) if ranks > 1 else [sys.executable, *script],
                cwd=folder,
                env=environment(
                    GLOO_SOCKET_IFNAME="lo", FLEETX_CACHE=str(folder / "cache"), **variables
                ),
                stdout=terminal,
                stderr=terminal,
            )

    def _whole_log(self):
        path = self.out / "train.log"
        return path.read_bytes() if path.exists() else b""

    def log(self):
        return self._whole_log()[self._log_start :].decode(errors="replace")

    def is_saving(self):
        return any(self.out.glob("checkpoints/.step*.partial"))

    def wait_until(self, condition):
        try:
            wait_until(condition, self.process, pause=0.001)
        except AssertionError as error:
            self.process.kill()
            raise AssertionError(f"{error}\n{self.terminal.read_text()[-3000:]}") from None

    def wait_until_or_end(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, pause=0.005)

    def finish(self):
        assert self.process.wait() == 0, self.terminal.read_text()[-3000:]

    def ranks(self):
        """In the order of their numbers, once all have started."""
        if self.size == 1:
            return [psutil.Process(self.process.pid)]

        def started():
            with suppress(psutil.NoSuchProcess):
                found = {x.environ().get("PADDLE_TRAINER_ID"): x for x in ranks_of(self.process)}
                return [found.get(str(rank)) for rank in range(self.size)]
            return [None]

        self.wait_until(lambda: all(started()))
        return started()

    def reach(self, moment, chance):
        if moment == "start":  # while it reads the checkpoint and rewinds the reports
            self.wait_until(self.log)
            time.sleep(chance.uniform(0, 0.05))
            return
        steps = chance.randint(1, 10)
        self.wait_until(lambda: self.log().count("[train]") >= steps)
        if moment == "save":
            self.wait_until(self.is_saving)
        time.sleep(chance.uniform(0, 0.03 if moment == "save" else 0.2))

    def moment(self):
        has_stepped = "[train]" in self.log()
        return (
            "at the start" if not has_stepped else "in a save" if self.is_saving() else "in a step"
        )

    def ended(self, ranks):
        """Waits for its failure. Returns all that its ranks have printed."""
        try:
            assert self.process.wait(90) != 0
            wait_until(lambda: have_ended(ranks), seconds=10)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            kill([*ranks, self.process])
            raise AssertionError(f"{error}\n{self.terminal.read_text()[-3000:]}") from None
        assert "falling back" not in self.log(), "a fault damaged a checkpoint that counted"
        logs = [self.terminal, *self.terminal.parent.glob("log/workerlog.*")]
        return "".join(path.read_text(errors="replace") for path in logs)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_once(start, size, chance):
    """Each of these three returns what happened, or None if the fault did not strike."""
    job = start()
    ranks = job.ranks()
    job.reach(chance.choices(["start", "step", "save"], [1, 2, 3])[0], chance)
    kills_one = size > 1 and chance.random() < 0.5
    kill([chance.choice(ranks)] if kills_one else [*ranks, job.process])
    moment = job.moment()
    job.ended(ranks)
    return f"{'one rank' if kills_one else 'the whole job'} {moment}"


def suspend_once(start, size, chance):
    job, victim = start(f"Distributed.stall_timeout={STALL_SECONDS}"), chance.randrange(size)
    ranks = job.ranks()
    job.reach(chance.choice(["start", "step", "save"]), chance)
    ranks[victim].suspend()
    moment = job.moment()
    assert_stall_is_named(job.ended(ranks), victim)
    return f"SIGSTOP {moment}"


def fail_once(kind, start, size, chance, note):
    """One file operation fails or hangs, in the output folder or in the token files."""
    victim = chance.randrange(size)
    targets = {"/broken/": 40, "/checkpoints/": 20, "/step_": 20} if victim == 0 else {}
    targets = targets or ({"/checkpoints/": 12} if kind == "write" else {"/checkpoints/": 40})
    targets |= {} if kind == "write" else {"/tokens/": 30, "manifest.json": 2}
    text, most = chance.choice(sorted(targets.items()))
    skip = chance.randrange(most * chance.choice([1, 1, 4]))
    note.unlink(missing_ok=True)
    fault = io_fault(kind, text, skip, victim if size > 1 else None, note)
    job = start(f"Distributed.stall_timeout={STALL_SECONDS if kind == 'stall' else 60}", **fault)
    ranks = job.ranks()
    job.wait_until_or_end(lambda: note.exists() or job.log().count("[train]") > 24)
    if not note.exists():
        kill([*ranks, job.process])
        job.ended(ranks)
        return None
    moment, steps = job.moment(), job.log().count("[train]")
    job.wait_until_or_end(lambda: job.log().count("[train]") > steps + 12)
    if job.process.poll() is None:  # as after a fault in the log, a picture or a pruning
        kill([*ranks, job.process])
        job.ended(ranks)
        return f"{moment}, and the run went on"
    output = job.ended(ranks)
    if kind == "stall":
        assert_stall_is_named(output, victim)
    else:
        cause = "Stale file handle" if kind == "read" else "No space left"
        assert "Traceback" not in output and cause in output, (
            f"{note.read_text()}\n{output[-3000:]}"
        )
    return moment


def assert_stall_is_named(output, rank):
    named = f"the job was waiting for rank {rank},", f"rank {rank} was frozen"
    assert any(text in output for text in named), f"rank {rank} stalled:\n{output[-6000:]}"


def inject(kind, folder, layout, chance):
    shutil.rmtree(folder / "log", ignore_errors=True)
    start, size = partial(Job, folder, layout, "broken", -1), LAYOUTS[layout][0]
    if kind == "kill":
        return kill_once(start, size, chance)
    if kind == "stall" and size > 1 and chance.random() < 0.5:
        return suspend_once(start, size, chance)
    return fail_once(kind, start, size, chance, folder / "struck")


def drill(layout, kinds, seed, folder):
    """Injects one fault of each of `kinds`."""
    (folder / "text.txt").write_text(TEXT)
    chance, counts, broken = random.Random(seed), Counter(), folder / "broken"
    Job(folder, layout, "warm-up", 1).finish()  # builds the kernels and the token files
    for number, kind in enumerate(kinds, 1):
        before, outcome = max(saved_steps(broken), default=0), None
        while outcome is None:
            outcome = inject(kind, folder, layout, chance)
        counts[kind, outcome] += 1
        newest = max(saved_steps(broken), default=0)
        assert newest >= before, "the newest checkpoint is gone"
        assert not list(broken.glob("checkpoints/damaged*")), "a whole checkpoint was set aside"
        print(f"{layout}, fault {number}: {kind}, {outcome}; step {newest} is saved", flush=True)

    last_step = max(saved_steps(broken), default=0) + 8
    for out in ("broken", "unbroken"):
        Job(folder, layout, out, last_step).finish()
    assert_same_bits(tensors(broken), tensors(folder / "unbroken"))
    for split in ("train", "eval"):
        found, expected = (
            [(x["step"], x["loss"], x.get("lr")) for x in records(out, split)]
            for out in (broken, folder / "unbroken")
        )
        assert found == expected, split
    assert [x["step"] for x in records(broken)] == list(range(1, last_step + 1))
    assert saved_steps(broken) == saved_steps(folder / "unbroken")
    print(f"{layout}: the same bits, and each of {last_step} steps once, after {len(kinds)} faults")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{count:6}  {kind}, {outcome}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--faults", type=int, default=200, help="in all layouts together")
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cycle = [kind for kind in options.kinds for _ in range(FAULTS[kind])]
    kinds = [cycle[number % len(cycle)] for number in range(options.faults)]
    random.Random(options.seed).shuffle(kinds)
    for number, layout in enumerate(options.layouts):
        with tempfile.TemporaryDirectory(prefix="fleetx-drill-") as folder:
            own = kinds[number :: len(options.layouts)]
            drill(layout, own, options.seed + number, Path(folder))


if __name__ == "__main__":
    main()
