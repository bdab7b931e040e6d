"""Training in bfloat16 on a CPU, with its instructions where it has them."""

import copy

import paddle
import pytest
import torch

import fleetx
from fleetx.common import machine
from fleetx.distributed.mesh import Layout
from fleetx.engine.local_model import LocalModel
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.runtime import amp, bfloat16, replay
from tests.finetuning import CLASSIFY, INSTRUCT, NO_DROPOUT, QUANTIZE, prepare
from tests.helpers import assert_same_bits, column, small_config, tensors, train
from tests.models.test_families import ONE_PLAIN_STEP, loaded
from tests.peers import random_model

pytestmark = pytest.mark.usefixtures("bfloat16_on_any_cpu")

MIXED = "Engine.mix_precision={enable: true, dtype: bfloat16}"
LORA = "Model.lora={rank: 3, targets: [qkv_proj, out_proj, linear1, linear2]}"
QWEN3 = "Model={architecture: qwen3, num_key_value_heads: 2}"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3"])
def test_gradients_are_no_further_from_float32_than_under_pytorchs_autocast(kind):
    run = ["Model.pretrained=hf", NO_DROPOUT, ONE_PLAIN_STEP, MIXED, "Engine.max_steps=1"]
    exact = random_model(kind)
    autocast = copy.deepcopy(exact)
    train(*run)
    fleetx.convert("out", "stepped", "hf")
    batch = Pretrain(small_config(*run), Layout()).build_data("train").batch(range(4))
    tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
    for model in (exact, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=model is autocast):
            logits = model(tokens).logits
        torch.nn.functional.cross_entropy(logits.float().mT, labels).backward()

    def flat(tensors):
        return torch.cat([tensor.detach().flatten() for tensor in tensors])

    wanted, theirs = (flat(p.grad for p in model.parameters()) for model in (exact, autocast))
    ours = flat(exact.parameters()) - flat(loaded("stepped").parameters())
    assert 1e-4 * wanted.norm() < (ours - wanted).norm() < (theirs - wanted).norm()


@pytest.mark.parametrize("family", [[], [QWEN3], ["Model.pretrained=hf", LORA]])
def test_saved_activations_are_16_bit(family):
    prepare()
    module = Pretrain(small_config(MIXED, *family), Layout())
    local, saved = LocalModel(module), []
    batch = module.build_data("train").batch(range(4))
    hooks = paddle.autograd.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with amp.autocast(local.precision), hooks:
        module.step(batch)
    of_tokens = [x for x in saved if x is not None and x.shape[:2] == [*batch.tokens.shape]]
    assert len(of_tokens) > 2 * 6
    assert {x.dtype for x in of_tokens} == {paddle.bfloat16}


@pytest.mark.parametrize("recompute", [None, "full", "full_attn", "core_attn"])
@pytest.mark.parametrize("masks", [False, True])
def test_each_matmul_gets_its_factor_from_the_kernel_before_it(recompute, masks, monkeypatch):
    config = small_config(MIXED, QWEN3, f"Data.Train.dataset.mask_documents={masks}")
    module, rounded = Pretrain(config, Layout(recompute=recompute)), []
    local, batch = LocalModel(module), module.build_data("train").batch(range(4))
    real = bfloat16.rounded
    monkeypatch.setattr(bfloat16, "rounded", lambda x: rounded.append(x.shape) or real(x))
    with amp.autocast(local.precision):
        assert module.step(batch).total.isfinite()
    assert rounded == []


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_o2_keeps_the_matrices_under_an_adapter_in_16_bits(level):
    prepare()
    config = small_config(MIXED, "Model.pretrained=hf", LORA, f"Engine.mix_precision.level={level}")
    for weight in LocalModel(Pretrain(config, Layout())).weights:
        is_narrow = level == "O2" and weight.parameter.ndim == 2 and not weight.is_trained
        assert weight.values.dtype == weight.parameter.dtype
        assert weight.values.dtype == (paddle.bfloat16 if is_narrow else paddle.float32)


TASKS = {
    "pretraining": [],
    "qwen3": [QWEN3],
    "classifier": CLASSIFY,
    "instructions, LoRA": [*INSTRUCT, LORA],
    "classifier, LoRA": [*CLASSIFY, LORA],
    "quantization": ["Model.pretrained=hf", QUANTIZE],
}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_follows_float32_and_resumes_with_the_same_bits(task, any_ranks):
    prepare()
    any_ranks.set_trap("bfloat16_on_any_cpu")
    run = [*TASKS[task], "Engine.max_steps=4"]
    train(*run, out="float32")
    train(*run, MIXED, out="unbroken")
    train(*run, MIXED, "Engine.max_steps=2")
    train(*run, MIXED)
    assert_same_bits(tensors(), tensors("unbroken"))
    assert column("loss") != column("loss", "float32")
    assert column("loss") == pytest.approx(column("loss", "float32"), rel=2e-2)


@pytest.mark.parametrize("family", [[], [QWEN3]])
def test_neither_replays_nor_recompute_change_a_bit(family, replays, monkeypatch):
    run = [MIXED, *family, "Engine.max_steps=12"]
    train(*run)
    assert len(replays) == 2 * 3
    monkeypatch.setattr(replay, "MOST_PARAMETER_VALUES", 0)
    for granularity in ("full", "core_attn"):
        recompute = f"Model={{use_recompute: true, recompute_granularity: {granularity}}}"
        train(*run, recompute, out=granularity)
        assert_same_bits(tensors(), tensors(granularity))


@pytest.mark.parametrize(
    ("variables", "flags", "dtype", "words"),
    [
        ({}, "avx2", "bfloat16", "this CPU has no bfloat16 instructions, so"),
        ({}, "avx512_bf16", "float16", "float16 needs a GPU, so"),
        ({"FLEETX_BFLOAT16": "off"}, "amx_bf16", "bfloat16", "FLEETX_BFLOAT16 is off, so"),
        ({"FLEETX_KERNELS": "off"}, "amx_bf16", "bfloat16", "needs fleetx's kernels, so"),
        ({"FLEETX_BFLOAT16": "emulate"}, "avx2", "bfloat16", "emulated bfloat16, fleetx"),
        ({}, "avx512_bf16", "bfloat16", ", bfloat16, fleetx kernels"),
    ],
)
def test_the_log_names_the_precision(variables, flags, dtype, words, logged, monkeypatch):
    monkeypatch.delenv("FLEETX_BFLOAT16")
    monkeypatch.setattr(machine, "processor", lambda: [f"flags : fpu {flags}"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    train(MIXED, f"Engine.mix_precision.dtype={dtype}", "Engine.max_steps=1")
    assert logged.text.count(words) == 1
    assert ("this run uses float32" in logged.text) == words.endswith(", so")


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FLEETX_BFLOAT16", "yes")
    with pytest.raises(fleetx.InputError, match="is 'yes'; use auto, emulate or off"):
        train(MIXED)


def test_all_ranks_use_float32_if_one_must(standing_job, monkeypatch, logged):
    monkeypatch.setattr("tests.helpers.standing_job", standing_job)
    train(out="plain")
    monkeypatch.setattr(standing_job, "trap", "bfloat16_on_the_first_rank")
    train(MIXED)
    assert "on rank 1 FLEETX_BFLOAT16 is off, so this run uses float32" in logged.text
    assert_same_bits(tensors(), tensors("plain"))
