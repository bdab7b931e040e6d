"""A run on a rounded base is exported with the weights that it was trained on."""

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import fleetx
from fleetx import InputError
from fleetx.common.quantized import rounded
from tests.gguf_models import save
from tests.helpers import train

RUN = ["Data.Train.dataset.max_seq_len=16", "Engine.max_steps=2"]
RUN += ["Optimizer.lr={name: Constant, learning_rate: 0.01}"]


def trained(name="llama", lora="base_type: int4"):
    save(name, wide=True)
    train(f"Model={{pretrained: hf, tokenizer: bytes, lora: {{rank: 3, {lora}}}}}", *RUN)


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("base_type", ["int4", "int8"])
def test_the_merged_model_is_pefts_adapter_on_the_rounded_base(base_type):
    trained(lora=f"base_type: {base_type}")
    fleetx.convert("out", "base", "hf", base=True)
    base = load_file("base/model.safetensors")
    for name, values in load_file("hf/model.safetensors").items():
        own = base_type if "proj" in name else "int8"
        np.testing.assert_array_equal(
            base[name], values if "norm" in name else rounded(values, own)
        )

    with pytest.raises(InputError, match=f"rounded to {base_type}, but peft would.*--base"):
        fleetx.convert("out", "adapter", "peft")
    fleetx.convert("out", "adapter", "peft", allow_differences=True)
    fleetx.convert("out", "merged", "hf")
    theirs = peft.PeftModel.from_pretrained(in_transformers("base"), "adapter").merge_and_unload()
    torch.testing.assert_close(in_transformers("merged").state_dict(), theirs.state_dict())


def test_q4_0_does_not_round_the_update_away():
    trained(lora="base_type: int4, targets: [linear2]")
    fleetx.convert("out", "merged.gguf", "gguf", dtype="q4_0")
    fleetx.convert("out", "base.gguf", "gguf", dtype="q4_0", base=True)
    fleetx.convert("hf", "source.gguf", "gguf", dtype="q4_0", tokenizer="bytes")
    files = (gguf.GGUFReader(f"{name}.gguf").tensors for name in ("merged", "base", "source"))
    for merged, base, source in zip(*files, strict=True):
        np.testing.assert_array_equal(base.data, source.data)
        if "ffn_down" in merged.name:
            assert (merged.tensor_type.name, base.tensor_type.name) == ("Q8_0", "Q4_0")
        else:
            np.testing.assert_array_equal(merged.data, base.data)


def test_what_llama_cpp_would_not_apply_is_refused():
    trained("deepseek_v3", "train_embeddings: true")
    with pytest.raises(InputError, match=r"no place for the trained embeddings.*--base"):
        fleetx.convert("out", "adapter.gguf", "gguf-lora")
    with pytest.raises(InputError, match="deepseek2 cannot apply an adapter to qkv_proj"):
        fleetx.convert("out", "adapter.gguf", "gguf-lora", allow_differences=True)
    with pytest.raises(InputError, match="cannot take --base"):
        fleetx.convert("out", "adapter.gguf", "gguf-lora", base=True)
    with pytest.raises(InputError, match="hf is no LoRA run"):
        fleetx.convert("hf", "base", "hf", base=True)
