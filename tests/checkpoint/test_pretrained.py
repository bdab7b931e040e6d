import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint.manifest import read_manifest
from fleetx.distributed.control.plane import ControlPlane
from fleetx.models.setup import set_up_trained
from tests.chats import prepare_chats
from tests.helpers import SMALL, TEXT, assert_same_bits, column, our_logits, tensors, train
from tests.peers import random_model, their_logits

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


def write_run(path="run.yaml", model="pretrained: hf"):
    Path("text.txt").write_text(TEXT)
    engine = "{max_steps: 1, save_load: {output_dir: out}}"
    Path(path).write_text(f"_base_: {SMALL}\nEngine: {engine}\nModel: {{{model}}}")


def test_keys_beside_the_weights_take_effect_and_those_of_earlier_files_do_not():
    theirs = random_model("llama", max_position_embeddings=32)
    scaling = {"rope_type": "linear", "factor": 4.0}
    write_run(model=f"pretrained: hf, rope_scaling: {scaling}, max_position_embeddings: 128")
    fleetx.train(fleetx.load_config("run.yaml", ["Engine.max_steps=0", "Model.norm_epsilon=0.01"]))
    theirs.config.rope_parameters |= scaling
    theirs.config.rms_norm_eps = 0.01
    theirs = transformers.AutoModelForCausalLM.from_pretrained("hf", config=theirs.config)
    tokens = TEXT.encode()[:100]
    np.testing.assert_allclose(our_logits("out", tokens), their_logits(theirs, tokens), atol=1e-4)
    assert (
        read_manifest(Path("out/checkpoints/step_00000000")).setting(
            "Model.max_position_embeddings"
        )
        == 128
    )


@pytest.mark.parametrize(
    ("key", "need"),
    [
        ("hidden_size: 16", "8"),
        ("num_attention_heads: 1", "2"),
        ("max_position_embeddings: 8", "16"),
        ("architecture: llama", "gpt2"),
        ("tie_word_embeddings: false", "True"),
    ],
)
def test_a_key_that_the_weights_forbid_is_refused(peer, key, need):
    write_run(model=f"pretrained: hf, {key}")
    with pytest.raises(InputError, match=f"{key.split(':')[0]} is .* weights of hf need {need};"):
        fleetx.train(fleetx.load_config("run.yaml"))
    assert fleetx.train(fleetx.load_config("run.yaml", ["Model.pretrained=hf"])).step == 1


def test_a_tokenizer_beside_the_weights_is_used():
    prepare_chats(vocab_size=400)
    write_run(model="pretrained: hf, tokenizer: bytes")
    for keys, is_bytes in (([], True), (["Model.pretrained=hf"], False)):
        model = fleetx.load_model(fleetx.load_config("run.yaml", keys))
        assert (len(model.logprobs([" bottles"])[0]) == 8) == is_bytes


def test_what_the_command_line_names_is_loaded(peer, logged):
    write_run()
    fleetx.train(fleetx.load_config("run.yaml"))
    fleetx.convert("hf", "other", "fleetx")
    own, run = "Engine.save_load.output_dir=out", "out/checkpoints/step_00000001"

    def loaded(file, *keys):
        config = fleetx.load_config(file, keys)
        return set_up_trained(config, ControlPlane(), None).pretrained.weights.location

    assert loaded("run.yaml") == loaded("run.yaml", "Model.pretrained=hf", own) == run
    assert loaded("gpt_generate", own) == run
    assert loaded("run.yaml", "Model.pretrained=hf") == "hf"
    assert f"for that, add -o {own}" in logged.text
    assert loaded("run.yaml", "Engine.save_load.ckpt_dir=other") == "other"
    write_run(model="pretrained: other")
    with pytest.raises(InputError, match=r"the run in out started from hf\. Choose"):
        loaded("run.yaml")
    assert [loaded("run.yaml", x) for x in (own, "Model.pretrained=other")] == [run, "other"]
