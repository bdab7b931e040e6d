"""A GPU checks its fused ops before the first step, and `verify` reports on it."""

from pathlib import Path

import paddle
import pytest

import fleetx
from fleetx.cli import main
from fleetx.ops import gpu
from fleetx.ops.gpu import self_check
from fleetx.ops.runtime import native
from fleetx.verification.comparison import TOLERANCES
from tests.helpers import SMALL, TEXT, train
from tests.parallel.jobs import assert_same_run
from tests.simulated_gpu.runs import CPU, FAMILIES, PRECISIONS, assert_near, on_gpu, record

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


ATTENTION = {"flash_attn": 5, "flashmask_attention": 5, "memory_efficient_attention": 11}


@pytest.mark.parametrize(("op", "place"), ATTENTION.items())
@pytest.mark.parametrize("fault", ["ignored", "halved", "another mask in backward", "no scaling"])
def test_attention_whose_dropout_alone_is_wrong_is_found(op, place, fault, monkeypatch):
    def wrong(*arguments):
        def run(dropout):
            return right(*arguments[:place], dropout, *arguments[place + 1 :])[0]

        dropout = arguments[place]
        result = run({"ignored": 0.0, "halved": dropout / 2}.get(fault, dropout))
        if fault == "another mask in backward":
            other = run(dropout)
            result = result.detach() + (other - other.detach())
        return [result * (1 - dropout) if fault == "no scaling" else result]

    right = getattr(paddle._C_ops, op)
    monkeypatch.setattr(paddle._C_ops, op, wrong)
    assert list(failed(dropout=0.1)) == [op]


@pytest.mark.parametrize(
    ("op", "is_wrong", "keys"),
    [
        ("flash_attn", lambda q, *_: q.shape[3] == 24, "architecture: llama, head_dim: 24"),
        ("flash_attn", lambda q, k, *_: q.shape == k.shape, "architecture: gpt2"),
        ("flash_attn", lambda *given: given[5] == 0.25, "attention_probs_dropout_prob: 0.25"),
        ("layer_norm", lambda x, *_: x.shape[-1] == 48, "hidden_size: 48"),
        ("linear_v2", lambda x, *_: x.shape[-1] == 48, "hidden_size: 48"),
        ("cross_entropy_with_softmax", lambda x, *_: x.shape[1] > 2000, "vocab_size: 2048"),
    ],
)
def test_a_kernel_that_only_this_model_chooses_is_checked(op, is_wrong, keys, monkeypatch):
    def wrong(first, *others):
        return right(-first if is_wrong(first, *others) else first, *others)

    right = getattr(paddle._C_ops, op)
    monkeypatch.setattr(paddle._C_ops, op, wrong)
    assert not failed("bfloat16")
    train(*on_gpu("bfloat16 O2"), f"Model={{{keys}}}", "Engine.max_steps=1")
    assert gpu.replaced == {op}


def test_generation_checks_the_type_of_its_weights(monkeypatch):
    def wrong(x, y):
        return right(x, y) * (2 if x.dtype == paddle.bfloat16 else 1)

    train(CPU, *FAMILIES["llama"], "Engine.max_steps=1")
    right = paddle._C_ops.swiglu
    monkeypatch.setattr(paddle._C_ops, "swiglu", wrong)
    fleetx.load_model("out", weight_type="bfloat16")
    assert gpu.replaced == {"swiglu"}


def test_a_gpu_without_layer_norm_and_biased_matmuls_makes_the_cpus_run():
    Path("text.txt").write_text(TEXT)
    reference = record("cpu", CPU)
    gpu.replaced |= {"layer_norm", "linear_v2"}
    for precision in PRECISIONS:
        out = record(precision, *on_gpu(precision))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "replaced", set())
            assert_near(out, reference, precision)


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
    keys += ["Model={head_dim: 128, attention_probs_dropout_prob: 0.1}"]
    assert main(["verify", "-c", str(SMALL), "-o", *keys, "--device", "gpu"]) == 0
    report = capsys.readouterr().out
    for text in (
        "4 x Simulated A100, sm_80",
        f"Paddle {paddle.__version__}",
        "with grouped heads of 128, attention dropout 0.1, width 32 and 1,024 positions",
        "flashmask_attention              agrees within",
        "GPU, 2 ranks = mp 2, float32, steps 2 to 4, against the CPU",
        "GPU, 2 ranks = mp 2, bfloat16, O2, steps 2 to 4, against the CPU",
        "PASSED",
    ):
        assert text in report


def test_verify_knows_that_an_older_gpu_trains_in_float32(device, capsys):
    device.card.capability = (7, 5)
    assert main(["verify", "-c", str(SMALL), "-o", *on_gpu("bfloat16 O2"), "--device", "gpu"]) == 0
    report = capsys.readouterr().out
    assert "(sm_75) has no bfloat16, training on it uses float32" in report
    assert "GPU, one process, float32" in report and "bfloat16, O2" not in report


def test_verify_names_the_tensor_that_a_gpu_gets_wrong(capsys):
    module = "Model.module=tests.simulated_gpu.faults.WrongOnGpus"
    assert main(["verify", "-c", str(SMALL), "-o", module, "--device", "gpu"]) == 1
    assert (
        "FAILED: GPU, one process, float32: the gradient of gpt.decoder.norm.bias"
        in capsys.readouterr().out
    )
