"""The short cuts between a stored tensor and its parameter."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
import tokenizers
import torch
import transformers

from fleetx import InputError
from fleetx.checkpoint import loading
from fleetx.checkpoint.formats.quantized import _FP4
from fleetx.checkpoint.number_types import from_bfloat16
from fleetx.common import hub
from fleetx.data.tokenizers.library import LibraryTokenizer
from fleetx.distributed.parameters.weights import write_values
from tests.helpers import environment, our_logits
from tests.mock_hub import serving_hub
from tests.peers import their_logits


def test_every_bfloat16_and_fp4_is_decoded_as_by_ml_dtypes():
    bits = np.arange(1 << 16, dtype=np.uint16)
    assert from_bfloat16(bits).tobytes() == bits.view(ml_dtypes.bfloat16).astype("f4").tobytes()
    nibbles = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)
    assert _FP4.tobytes() == nibbles.astype("f4").tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(256, 512), (333, 211), (3, 30001), (77, 3, 301), (5, 7)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_values_land_in_their_place_and_nowhere_else(shape, is_transposed, dtype):
    values = np.random.default_rng(0).integers(1, 200, shape).astype(np.float32)
    if is_transposed:
        values = np.moveaxis(np.moveaxis(values, 0, -1).copy(), -1, 0)
    whole = paddle.zeros([values.size + 20], dtype)
    write_values(whole[3:], values, start=5)
    assert np.array_equal(whole.astype("float32").numpy(), np.pad(values.ravel(), (8, 12)))


def test_large_tensors_load_as_in_transformers(monkeypatch):
    """They take other ways than those of the tiny models in other tests."""
    monkeypatch.setattr(loading, "_SLICE", 70_000)
    sizes = {"hidden_size": 264, "intermediate_size": 500, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=601, **sizes, **heads))
    peer.to(torch.bfloat16).save_pretrained("hf")
    peer = transformers.LlamaForCausalLM.from_pretrained("hf", dtype=torch.float32)
    tokens = np.array([0, 264, 265, 529, 530, 600])
    for weight_type in ("float32", "bfloat16"):
        found = our_logits("hf", tokens, f"Generation.weight_type={weight_type}")
        assert np.allclose(found, their_logits(peer, tokens), atol=1e-5)


def test_a_vocabulary_with_gaps_has_rows_up_to_its_last_id():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "</s>": 9}, "a"))
    assert LibraryTokenizer("gaps", backend, {"eos_token": "</s>"}).vocab_size == 10


def test_opening_weights_needs_no_library_that_is_slow_to_import():
    code = """
import sys
import fleetx.checkpoint.pretrained
print({"ml_dtypes", "paddle"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment())
    assert done.stdout == b"set()\n", done.stderr


def test_a_refusal_by_the_hub_is_named():
    with serving_hub(), pytest.raises(InputError, match=r"refused access \(HTTP 403\).*HF_TOKEN"):
        hub.folder_of("org/forbidden")
