"""A pretrained model's context, stretched by a factor alone."""

from pathlib import Path

import pytest
import transformers
from gguf import GGUFReader

import fleetx
from fleetx import InputError
from tests import tokenizer_kinds as kinds
from tests.helpers import SMALL, assert_same_bits, our_logits, tensors, train
from tests.models.test_families import assert_close
from tests.peers import LLAMA3, YARN, random_gpt2, random_model, their_logits

BASE = ["Model.pretrained=hf", "Model.tokenizer=bytes"]
LONG = [*BASE, "Model.rope_scaling.factor=8", "Data.Train.dataset.max_seq_len=64"]
TOKENS = [*range(64)]


@pytest.mark.parametrize(
    ("kind", "stored", "scaling", "positions"),
    [
        ("llama", None, YARN | {"original_max_position_embeddings": 32}, 256),
        ("qwen3", YARN, YARN, 64),
        ("llama", LLAMA3, LLAMA3, 64),
        ("gemma4_text", None, None, 256),
    ],
)
def test_a_factor_and_a_length_stretch_any_rope(kind, stored, scaling, positions):
    random_model(kind, **{"rope_scaling": dict(stored)} if stored else {})
    train(*LONG, "Engine.max_steps=2", out="unbroken")
    train(*LONG, "Engine.max_steps=1")
    train(*LONG, "Engine.max_steps=2")
    assert_same_bits(tensors(), tensors("unbroken"))
    fleetx.convert("out", "long", "hf")
    peer = transformers.AutoModelForCausalLM.from_pretrained("long").eval()
    found = peer.config.rope_parameters
    found = found.get("full_attention", found)
    assert found | (scaling or {}) | {"factor": 8} == found
    assert peer.config.max_position_embeddings == positions
    assert_close(our_logits("out", TOKENS), their_logits(peer, TOKENS))


def test_a_stretched_models_tokenizer_truncates_at_the_new_length():
    kinds.model_with(kinds.sentencepiece_like(), settings={"model_max_length": 32})
    train("Model.pretrained=hf", *LONG[2:], "Engine.max_steps=1")
    fleetx.convert("out", "long", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained("long")
    positions = transformers.AutoConfig.from_pretrained("long").max_position_embeddings
    assert len(tokenizer("x " * 2000, truncation=True).input_ids) == positions > 32


def test_a_files_factor_applies_to_any_model_and_reaches_a_gguf_file():
    random_model(hidden_size=32, intermediate_size=64)
    Path("long.yaml").write_text(f"{{_base_: {SMALL}, Model: {{rope_scaling: {{factor: 8}}}}}}")
    train(*BASE, "Engine.max_steps=1", config="long.yaml")
    fleetx.convert("out", "long.gguf", "gguf")
    fields = GGUFReader("long.gguf").fields
    names = "context_length", "rope.scaling.factor", "rope.scaling.original_context_length"
    assert [fields[f"llama.{name}"].contents() for name in names] == [256, 8, 32]


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        (["Model.max_position_embeddings=64"], "RoPE is unchanged"),
        ([LONG[2], "Data.Train.dataset.max_seq_len=32"], "samples have at most 32 tokens"),
        (["Model={max_position_embeddings: 64, rope_theta: 1e6}"], None),
    ],
)
def test_half_a_stretch_is_pointed_out(logged, keys, warning):
    random_model()
    train(*BASE, *keys, "Engine.max_steps=1")
    warnings = [x.message for x in logged.records if x.levelname == "WARNING"]
    assert [warning in x for x in warnings] == [True] if warning else not warnings


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("gpt2", "Model.rope_scaling.factor=2", "a vector for each of its 32 positions"),
        ("gpt2", "Model.max_position_embeddings=64", "a vector for each of its 32 positions"),
        ("phi3", "Model.rope_scaling.factor=2", "needs short_factor and long_factor"),
        ("llama", "Model.rope_scaling.factor=0.5", "would shorten the context"),
        ("llama", "Model.rope_scaling={factor: 2, low_freq_factor: 2}", "yarn has no low_freq"),
        ("llama", "Data.Train.dataset.max_seq_len=64", "stretch the context with Model.rope_sc"),
    ],
)
def test_what_cannot_be_stretched_is_refused(kind, key, message):
    random_gpt2() if kind == "gpt2" else random_model(kind)
    with pytest.raises(InputError, match=message):
        train(*BASE, key)
