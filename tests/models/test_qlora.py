"""LoRA on a base in 8 or 4 bits, against LoRA on a float32 copy of the rounded base."""

import re
import shutil

import numpy as np
import paddle
import pytest
import torch
import transformers

import fleetx
from fleetx import ops
from fleetx.common.quantized import rounded
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import packed_weights
from fleetx.inference.engine import InferenceEngine
from fleetx.nn.linear import without_adapters
from tests.chats import DPO, prepare_chats
from tests.families import DISTINCT, peer_of
from tests.finetuning import CLASSIFY, INSTRUCT, LESSONS, evaluate, prepare, write_lines
from tests.helpers import (
    assert_same_bits,
    column,
    logits_of,
    our_logits,
    relative_error,
    tensors,
    train,
    trained_config,
)
from tests.peers import their_logits
from tests.rl import GRPO, prepare_prompts

LORA = ["Model.lora={rank: 3, alpha: 5}", "Engine.max_steps=2"]
INT4 = "Model.lora.base_type=int4"
# Routers and other gates, the filters of convolutions, and learnt positions.
UNROUNDED = r"router|(\.|expert_)gate\.weight|in_proj_(a|b|ba)\.|conv(1d)?\.weight|wpe|bias"
TEXT = ["Model.pretrained=hf", *LORA]


def save_rounded(model, weight_type, tables=True):
    """Rounds a model of transformers as fleetx is to, and writes it to the folder `rounded`."""
    kind = model.config.model_type
    for name, parameter in model.named_parameters():
        is_table = "embed_tokens" in name or name.endswith(("wte.weight", "lm_head.weight"))
        if parameter.ndim < 2 or re.search(UNROUNDED, name) or (is_table and not tables):
            continue
        inputs_first = not is_table and (
            kind == "gpt2" or (kind == "gpt_oss" and "experts" in name)
        )
        values = parameter.data.transpose(-1, -2) if inputs_first else parameter.data
        values[:] = torch.tensor(
            rounded(values.numpy().copy(), "int8" if is_table else weight_type)
        )
    model.save_pretrained("rounded")
    return model


def assert_trains_as_on_rounded_weights(*keys, weight_type="int4", report="loss"):
    train(*keys, f"Model.lora.base_type={weight_type}")
    train(*keys, "Model.pretrained=rounded", out="float")
    for name in (report, "grad_norm"):
        np.testing.assert_allclose(column(name), column(name, "float"), rtol=1e-5)
    found, expected = tensors(), tensors("float")
    assert found.keys() == expected.keys()
    for name in (name for name in found if name.endswith("/moment1")):  # sums of the gradients
        assert relative_error(found[name], expected[name]) < 1e-4, name


QUICK = ["llama", "deepseek_v3"]
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in DISTINCT if name not in QUICK]


@pytest.mark.parametrize("family", [*QUICK, *OTHERS])
def test_each_family_trains_and_decodes_on_its_rounded_weights(family):
    save_rounded(peer_of(family), "int4")
    assert_trains_as_on_rounded_weights(*TEXT, "Data.Train.dataset.max_seq_len=12")
    assert relative_error(our_logits("out", b"bottles"), our_logits("float", b"bottles")) < 1e-5
    keys = "Model.tokenizer=bytes", "Generation={temperature: 0, max_dec_len: 4}"
    ours, merged = (fleetx.generate(trained_config(x, *keys), ["a b"]) for x in ("out", "float"))
    assert ours[0].text == merged[0].text


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(["Model.lora.targets=[out_proj]", "Model.use_recompute=true"], id="recompute"),
        pytest.param(["Model.lora={dropout: 0.3, train_embeddings: true}"], id="embeddings"),
    ],
)
def test_options_in_8_bits(keys):
    write_lines("lessons.jsonl", LESSONS)
    save_rounded(peer_of("mixtral"), "int8", tables="embeddings" not in keys[0])
    assert_trains_as_on_rounded_weights(*INSTRUCT, *LORA, *keys, weight_type="int8")


def test_bfloat16_rounds_the_dequantized_weights(monkeypatch):
    monkeypatch.setenv("FLEETX_BFLOAT16", "emulate")
    save_rounded(peer_of("llama"), "int4")
    mixed = "Engine.mix_precision={enable: true, dtype: bfloat16, level: O1}"
    assert_trains_as_on_rounded_weights(*TEXT, mixed)


@pytest.mark.parametrize("task", [CLASSIFY, INSTRUCT])
def test_it_resumes_to_the_same_bits_and_evaluates_as_it_trained(task):
    prepare()
    for steps in (1, 2):
        train(*task, *LORA, INT4, f"Engine.max_steps={steps}", out="parts")
    outcome = train(*task, *LORA, INT4)
    assert_same_bits(tensors("parts"), tensors())
    assert evaluate(*task)["loss"] == pytest.approx(outcome.losses["eval"], rel=1e-6)
    with pytest.raises(fleetx.InputError, match="base_type"):
        train(*task, *LORA, "Model.lora.base_type=int8", "Engine.max_steps=3")


def test_the_reference_of_dpo_is_the_rounded_base():
    prepare_chats()
    keys = *DPO, *LORA, "Model.lora.train_embeddings=false", "Data.Train.dataset.split=[1, 1, 0]"
    outcome = train(*keys, INT4)
    assert column("loss")[0] == pytest.approx(np.log(2), abs=1e-5)
    assert evaluate(*keys)["loss"] == pytest.approx(outcome.losses["eval"], rel=1e-5)


@pytest.mark.parametrize("trains_tables", [False, True])
def test_grpo_samples_from_the_rounded_base_and_refers_to_it(trains_tables):
    prepare_prompts()
    shutil.copytree("hf", "rounded")  # for its tokenizer
    save_rounded(transformers.AutoModelForCausalLM.from_pretrained("hf"), "int4", not trains_tables)
    keys = f"Model.lora.train_embeddings={trains_tables}", "Model.grpo.beta=0.1"
    assert_trains_as_on_rounded_weights(*GRPO, *LORA, *keys, report="reward")


def test_inference_keeps_the_base_quantized_and_can_leave_out_the_adapters():
    base = save_rounded(peer_of("llama"), "int4")
    train(*TEXT, INT4)
    model = InferenceEngine(trained_config("out", "Model.tokenizer=bytes"), Layout()).model
    assert [x.weight_type for x in packed_weights(model)] == ["int8", *["int4"] * 8, "int8"]

    replay = ops.Replay(model.blocks, model.parameters())

    def logits():
        hidden = replay(model.embed(np.array([[*b"bottles"]])))
        return logits_of(model, hidden[0])

    with paddle.no_grad():
        recorded = logits()
        assert np.array_equal(logits(), recorded)
    with without_adapters():
        alone = logits()
    assert relative_error(alone, their_logits(base, b"bottles")) < 1e-5
    merged = our_logits("out", b"bottles", "Generation.weight_type=float32")
    assert relative_error(recorded, merged) < 1e-5 < 1e-3 < relative_error(recorded, alone)


def test_a_run_on_a_qlora_run_starts_where_that_ended():
    save_rounded(peer_of("llama"), "int4")
    train(*TEXT, INT4)
    train(*LORA, "Model.pretrained=out", "Engine.max_steps=0", out="second")
    assert relative_error(our_logits("second", b"bottles"), our_logits("out", b"bottles")) < 1e-5
