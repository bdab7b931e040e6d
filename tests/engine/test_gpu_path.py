"""What a CPU can show of the GPU's path. tests/parallel/ does the same for each layout."""

import paddle
import pytest

from fleetx.engine import metrics
from fleetx.planner.devices import peak_tflops
from tests import finetuning
from tests.helpers import column, records, train
from tests.parallel.traps import gpu_ops_without_host_waits, precision_as_on_a_gpu


@pytest.mark.parametrize("task", [[], finetuning.CLASSIFY, finetuning.INSTRUCT])
def test_no_step_makes_the_host_wait(task, monkeypatch):
    finetuning.prepare()
    gpu_ops_without_host_waits(monkeypatch)
    train(*task)
    assert len(column("loss")) > 1  # the watch starts with the second step


def test_a_step_that_would_wait_is_noticed(monkeypatch):
    gpu_ops_without_host_waits(monkeypatch)
    with pytest.raises(AssertionError, match=r"toy_module\.py calls to_tensor"):
        train("Model.module=tests.toy_module.Weighted")


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("Tesla V100-PCIE-32GB", 112),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_gpus_with_like_names_are_told_apart(name, peak):
    assert peak_tflops(name) == peak


@pytest.mark.parametrize("is_mixed", [True, False])
def test_the_log_shows_mfu_for_a_known_gpu_in_mixed_precision(is_mixed, monkeypatch, logged):
    precision_as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(metrics, "on_gpu", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda: "NVIDIA A100-SXM4-80GB")
    monkeypatch.setattr(paddle.device.cuda, "max_memory_allocated", lambda: 0)
    train(f"Engine.mix_precision={{enable: {is_mixed}, level: O1}}")
    last = records()[-1]
    assert last.get("mfu") == (pytest.approx(last["tflops"] / 312) if is_mixed else None)
    assert ("MFU: 0.0%" in logged.text) == is_mixed
