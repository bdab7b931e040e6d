"""The logit cap in a GPU's chunked loss, against the CPU."""

from pathlib import Path

import pytest

from fleetx.ops.gpu import loss
from tests.helpers import TEXT
from tests.simulated_gpu.runs import CPU, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")


def test_the_capped_loss_in_chunks_of_a_padded_table_is_the_cpus(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 5 * 384)
    Path("text.txt").write_text(TEXT)
    model = "Model={architecture: gemma4_text, num_layers: 1, global_head_dim: 8}"
    keys = model, "Model.final_logit_softcapping=0.5", "Engine.max_steps=1"
    assert_near(record("gpu", *keys, *on_gpu("float32")), record("cpu", CPU, *keys), "float32")
