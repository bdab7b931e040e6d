"""What can be told of a GGUF file without llama.cpp. tests/extras/test_llama_cpp.py runs them."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

import fleetx
from fleetx import InputError
from tests.gguf_models import DIFFERENT, REFUSED, save
from tests.helpers import train


def convert(**options):
    fleetx.convert("hf", "model.gguf", "gguf", tokenizer="bytes", **options)
    return {tensor.name: tensor for tensor in gguf.GGUFReader("model.gguf").tensors}


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_cpp_cannot_run_is_refused_by_name_even_with_the_flag(name):
    save(name)
    with pytest.raises(InputError, match=f"llama.cpp's .*{re.escape(REFUSED[name])}"):
        convert(allow_differences=True)
    assert not Path("model.gguf").exists()


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_it_would_compute_otherwise_needs_the_flag(name):
    save(name)
    with pytest.raises(InputError, match=f"{DIFFERENT[name]}.*--allow-differences"):
        convert()


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("gpt_oss truncated", "attn_sinks.weight", "self_attn.sinks"),
        ("gpt_oss truncated", "ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
        ("deepseek_v3", "exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
        ("deepseek_v3", "ffn_gate_inp.weight", "mlp.gate.weight"),
        ("qwen2_moe", "ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight"),
    ],
)
def test_routers_sinks_and_biases_keep_their_bits_in_q8_0(name, ours, theirs):
    weights, tensors = save(name, wide=True).state_dict(), convert(dtype="q8_0")
    assert tensors["blk.1.ffn_up_exps.weight"].tensor_type == TensorType.Q8_0
    expected = weights[f"model.layers.1.{theirs}"]
    np.testing.assert_array_equal(tensors[f"blk.1.{ours}"].data, expected)


def test_an_adapter_of_experts_that_have_a_scale_is_refused():
    save("gemma4_text with experts")
    train(
        "Model={pretrained: hf, tokenizer: bytes, lora: {rank: 2}}",
        *("Data.Train.dataset.max_seq_len=16", "Engine.max_steps=1"),
    )
    with pytest.raises(InputError, match="gemma4 cannot apply an adapter to linear2"):
        fleetx.convert("out", "adapter.gguf", "gguf-lora")
