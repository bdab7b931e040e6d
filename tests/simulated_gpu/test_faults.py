"""Faults that only a GPU shows. Each test passes, and fails once its fault is put back."""

import os
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import fleetx
from fleetx import ops
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.shard import Shard
from fleetx.distributed.parameters.weights import read_values
from fleetx.engine.local_model import LocalModel
from fleetx.objectives import module_class
from fleetx.ops import gpu
from fleetx.ops.gpu import loss as gpu_loss
from fleetx.verification.comparison import gradient_differences
from tests.finetuning import INSTRUCT, prepare
from tests.helpers import TEXT, assert_same_bits, relative_error, small_config, tensors, train
from tests.simulated_gpu import faults
from tests.simulated_gpu.runs import CPU, FAMILIES, assert_near, on_gpu, record

pytestmark = pytest.mark.usefixtures("device", "text")

TYPES = ("float32", "bfloat16")


@pytest.fixture
def text(in_scratch_folder):
    Path("text.txt").write_text(TEXT)


def test_square_logits_lose_only_their_padding(monkeypatch):
    keys = ["Global={global_batch_size: 24, micro_batch_size: 24}"]  # 384 tokens, and 384 rows
    reference = record("cpu", CPU, *keys)
    monkeypatch.setenv("FLEETX_KERNELS", "off")  # the fused loss needs no mask
    assert_near(record("right", *on_gpu("float32"), *keys), reference, "float32")
    faults.one_dimensional_mask(monkeypatch)
    with pytest.raises(AssertionError):
        assert_near(record("wrong", *on_gpu("float32"), *keys), reference, "float32")


@pytest.mark.parametrize(
    ("capability", "precision", "head", "kernel"),
    [
        ((8, 0), "bfloat16 O2", 8, "flash_attn"),
        ((8, 0), "float32", 8, "memory_efficient_attention"),
        ((7, 0), "float16 O2", 8, "memory_efficient_attention"),  # V100
        ((10, 0), "float32", 8, None),  # B200
        ((8, 9), "bfloat16 O2", 256, None),  # L40S
        ((9, 0), "bfloat16 O2", 264, None),
    ],
)
def test_attention_takes_a_kernel_that_suits_the_type_the_card_and_the_head(
    device, capability, precision, head, kernel, monkeypatch
):
    device.card.capability = capability
    keys = [*FAMILIES["llama"], f"Model.head_dim={head}", "Engine.max_steps=1"]
    record("checks itself", *on_gpu(precision), *keys)
    device.fused_ops.calls.clear()
    assert_near(record("gpu", *on_gpu(precision), *keys), record("cpu", CPU, *keys), precision)
    used = {name for name in device.fused_ops.calls if "att" in name}
    assert used == {kernel} - {None}
    if kernel != "flash_attn":
        faults.attention_as_paddle_3_2_chooses(monkeypatch)
        with pytest.raises(RuntimeError, match="flash attention"):
            record("wrong", *on_gpu(precision), *keys)


@pytest.mark.parametrize(
    ("capability", "dtype", "kernels"),
    [((7, 0), "bfloat16", {"memory_efficient_attention"}), ((6, 0), "float16", set())],
)
def test_a_gpu_that_lacks_the_type_runs_in_float32(device, capability, dtype, kernels, logged):
    device.card.capability = capability
    keys = ["Global.global_batch_size=256", "Engine.max_steps=1", "Model.hidden_size=256"]
    train(*on_gpu(f"{dtype} O2"), *keys)
    assert {name for name in device.fused_ops.calls if "att" in name} == kernels
    train(*on_gpu("float32"), *keys, out="plain")
    assert_same_bits(tensors(), tensors("plain"))
    (line,) = [message for message in logged.messages if dtype in message]
    assert line == f"this GPU (sm_{capability[0]}0) has no {dtype}, so this run uses float32"
    first, second = re.findall("estimate .*", logged.text)
    assert first == second and not gpu.replaced


def test_a_gpu_without_bfloat16_generates_in_float32(device, logged):
    device.card.capability = (7, 5)
    train(CPU)
    scores = [fleetx.load_model("out", weight_type=x).logprobs("green") for x in TYPES]
    assert repr(scores[0]) == repr(scores[1]) and logged.text.count("has no bfloat16") == 1


def test_tf32_is_turned_off(monkeypatch):
    core = paddle.base.core
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    core.set_cublas_switch(True)
    core.set_cudnn_switch(True)
    train(*on_gpu("bfloat16 O2"), "Engine.max_steps=1")
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    assert not (core.get_cublas_switch() or core.get_cudnn_switch())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_layer_norm_gets_a_float32_gradient_under_autocast(dtype):
    rows = np.random.default_rng(0).integers(-64, 65, (50, 256)) / 64
    weight, bias = (paddle.full([256], x).requires_grad_() for x in (1.0, 0.0))
    with paddle.amp.auto_cast(level="O2", dtype=dtype):
        y = ops.norm(paddle.to_tensor(rows.astype(np.float32)).astype(dtype), weight, bias, 1e-5)
    y.astype("float32").sum().backward()
    normed = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    assert relative_error(weight.grad.numpy(), normed.sum(0)) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rms_norm_keeps_its_weight_and_that_gradient_in_float32(dtype, device):
    random = np.random.default_rng(0)
    rows, scales = random.integers(-64, 65, (50, 256)) / 64, 1 + random.random(256) / 300
    weight = paddle.to_tensor(scales.astype(np.float32), stop_gradient=False)
    y = ops.norm(paddle.to_tensor(rows.astype(np.float32)).astype(dtype), weight, None, 1e-5)
    y.astype("float32").sum().backward()
    normed = rows / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-5)
    assert device.fused_ops.calls["fused_rms_norm_ext"] and y.dtype == getattr(paddle, dtype)
    assert relative_error(weight.grad.numpy(), normed.sum(0)) < 1e-5
    # bfloat16 would round all of these weights to 1.
    gain = (y.astype("float32").numpy() * normed).sum() / (normed**2).sum()
    assert gain == pytest.approx(scales.mean(), abs=2e-4)


def test_1536_micro_batches_in_bfloat16_are_within_a_hundredth_of_float32(monkeypatch):
    def error(out):
        record(out, *keys, *on_gpu("bfloat16 O2"), "Global.micro_batch_size=1")
        sizes = [difference.size for difference in gradient_differences(Path(out), reference, 1e-2)]
        print(f"{out}: the worst tensor is off by {max(sizes):.2%}")
        return max(sizes)

    keys = ["Global.global_batch_size=1536", "Model.num_layers=1"]
    keys += ["Engine={max_steps: 1, eval_freq: -1, test_iters: 0}"]
    reference = record("cpu", CPU, *keys, "Global.micro_batch_size=256")
    assert error("float32 sums") < 0.01
    faults.sums_in_16_bits(monkeypatch)
    assert error("bfloat16 sums") > 0.1


def test_the_loss_in_chunks_is_the_whole_loss(monkeypatch):
    monkeypatch.setattr(gpu_loss, "CHUNK_VALUES", 5 * 384)
    assert_near(record("gpu", *on_gpu("float32")), record("cpu", CPU), "float32")


def test_frozen_weights_have_no_masters():
    prepare()
    config = small_config(*INSTRUCT, "Model.lora.rank=2", *on_gpu("bfloat16 O2"))
    module = module_class(config)
    weights = LocalModel(module(module.with_model_sizes(config), Layout())).weights
    matrices = {(x.is_trained, x.values.dtype) for x in weights if x.values.ndim == 2}
    assert matrices == {(False, paddle.bfloat16), (True, paddle.float32)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_only_the_norms_keep_float32_weights(dtype, family):
    config = small_config(*FAMILIES[family], *on_gpu(f"{dtype} O2"))
    weights = LocalModel(module_class(config)(config, Layout())).weights
    types = {("norm" in x.shard.name, x.parameter.dtype) for x in weights}
    assert types == {(True, paddle.float32), (False, getattr(paddle, dtype))}


def test_reading_a_view_downloads_only_the_view(device):
    view, before = paddle.arange(1 << 20)._slice(100, 200), device.counter("downloaded_bytes")
    assert np.array_equal(read_values(view, Shard.whole("view", [100])), np.arange(100, 200))
    assert device.counter("downloaded_bytes") - before == 1024  # 800, and the allocator's padding


def test_no_step_seeds_the_other_gpus(monkeypatch):
    monkeypatch.setattr(paddle, "seed", None)
    monkeypatch.setattr(paddle, "get_rng_state", None)
    assert train(*on_gpu("bfloat16 O2"), "Model.use_recompute=true").step == 6


def test_deterministic_sets_paddles_flags(device):
    device.flags.update(FLAGS_cudnn_deterministic=False, FLAGS_embedding_deterministic=0)
    train(*on_gpu("float32"), "Engine.max_steps=1")
    assert not any(device.flags.values())
    train(*on_gpu("float32"), "Engine.max_steps=2", "Global.deterministic=true")
    assert all(device.flags.values())


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("gpt2", {"layer_norm", "linear_v2"}),
        ("llama", {"fused_rms_norm_ext", "fused_rotary_position_embedding", "swiglu"}),
    ],
)
def test_a_step_runs_on_the_fused_ops(device, family, ops):
    keys = [*on_gpu("bfloat16 O2"), *FAMILIES[family]]
    train(*keys, "Engine.max_steps=1")
    device.fused_ops.calls.clear()  # of the self-check
    train(*keys, "Engine.max_steps=2")
    always = {"flash_attn", "cross_entropy_with_softmax", "fused_linear_param_grad_add"}
    assert set(device.fused_ops.calls) == ops | always and not gpu.replaced
