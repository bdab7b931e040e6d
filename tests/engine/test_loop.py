"""Steps, epochs, accumulation and evaluation, mostly on a module whose numbers are known."""

import tracemalloc

import numpy as np
import pytest

from fleetx import InputError
from tests import toy_module
from tests.helpers import assert_same_bits, column, records, saved_steps, tensors, train

TOY = "Model.module=tests.toy_module.Weighted"
STILL = ["Optimizer.lr.learning_rate=0", "Optimizer.grad_clip="]


@pytest.fixture(autouse=True)
def forget_batches():
    toy_module.seen.clear()


def batches(training=True):
    return [batch for is_training, batch in toy_module.seen if is_training == training]


def test_max_steps_is_exactly_that_many_updates():
    sgd = "Optimizer={name: SGD, weight_decay: 0, grad_clip: , lr: {learning_rate: 1}}"
    assert train(TOY, sgd).step == 6
    assert column("step") == [1, 2, 3, 4, 5, 6]
    assert tensors()["weight"].item() == pytest.approx(1 - 6)


def test_micro_batches_weigh_in_by_their_targets():
    train(TOY, *STILL, "Global={global_batch_size: 2, micro_batch_size: 1}")
    assert column("loss") == [1] * 6  # [4] and [0, 0, 0]
    assert column("grad_norm") == pytest.approx([1] * 6)


def test_a_report_has_the_mean_since_the_last():
    train(TOY, *STILL, "Global.global_batch_size=1", "Engine={max_steps: 5, logging_freq: 2}")
    assert (column("step"), column("loss")) == ([2, 4, 5], [1, 1, 4])


def test_clipping_scales_the_update_but_not_the_reported_norm():
    sgd = "Optimizer={name: SGD, weight_decay: 0, lr: {learning_rate: 1}}"
    train(TOY, sgd, "Optimizer.grad_clip.clip_norm=0.25", "Engine.max_steps=1")
    assert (column("grad_norm"), tensors()["weight"].item()) == ([1], 0.75)


def test_step_mode_runs_on_across_epochs():
    train(TOY, "Engine.max_steps=3")
    assert batches()[-1] == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("drop_last", "starts_and_sizes"),
    [
        (False, [(0, 4), (4, 4), (8, 2), (10, 4), (14, 4)]),
        (True, [(0, 4), (4, 4), (10, 4), (14, 4)]),
    ],
)
def test_fractional_epochs(drop_last, starts_and_sizes):
    epochs = "Engine={max_steps: , num_train_epochs: 1.5}"
    train(TOY, *STILL, epochs, f"Data.Train.sampler.drop_last={drop_last}")
    assert [(batch[0], len(batch)) for batch in batches()] == starts_and_sizes
    assert column("loss") == [1] * len(starts_and_sizes)
    ends = [3, 5] if not drop_last else [2, 4]
    assert column("step", split="eval") == saved_steps() == ends


@pytest.mark.parametrize("size", [1, 3, 4, 16])
def test_evaluation_scores_each_sample_once_at_any_batch_size(size):
    train(
        TOY, *STILL, "Engine={max_steps: 1, eval_iters: -1}", f"Data.Eval.sampler.batch_size={size}"
    )
    assert [i for batch in batches(training=False) for i in batch] == list(range(10))
    assert max(map(len, batches(training=False))) == min(size, 10)
    assert column("loss", split="eval") == [1]


def test_eval_freq_and_eval_iters():
    train(TOY, "Engine={max_steps: 5, eval_freq: 2, eval_iters: 1}")
    assert column("step", split="eval") == [2, 4, 5]
    assert batches(training=False) == [[0, 1, 2, 3]] * 3
    train(TOY, "Engine.eval_freq=-1", out="never")
    assert not records("never", "eval")


def test_validation_has_its_own_length_no_dropout_and_leaves_training_alone():
    split = "Data.Train.dataset.split=[8, 1, 1]"
    train(split, "Engine.eval_freq=-1", out="without")
    train(split, "Engine.eval_freq=1", "Data.Eval.dataset.max_seq_len=5")
    assert_same_bits(tensors(), tensors("without"))
    assert column("step", split="test") == [6]
    train(split, "Engine.eval_freq=1", "Optimizer.lr.learning_rate=0", out="still")
    assert len(set(column("loss", "still", "eval"))) == 1


def test_a_step_that_overflows_is_skipped_and_reported():
    sgd = "Optimizer={name: SGD, weight_decay: 0, grad_clip: , lr: {learning_rate: 1}}"
    train(
        "Model.module=tests.toy_module.OverflowsOnce", sgd, "Engine={max_steps: 3, eval_freq: -1}"
    )
    assert (column("found_inf"), column("loss")) == ([1, 0, 0], [None, 1, 0])
    assert tensors()["weight"].item() == -1


def test_the_model_learns():
    train("Engine={max_steps: 150, logging_freq: 50}", "Global.global_batch_size=16")
    assert column("loss")[-1] < 1.3 < np.log(257)


def test_start_up_does_not_grow_with_max_steps(monkeypatch):
    def stop(*_):
        raise InputError("far enough")

    monkeypatch.setattr("fleetx.objectives.Pretrain.step", stop)
    peaks = []
    for steps in (10, 10, 10**15):
        tracemalloc.start()
        with pytest.raises(InputError, match="far enough"):
            train(f"Engine.max_steps={steps}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6


def test_a_run_without_a_limit_goes_on(monkeypatch):
    def values(self, position):
        if position == 4000:
            raise InputError("far enough")
        return [1.0]

    monkeypatch.setattr(toy_module.Weighted, "values", values)
    with pytest.raises(InputError, match="far enough"):
        train(TOY, "Engine={max_steps: -1, logging_freq: 500, eval_freq: -1}")
    assert column("step") == [500, 1000]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("GPTModul", "did you mean GPTModule"),
        ("nowhere.Thing", "no module nowhere"),
        ("tests.toy_module.Rows", "not a subclass"),
    ],
)
def test_a_wrong_module_is_named(name, message):
    with pytest.raises(InputError, match=message):
        train(f"Model.module={name}")
