"""Steps whose loss or gradient is not finite."""

import math
from pathlib import Path

import numpy as np
import pytest

from fleetx import InputError
from tests.helpers import assert_same_bits, column, saved_steps, tensors, train

DIVERGES = [
    "Model.module=tests.faulty_modules.Diverges",
    "Engine={max_steps: 9, max_skipped_steps: 3, save_load: {save_steps: 1, keep_last: 1}}",
]


@pytest.mark.usefixtures("any_ranks")
def test_skipped_steps_are_reported_and_leave_the_mean_of_the_others(logged):
    Path("bad_steps").write_text("2 3 5 6")
    train(*DIVERGES, "Engine.logging_freq=3")
    assert column("found_inf") == [2, 2, 0]
    assert all(map(math.isfinite, column("loss")))
    assert [f"step {n} was skipped" in logged.text for n in (1, 2, 3, 4)] == [0, 1, 1, 0]


@pytest.mark.usefixtures("any_ranks")
@pytest.mark.parametrize("resumes", [False, True])
def test_too_many_in_a_row_stop_the_run_and_the_last_good_checkpoint_stays(resumes):
    Path("bad_steps").write_text("4 5 6 7")
    train(*DIVERGES, "Engine.max_steps=3", out="good")
    if resumes:
        train(*DIVERGES, "Engine.max_steps=5")
    with pytest.raises(InputError, match=r"since step 4, for 3 in a row.*is out/.*step_00000003$"):
        train(*DIVERGES)
    assert saved_steps() == [3, 4, 5]
    assert_same_bits(tensors("out/checkpoints/step_00000003"), tensors("good"))
    assert train(*DIVERGES, "Engine.max_skipped_steps=-1").step == 9
    assert saved_steps() == [9]


def test_a_skipped_step_leaves_the_terms_and_predictions_of_the_others():
    train("Model.module=tests.toy_module.ReportsItsLoss", "Engine={logging_freq: 2, eval_freq: -1}")
    assert column("found_inf")[0] == 1
    assert column("again") == pytest.approx(column("loss"))
    assert column("predicted") == [1] * len(column("loss"))


@pytest.mark.filterwarnings("ignore:When training")
def test_a_skipped_step_leaves_no_trace_in_a_batch_norm(monkeypatch):
    monkeypatch.setattr(
        "tests.toy_module.Weighted.values", lambda _, n: [math.nan if n == 5 else n * 1.0]
    )
    train("Model.module=tests.toy_module.WithStockLayers", "Engine.eval_freq=-1")
    assert sum(column("found_inf")) == 1
    assert all(np.isfinite(values).all() for values in tensors().values())


def test_a_run_that_skips_every_step_fails_however_short_it_is():
    Path("bad_steps").write_text("1 2")
    for _ in range(2):
        with pytest.raises(InputError, match="has not been finite since step 1, for 2 in a row"):
            train(*DIVERGES, "Engine.max_steps=2")
