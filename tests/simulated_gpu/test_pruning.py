"""`prune` on the simulated GPU, against the CPU."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file

import fleetx
from tests.helpers import TEXT, relative_error, trained_config
from tests.peers import random_model
from tests.simulated_gpu.runs import CPU, on_gpu

pytestmark = pytest.mark.usefixtures("device")

SIZES = {"ffn_hidden_size": 39, "num_key_value_heads": 1, "hidden_size": 30, "num_layers": 2}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16 O2", 2e-2)])
def test_a_gpu_keeps_what_the_cpu_keeps(precision, tolerance):
    random_model("olmo2", hidden_size=32, head_dim=16, num_hidden_layers=3)
    Path("text.txt").write_text(TEXT)
    keys = {"cpu": [CPU], "gpu": ["Engine.mix_precision.enable=false", *on_gpu(precision)]}
    figures = {
        name: fleetx.prune(
            trained_config("hf", "Model.tokenizer=bytes", *own),
            name,
            "text.txt",
            samples=8,
            **SIZES,
        )
        for name, own in keys.items()
    }
    assert figures["gpu"]["after"] == pytest.approx(figures["cpu"]["after"], rel=tolerance)
    expected = load_file("cpu/model.safetensors")
    for name, values in load_file("gpu/model.safetensors").items():
        assert relative_error(values, expected[name]) < tolerance, name
