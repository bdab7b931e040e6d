"""Master weights and loss scaling. A CPU has no AMP, so a 16-bit layer stands in for it."""

import json
from pathlib import Path

import paddle
import pytest

from fleetx.config.precision import PrecisionPolicy
from fleetx.config.schema import MixedPrecisionConfig
from tests import toy_module
from tests.helpers import assert_same_bits, column, tensors, train
from tests.parallel.traps import float16_as_on_a_gpu

HALF = [
    "Model.module=tests.engine.test_precision.Half",
    "Engine={eval_freq: -1, mix_precision: {enable: true, scale_loss: 262144}}",
    "Optimizer={name: SGD, weight_decay: 0, grad_clip: , lr: {learning_rate: 1e-4}}",
]


class Half(toy_module.Weighted):
    def step(self, batch):
        assert self.model.weight.dtype == paddle.float16
        total = self.model.weight.astype("float32").sum() * len(batch)
        return toy_module.fleetx.Losses(total, len(batch))


@pytest.mark.usefixtures("both_paths")
def test_overflows_lower_the_scale_and_masters_keep_small_updates(monkeypatch):
    float16_as_on_a_gpu(monkeypatch)
    train(*HALF, "Engine.max_steps=10")
    assert column("found_inf") == [1, 1, 1] + [0] * 7  # float16 ends at 65504
    assert column("loss_scale") == [131072, 65536] + [32768] * 8
    assert column("grad_norm")[3:] == [1] * 7
    assert tensors()["weight"].item() == pytest.approx(1 - 7e-4, abs=1e-6)
    # One update is below float16's spacing, so the model moves only once they have added up.
    assert set(column("loss")) == {1, 1 - 2**-11}


def test_masters_and_the_scale_survive_a_resume(any_ranks):
    any_ranks.set_trap("float16_as_on_a_gpu")
    halves = [*HALF, "Global.micro_batch_size=2"]  # whose gradients overflow one step less
    train(*halves, "Engine.max_steps=10", out="unbroken")
    train(*halves, "Engine.max_steps=5")
    train(*halves, "Engine.max_steps=10")
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("loss") == column("loss", "unbroken")
    state = json.loads(Path("out/checkpoints/step_00000010/manifest.json").read_text())["state"]
    assert (state["loss_scaler"], state["updates"]) == ({"scale": 65536, "good_steps": 8}, 8)


@pytest.mark.parametrize(("keys", "lines"), [("", 0), (", dtype: float16", 1)])
def test_a_cpu_uses_float32_and_says_so_if_a_type_was_named(keys, lines, logged):
    train(f"Engine.mix_precision={{enable: true{keys}}}")
    train(out="plain")
    assert logged.text.count("float16") == logged.text.count("this run uses float32") == lines
    assert_same_bits(tensors(), tensors("plain"))


def test_only_float16_is_scaled_and_only_o2_has_masters():
    def chosen(**keys):
        precision = PrecisionPolicy.of(MixedPrecisionConfig(enable=True, **keys), on_gpu=True)
        return precision.initial_loss_scale, precision.has_masters

    assert chosen(level="O1") == (32768, False)
    assert chosen(dtype="bfloat16") == (None, True)
