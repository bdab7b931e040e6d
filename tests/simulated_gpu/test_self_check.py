"""A GPU checks its fused ops before the first step, and `verify` reports on it."""

from pathlib import Path

import paddle
import pytest

from fleetx.cli import main
from fleetx.ops import gpu, native, self_check
from fleetx.verification.comparison import TOLERANCES
from tests.helpers import SMALL, TEXT
from tests.parallel.jobs import assert_same_run
from tests.simulated_gpu.runs import CPU, FAMILIES, on_gpu, record

pytestmark = pytest.mark.usefixtures("device")

OPS = [*self_check.MODEL_OPS, "adamw_"]


def failed(dtype="float16", **sizes):
    verdicts = self_check.check_model_ops(dtype, self_check.Sizes(**sizes))
    verdicts = verdicts + self_check.check_optimizer_ops(dtype)
    return {verdict.op: verdict.text for verdict in verdicts if verdict.has_failed}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_sound_ops_pass(dtype):
    assert failed(dtype, dropout=0.1) == {}


def test_in_float16_every_op_is_checked(device):
    failed()
    assert set(device.fused_ops.calls) >= set(self_check.MODEL_OPS)


@pytest.mark.parametrize("op", OPS)
def test_an_op_that_misreads_an_input_is_found(op, monkeypatch):
    def misreading(*arguments):
        place = int(op == "adamw_")  # the gradient
        return right(*arguments[:place], -arguments[place], *arguments[place + 1 :])

    right = getattr(paddle._C_ops, op)
    monkeypatch.setattr(paddle._C_ops, op, misreading)
    assert list(failed()) == [op] and "differs from its reference" in failed()[op]


def test_an_op_whose_backward_pass_alone_is_wrong_is_found(monkeypatch):
    right = paddle._C_ops.swiglu
    monkeypatch.setattr(paddle._C_ops, "swiglu", lambda x, y: right(2 * x - x.detach(), y))
    assert list(failed()) == ["swiglu"]


def test_a_run_replaces_ops_that_fail_and_a_kernel_that_cannot_be_built(monkeypatch, logged):
    def fail(*_):
        raise OSError("no kernel image is available")

    Path("text.txt").write_text(TEXT)
    reference = record("cpu", CPU, *FAMILIES["llama"])
    for op in self_check.MODEL_OPS:
        monkeypatch.setattr(paddle._C_ops, op, fail)
    monkeypatch.setattr(native, "_library", lambda: None)
    assert_same_run(record("gpu", *on_gpu("float32"), *FAMILIES["llama"]), reference)
    assert (
        "swiglu is replaced by slower ops, since on rank 0 it fails: no kernel image" in logged.text
    )
    assert "fleetx_optimizer_step" in gpu.replaced and "adamw_" not in gpu.replaced


def test_verify_compares_the_gpus_with_the_cpu(capsys):
    keys = [*FAMILIES["llama"], *on_gpu("bfloat16 O2"), "Distributed.mp_degree=2"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys, "--device", "gpu"]) == 0
    report = capsys.readouterr().out
    for text in (
        "4 x Simulated A100, sm_80",
        f"Paddle {paddle.__version__}",
        "flashmask_attention              agrees within",
        "GPU, 2 ranks = mp 2, float32, steps 2 to 4, against the CPU",
        "GPU, 2 ranks = mp 2, bfloat16, O2, steps 2 to 4, against the CPU",
        "PASSED",
    ):
        assert text in report


def test_verify_names_the_tensor_that_a_gpu_gets_wrong(capsys):
    module = "Model.module=tests.simulated_gpu.faults.WrongOnGpus"
    assert main(["verify", "-c", str(SMALL), "-o", module, "--device", "gpu"]) == 1
    assert (
        "FAILED: GPU, one process, float32: the gradient of gpt.decoder.norm.bias"
        in capsys.readouterr().out
    )
