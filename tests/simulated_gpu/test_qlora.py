"""LoRA on a quantized base on one simulated GPU, against the CPU's kernels."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import fleetx
from fleetx import ops
from fleetx.ops import frozen
from tests.families import peer_of
from tests.helpers import TEXT, trained_config
from tests.simulated_gpu.runs import CPU, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("family", "base_type", "precision"),
    [
        ("deepseek_v3", "int4", "float32"),
        ("biases", "int4", "bfloat16 O2"),
        ("tied", "int8", "float16 O1"),
    ],
)
def test_it_trains_and_decodes_as_on_the_cpu(family, base_type, precision):
    peer_of(family)
    Path("text.txt").write_text(TEXT)
    keys = [f"Model={{pretrained: hf, lora: {{rank: 3, base_type: {base_type}}}}}"]
    keys += ["Engine.max_steps=2"]
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)
    if precision == "float32":
        greedy = "Model.tokenizer=bytes", "Generation={temperature: 0, max_dec_len: 4}"
        devices = [CPU], ["Global.device=gpu", "Engine.mix_precision.enable=false"]
        texts = {
            fleetx.generate(trained_config("gpu", *greedy, *x), ["a"])[0].text for x in devices
        }
        assert len(texts) == 1


def test_no_dequantized_weight_outlasts_its_matmul(monkeypatch):
    def allocated():
        return paddle.base.core.device_memory_stat_current_value("Allocated", 0)

    side, start = 256, allocated()
    monkeypatch.setattr(frozen, "CHUNK_VALUES", side * side // 4)
    weights = [frozen.frozen_weight("int4", side, side, False) for _ in range(4)]
    for weight in weights:
        weight.write(np.eye(side, dtype=np.float32))
    y = x = paddle.to_tensor(np.ones((1, side), np.float32), stop_gradient=False)
    for weight in weights:
        y = ops.linear(y, weight)
    assert 4 * side * side * 18 / 32 <= allocated() - start < side * side * 4
    y.sum().backward()
    np.testing.assert_allclose(x.grad, 1, rtol=1e-2)
