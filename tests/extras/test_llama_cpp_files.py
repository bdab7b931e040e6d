"""The files that llama.cpp's programs make, and our adapters on them."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import fleetx
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.data.tokenizers.loading import load_tokenizer
from fleetx.data.tokenizers.pipelines import PROBE
from fleetx.distributed.control.plane import ControlPlane
from tests import tokenizer_kinds as kinds
from tests.extras.test_llama_cpp import NEW_TOKENS, TEXT_IDS, continued, served
from tests.gguf_models import save
from tests.helpers import our_logits, train, trained_config
from tests.models.test_families import NO_DROPOUT

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's programs"),
]

GREEDY = f"Generation={{decode_strategy: greedy_search, max_dec_len: {NEW_TOKENS}}}"
# llama.cpp rounds the inputs of a quantized matrix to 8 bits, and in its own blocks.
NEAR_TIE = 0.15
LLAMA_3_2 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA_3_2 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
TARGETS = {"deepseek_v3": "out_proj, linear1, linear2", "glm4_moe": "qkv_proj, linear1"}
TARGETS |= {"gemma4_text with experts": "qkv_proj, out_proj, linear1"}
WITH_ADAPTER = ["--lora", "adapter.gguf"]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def run(*command):
    subprocess.run(command, capture_output=True, check=True)


def errors(weights, tokens, likeliest):
    """At each step, the largest difference from our log-probabilities."""
    logits = our_logits(weights, TEXT_IDS + tokens, "Generation.weight_type=float32")
    logits = logits[len(TEXT_IDS) - 1 : -1]
    ours = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    steps = zip(ours, likeliest, strict=True)
    return [abs(row[list(found)] - list(found.values())).max() for row, found in steps]


def assert_generates_alike(weights, tokens, likeliest):
    """Until the two part, which they may do only at a near tie."""
    (ours,) = fleetx.generate(trained_config(weights, GREEDY), [bytes(TEXT_IDS).decode()])
    for own, theirs, found in zip(ours.token_ids, tokens, likeliest, strict=True):
        if own != theirs:
            assert found[theirs] - found[own] < NEAR_TIE
            break


def train_adapter(base, lora):
    train(
        f"Model={{pretrained: {base}, tokenizer: bytes, lora: {{rank: 3, alpha: 5, {lora}}}}}",
        *(NO_DROPOUT, "Data.Train.dataset.max_seq_len=16", "Engine.max_steps=3"),
        "Optimizer.lr={name: Constant, learning_rate: 0.03}",
    )
    fleetx.convert("out", "adapter.gguf", "gguf-lora")


@pytest.mark.parametrize(
    "name",
    [
        *("granitemoehybrid with experts and no positions", "phi3 with partial rope", "qwen3_5"),
        *slow("qwen3_5_moe", "qwen3_next as published", "lfm2", "lfm2_moe unscaled"),
        *slow("gemma4_text", "gemma4_text with experts"),
        *slow("llama", "gpt_oss truncated", "qwen2_moe", "glm4_moe", "ernie4_5_moe", "olmo3"),
        *slow("gemma3_text with two ropes", "smollm3", "qwen3", "deepseek_v3"),
    ],
)
def test_an_adapter_computes_what_the_merged_model_does(name):
    save(name)
    train_adapter("hf", f"targets: [{TARGETS[name]}]" if name in TARGETS else "")
    fleetx.convert("out", "model.gguf", "gguf", base=True)
    assert max(errors("out", *continued(options=WITH_ADAPTER))) < (
        5e-3 if "gemma" in name else 3e-4  # it looks GELU up in a table
    )


@pytest.mark.parametrize("start", ["safetensors", "llama-quantize"])
@pytest.mark.parametrize(
    "name", ["llama", *slow("qwen3_5", "qwen3_next as published", "lfm2", "gemma4_text")]
)
def test_a_q4_0_base_and_our_adapter_give_the_tokens_of_generate(name, start):
    save(name, wide=True)
    if start == "safetensors":
        train_adapter("hf", "base_type: int4")
        fleetx.convert("out", "model.gguf", "gguf", base=True, dtype="q4_0")
    else:
        fleetx.convert("hf", "exact.gguf", "gguf", tokenizer="bytes")
        run("llama-quantize", "exact.gguf", "model.gguf", "Q4_0", "1")
        train_adapter("model.gguf", "base_type: int4")
    steps = continued(options=WITH_ADAPTER)
    assert_generates_alike("out", *steps)
    assert np.median(errors("out", *steps)) < NEAR_TIE / 2
    assert np.median(errors("model.gguf", *steps)) > 2 * NEAR_TIE  # so the adapter matters


@pytest.mark.parametrize(
    "kind", ["Q4_K_M", *slow("Q2_K", "Q3_K_S", "Q5_0", "Q6_K", "IQ3_S", "IQ4_XS")]
)
def test_a_quantized_and_split_file_has_the_values_that_llama_cpp_decodes(kind):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    peer = save("llama", **sizes, rope_scaling=LLAMA_3_2, rope_theta=5e5)
    fleetx.convert("hf", "exact.gguf", "gguf", tokenizer="bytes")
    run("llama-quantize", "exact.gguf", "small.gguf", kind, "1")
    run("llama-quantize", "--allow-requantize", "small.gguf", "decoded.gguf", "F32", "1")
    Path("parts").mkdir()
    run("llama-gguf-split", "--split-max-tensors", "5", "small.gguf", "parts/small")
    assert open_pretrained("parts", ControlPlane()).spec.rope_scaling.factor == 32
    fleetx.convert("parts", "ours.gguf", "gguf")
    ours, theirs = (
        {x.name: x.data for x in gguf.GGUFReader(path).tensors}
        for path in ("ours.gguf", "decoded.gguf")
    )
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-5, atol=1e-6, err_msg=name)
    assert abs(ours["output.weight"] - peer.lm_head.weight.detach().numpy()).max() > 1e-3


@pytest.mark.parametrize("make", [kinds.byte_level, kinds.sentencepiece_like])
def test_a_files_tokenizer_gives_llama_cpps_ids(make):
    kinds.model_with(make(), vocab_size=400)
    fleetx.convert("hf", "model.gguf", "gguf")
    tokenizer = load_tokenizer("model.gguf")
    text = f"it's{tokenizer.spelling(tokenizer.end_of_text)} 12345 {PROBE}"
    with served("model.gguf") as post:
        expected = post("tokenize", {"content": text, "add_special": True})["tokens"]
    assert tokenizer.with_prefix(tokenizer.encode([text])[0]).tolist() == expected
