"""Signals. tests/parallel/test_faults.py sends them to real ranks."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from fleetx.distributed.control.plane import ControlPlane
from fleetx.engine.preemption import PreemptionHandler
from tests.helpers import assert_same_bits, column, records, saved_steps, tensors, train
from tests.parallel.processes import control_planes, on_threads

STOPS = ["Model.module=tests.faulty_modules.StopsItself", "Engine.eval_freq=2"]


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize(("place", "step"), [("train 12", 3), ("eval 4", 2)])
def test_a_stop_within_a_long_pass_saves_the_step_before(place, step):
    """The pass has already changed the batch norm's statistics, or was to decide the best step."""
    unbroken, handler = train(*STOPS, out="unbroken"), signal.getsignal(signal.SIGTERM)
    Path("stop_at").write_text(place)
    stopped = train(*STOPS)
    assert (stopped.step, stopped.stop_signal, saved_steps()[-1]) == (step, signal.SIGTERM, step)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert train(*STOPS).best_checkpoint.name == unbroken.best_checkpoint.name
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("loss") == column("loss", "unbroken")
    assert records(split="eval") == records("unbroken", "eval")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_repeated_signal_does_not_disturb_the_save():
    saved = []

    def work():
        signal.raise_signal(signal.SIGTERM)
        while True:
            with handler.critical_section():
                time.sleep(0.001)

    def save():
        time.sleep(0.1)  # in which the main thread leaves the work
        os.kill(os.getpid(), signal.SIGTERM)
        saved.append(True)

    with PreemptionHandler(ControlPlane()) as handler:
        assert (handler.run(work, save), saved) == (signal.SIGTERM, [True])


@pytest.mark.filterwarnings("ignore:When training")
def test_an_owed_validation_that_is_the_best_gets_a_checkpoint_in_a_new_folder():
    Path("stop_at").write_text("eval 4")
    train(*STOPS, out="stopped")
    train(*STOPS, "Engine.save_load={ckpt_dir: stopped, keep_last: -1}")
    assert saved_steps()[0] == 2


def test_ranks_stop_after_the_same_change_whenever_one_is_asked_to():
    ranks = control_planes(3)
    for seed in range(30):
        asked_rank, asked_at = divmod(seed, 10)

        def run(rank, seed=seed, asked=(asked_rank, asked_at)):
            control, chance, changes, saved = ranks[rank], random.Random(3 * seed + rank), [], []

            def work():
                for step in range(10):
                    if (rank, step) == asked:
                        handler.request(signal.SIGTERM)
                    time.sleep(chance.uniform(0, 0.001))
                    control.barrier("gradients")
                    time.sleep(chance.uniform(0, 0.001))
                    with handler.critical_section():
                        changes.append(step)

            control.next_command()
            with PreemptionHandler(control) as handler:
                return handler.run(work, lambda: saved.append(len(changes))), len(changes), saved

        first, *others = on_threads(run, 3)
        assert others == [first, first]
        assert first == (signal.SIGTERM if first[1] < 10 else 0, first[1], [first[1]])
