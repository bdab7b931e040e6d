import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fleetx import InputError
from tests.helpers import assert_same_bits, column, tensors, train

AS_LOADED = ["Engine.max_steps=0", "Optimizer.name=SGD"]


@pytest.fixture
def peer():
    config = transformers.GPT2Config(vocab_size=260, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("hf")
    return model


def test_sharded_prefixless_and_16_bit_files_load_alike(peer, logged):
    peer.to(torch.bfloat16).save_pretrained("bfloat16")
    peer.float().save_pretrained("sharded", max_shard_size="4KB")
    peer.transformer.save_pretrained("bare")
    assert Path("sharded/model.safetensors.index.json").exists()
    for name in ("bfloat16", "sharded", "bare"):
        train(*AS_LOADED, f"Model.pretrained={name}", out=f"{name}-run")
        assert_same_bits(tensors(f"{name}-run"), tensors("bfloat16-run"))
    words = tensors("bare-run")["gpt.embeddings.word_embeddings.weight"]
    assert np.array_equal(words, peer.transformer.wte.weight.detach())
    assert "Model.pretrained replaces hidden_size 32 -> 8" in logged.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("transformer.h.0.ln_2.bias"), r"lacks the tensor h\.0\.ln_2\.bias"),
        (lambda t: t.update({"pooler.weight": torch.ones(1)}), r"holds pooler\.weight"),
        (
            lambda t: t.update({"transformer.ln_f.bias": torch.ones(9)}),
            r"ln_f\.bias has the shape \[9\], but the model needs \[8\]",
        ),
    ],
)
@pytest.mark.usefixtures("any_ranks")
def test_a_wrong_tensor_is_named(peer, change, message):
    stored = {name: x.clone() for name, x in load_file("hf/model.safetensors").items()}
    change(stored)
    save_file(stored, "hf/model.safetensors")
    with pytest.raises(InputError, match=message):
        train("Model.pretrained=hf")


@pytest.mark.usefixtures("any_ranks")
def test_other_architectures_damage_and_mistyped_paths_are_refused(peer):
    with pytest.raises(InputError, match=r"Model\.pretrained: \./fh does not exist"):
        train("Model.pretrained=./fh")
    Path("hf/model.safetensors").write_bytes(Path("hf/model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        train("Model.pretrained=hf")
    config = json.loads(Path("hf/config.json").read_text())
    Path("hf/config.json").write_text(json.dumps(config | {"activation_function": "mish"}))
    with pytest.raises(InputError, match="activation_function 'mish' is not supported"):
        train("Model.pretrained=hf")


def test_an_earlier_run_supplies_weights_architecture_and_tokenizer():
    train("Optimizer.name=SGD", out="first")
    blank = "Model={_inherited_: false, pretrained: first}"
    train(*AS_LOADED, blank)
    assert_same_bits(tensors(), tensors("first"))
    train(blank, out="further")
    assert column("step", "further")[0] == 1
    with pytest.raises(InputError, match=r"Model\.pretrained: was not set"):
        train("Optimizer.name=SGD", blank, out="first")
