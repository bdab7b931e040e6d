"""llama.cpp runs what `prune` writes, with the probabilities that transformers gives it."""

import shutil
from pathlib import Path

import pytest
import transformers

import fleetx
from tests.extras.test_llama_cpp import assert_computes_alike, pytestmark, to_gguf  # noqa: F401
from tests.gguf_models import save
from tests.helpers import TEXT

NARROW = {"ffn_hidden_size": 32, "num_key_value_heads": 1}
SIZES = {
    "biases": NARROW | {"hidden_size": 16, "num_layers": 1},
    "qwen2": NARROW,  # as a Llama, since its heads no longer make up its width
    "qwen3": NARROW | {"hidden_size": 20},
    "granite": NARROW | {"hidden_size": 16},
    "smollm3 with yarn": {"num_layers": 4},
    "gemma3_text with yarn": NARROW | {"hidden_size": 16, "num_layers": 5},
    "gemma4_text": NARROW | {"hidden_size": 16, "num_layers": 4},
    "olmo2": {"num_key_value_heads": 3, "hidden_size": 18},
    "qwen3_5": NARROW | {"hidden_size": 16},
    "lfm2": {"hidden_size": 12, "num_key_value_heads": 1},
    "qwen3_moe with a sum of 1": {"hidden_size": 16, "num_key_value_heads": 1},
}


@pytest.mark.parametrize("name", SIZES)
def test_each_pruned_model_has_transformers_probabilities(name):
    save(name)
    Path("text.txt").write_text(TEXT)
    source = {"Model": {"pretrained": "hf", "tokenizer": "bytes"}}
    fleetx.prune(source, "small", "text.txt", samples=4, **SIZES[name])
    shutil.rmtree("hf")
    Path("small").rename("hf")
    to_gguf()
    assert_computes_alike(transformers.AutoModelForCausalLM.from_pretrained("hf"))
