"""`Generation.weight_type` against transformers with rounded weights, and against float32."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

import fleetx
from fleetx import InputError
from tests.finetuning import QUANTIZE
from tests.helpers import (
    environment,
    our_logits,
    relative_error,
    small_config,
    train,
    trained_config,
)
from tests.peers import q8_0, random_model, their_logits
from tests.test_references import SMOLLM2

TOKENS = b"To be, or not to be"
TYPES = ["bfloat16", "int8"]


def round_in_place(model, weight_type):
    """The linear layers and the table of tokens. In int8, also the linear layers' inputs."""

    def round_input(_, inputs):
        return torch.from_numpy(q8_0(inputs[0].numpy(), np.float32))

    linear = [x for x in model.modules() if isinstance(x, torch.nn.Linear | Conv1D)]
    for layer in [
        *linear,
        *[model.get_input_embeddings()] * (not model.config.tie_word_embeddings),
    ]:
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        weight[:] = (
            torch.from_numpy(q8_0(weight.numpy())) if weight_type == "int8" else weight.bfloat16()
        )
    for layer in linear if weight_type == "int8" else ():
        layer.register_forward_pre_hook(round_input)


@pytest.mark.parametrize("weight_type", TYPES)
@pytest.mark.parametrize(
    ("kind", "keys"),
    [("gpt2", []), ("llama", []), ("qwen2", ["Model.fuse_attn_qkv=false"]), ("qwen3", [])],
)
def test_the_logits_are_those_of_the_rounded_model(kind, keys, weight_type):
    peer = random_model(kind, vocab_size=4200)
    exact = their_logits(peer, TOKENS)
    round_in_place(peer, weight_type)
    expected = their_logits(peer, TOKENS)
    found = our_logits("hf", TOKENS, f"Generation.weight_type={weight_type}", *keys)
    assert relative_error(found, expected) < 1e-5 < 1e-3 < relative_error(exact, expected)


@pytest.mark.parametrize("weight_type", TYPES)
def test_decoding_is_replayed_and_agrees_with_a_whole_pass(weight_type, replays):
    random_model()
    keys = ["Model.tokenizer=bytes", f"Generation.weight_type={weight_type}"]
    config = trained_config("hf", *keys, "Generation={min_dec_len: 8, max_dec_len: 8}")
    found = fleetx.generate(config, ["To be", "or", "not to"])
    assert len(replays) == 6  # the prefill and the recorded pass give the other two tokens
    assert fleetx.generate(config, ["or"]) == found[1:2]
    logits = torch.from_numpy(our_logits("hf", [*b"To be", *found[0].token_ids[:-1]], *keys))
    loss = torch.nn.functional.cross_entropy(logits[4:], torch.tensor(found[0].token_ids))
    assert found[0].score == pytest.approx(-loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        ["Model.lora.rank=2"],
        [QUANTIZE, "Compress.Quantization={weight_bits: 3, activation_preprocess_type: pact}"],
    ],
    ids=["lora", "quantized"],
)
def test_adapted_weights_score_as_in_float32(keys):
    train("Engine.max_steps=30", out="base")
    train("Model.pretrained=base", *keys, "Engine.max_steps=30")

    def perplexity(weights, weight_type):
        scored = ["Offline_Eval.eval_path=text.txt", f"Generation.weight_type={weight_type}"]
        return fleetx.evaluate(trained_config(weights, *scored))["ppl"]

    exact = perplexity("out", "float32")
    assert perplexity("base", "float32") != pytest.approx(exact, rel=0.02)
    for weight_type in TYPES:
        assert exact != perplexity("out", weight_type) == pytest.approx(exact, rel=2e-3)


def test_it_is_refused_without_the_kernels(monkeypatch):
    random_model()
    monkeypatch.setenv("FLEETX_KERNELS", "off")
    with pytest.raises(InputError, match="int8, which needs fleetx's kernels"):
        our_logits("hf", TOKENS, "Generation.weight_type=int8")


def test_export_says_that_it_has_no_effect(logged):
    train()
    fleetx.export(small_config("Generation.weight_type=int8"))
    assert "int8, which has no effect on an exported model" in logged.text


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity(public_data, tmp_path):
    lines = (public_data / "wikitext-103/wiki.valid.tokens").read_text().splitlines(keepends=True)
    (tmp_path / "wiki").write_text("".join(lines[:100]))
    scored = "Offline_Eval={eval_path: wiki, max_seq_len: 512, overlapping_eval: 512}"
    exact, bfloat16, int8 = (
        fleetx.evaluate(trained_config(SMOLLM2, scored, f"Generation.weight_type={name}"))["ppl"]
        for name in ("float32", *TYPES)
    )
    assert bfloat16 == pytest.approx(exact, rel=1e-5)  # it is published in bfloat16
    assert int8 == pytest.approx(exact, rel=0.01)


@pytest.mark.slow
def test_no_float32_copy_of_the_model_is_made():
    def peak_bytes(weight_type):
        keys = [f"Model.pretrained={SMOLLM2}", f"Generation.weight_type={weight_type}"]
        program = (
            f"import fleetx; fleetx.generate(fleetx.load_config('gpt_generate', {keys}), ['a']); "
            "from fleetx.common.machine import peak_resident_bytes as peak; print(peak())"
        )
        return int(subprocess.check_output([sys.executable, "-c", program], env=environment()))

    assert peak_bytes("float32") - peak_bytes("int8") > 0.9 * (4 - 34 / 32) * 134.5e6
