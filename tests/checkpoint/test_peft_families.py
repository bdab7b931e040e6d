"""Each family's adapters, out to peft and back in."""

import json
import re
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fleetx
from fleetx.checkpoint.formats.peft import WEIGHTS
from fleetx.distributed.mesh import Layout
from fleetx.objectives.pretrain import Pretrain
from tests.checkpoint.test_peft import TOKENS, edit_adapter, trained_by_peft
from tests.checkpoint.test_published import vision_model
from tests.checkpoint.test_quantized import in_mxfp4
from tests.families import peer_of
from tests.finetuning import CLASSIFY, prepare
from tests.helpers import column, our_logits, relative_error, small_config, train
from tests.models.test_families import NO_DROPOUT, assert_close, loaded
from tests.peers import random_model, their_logits

RATE = 0.5
RUN = ["Model={pretrained: hf, lora: {rank: 3, alpha: 5}}", "Data.Train.dataset.max_seq_len=16"]
RUN += [NO_DROPOUT, "Optimizer={name: SGD, grad_clip: , weight_decay: 0}"]
RUN += [f"Optimizer.lr={{name: Constant, learning_rate: {RATE}}}"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# Between them, these have each way to arrange an adapter's tensors.
DISTINCT = ["mixtral", "granitemoehybrid with experts and no positions", "deepseek_v3", "gpt_oss"]
DISTINCT += ["phi3 with partial longrope", "qwen3_5 with uneven heads"]
OTHERS = ["mistral", "qwen2_moe", "qwen3_moe", "granite", "granitemoe", "granitemoehybrid"]
OTHERS += ["ernie4_5 with biases", "ernie4_5_moe", "gemma3_text scaled", "olmo2", "olmo3"]
OTHERS += ["smollm3", "glm4_moe", "deepseek_v3 with plain queries", "gpt_oss clamped early"]
OTHERS += ["qwen3_5_moe", "qwen3_next with a dense block", "lfm2 with biases", "lfm2_moe"]
OTHERS += ["gemma4_text", "gemma4_text with experts", "gemma4_unified_text"]
# With its usual epsilon, rounding the weights moves peft's own gradients by more than 1e-4.
STEADIER = {"gemma4_text": {"rms_norm_eps": 1.0}}
FAMILIES = [*DISTINCT, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


def in_peft(base, folder="adapter", **options):
    """It fails unless the file has exactly the tensors that peft would save."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        model = peft.PeftModel.from_pretrained(base, folder, **options)
    stored = load_file(Path(folder, WEIGHTS))
    has_tables = any("embed_tokens" in name for name in stored)
    held = peft.get_peft_model_state_dict(model, save_embedding_layers=has_tables)
    assert held.keys() == stored.keys()
    return model


def assert_merges_alike(adapted, source):
    fleetx.convert(source, "merged", "hf")
    found, expected = loaded("merged").state_dict(), adapted.merge_and_unload().state_dict()
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, atol=1e-5, rtol=0, msg=name)


@pytest.mark.parametrize("name", FAMILIES)
def test_peft_loads_our_adapter_and_takes_the_same_step(name):
    peer = peer_of(name, **STEADIER.get(name, {}))
    before = their_logits(peer, TOKENS)
    for steps, folder in ((1, "adapter"), (2, "stepped")):
        train(*RUN, f"Engine.max_steps={steps}")
        fleetx.convert("out", folder, "peft")

    adapted = in_peft(peer, is_trainable=True)
    batch = Pretrain(small_config(*RUN), Layout()).build_data("train").batch(range(4, 8))
    logits = adapted(torch.tensor(batch.tokens)).logits
    (loss := torch.nn.functional.cross_entropy(logits.mT, torch.tensor(batch.labels))).backward()
    assert column("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    gradients = {}
    for key, factor in ((key, x) for key, x in adapted.named_parameters() if x.requires_grad):
        # The members of a fused layer share our one A.
        fused = re.sub(r"\.([qkv]|gate|up)_proj\.lora_A", ".fused", key)
        fused = re.sub(r"\.w[13]\.lora_A", ".fused", fused)
        fused = re.sub(
            r"in_proj_(qkv|z)\.lora_A", "qkvz", re.sub(r"in_proj_[ba]\.lora_A", "ba", fused)
        )
        gradients.setdefault(fused, {})[key.replace(".default", "")] = factor.grad
    first, second = (load_file(Path(x, WEIGHTS)) for x in ("adapter", "stepped"))
    for members in gradients.values():
        for key in members:
            found, expected = (first[key] - second[key]) / RATE, sum(members.values())
            assert_close(found, expected)
            assert relative_error(found, expected) < 1e-4 or expected.norm() < 1e-2, key

    adapted, expected = in_peft(loaded("hf"), "stepped"), our_logits("out", TOKENS)
    assert abs(expected - before.numpy()).max() > 0.1
    assert_close(their_logits(adapted, TOKENS), expected)
    assert_merges_alike(adapted, "out")


def test_an_adapter_of_experts_alone_may_have_dropout_and_stand_on_another():
    peer = peer_of("mixtral")
    train(*RUN, "Model.lora={targets: [linear2], dropout: 0.1}", "Engine.max_steps=1", out="first")
    fleetx.convert("first", "lower", "peft")
    found = their_logits(in_peft(peer, "lower"), TOKENS)
    assert_close(found, our_logits("first", TOKENS))
    train(*RUN, "Model={pretrained: first, lora: {rank: 2, targets: [linear1]}}")
    fleetx.convert("out", "adapter", "peft")
    expected = our_logits("out", TOKENS)
    assert_close(our_logits("adapter", TOKENS), expected)
    edit_adapter(base_model_name_or_path="hf")  # an export names no local folder
    for model in (in_peft(loaded("hf")), loaded("adapter")):
        assert_close(their_logits(model, TOKENS), expected)


def test_a_scaled_embedding_that_was_trained_comes_with_the_adapter():
    peer = peer_of("gemma3_text", num_hidden_layers=2)
    train(*RUN, "Model.lora.train_embeddings=true", "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    assert_close(their_logits(adapted := in_peft(peer), TOKENS), our_logits("out", TOKENS))
    assert_merges_alike(adapted, "adapter")


def test_a_classifier_with_experts_is_written_where_transformers_has_one():
    prepare()
    peer_of("gpt_oss")
    train(*CLASSIFY, RUN[0], "Engine.max_steps=2")
    for target in ("hf", "peft"):
        fleetx.convert("out", f"as_{target}", target)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted = in_peft(load("hf", num_labels=3), "as_peft")
    assert_close(their_logits(adapted, TOKENS), their_logits(load("as_hf"), TOKENS))
    peer_of("granite")
    train(*CLASSIFY, RUN[0], "Engine.max_steps=1", out="granite")
    with pytest.raises(fleetx.InputError, match="no Granite classifier for peft"):
        fleetx.convert("granite", "adapter", "peft")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_we_load_an_adapter_of_all_linear_layers(name):
    peer_of(name)
    adapted = trained_by_peft(loaded("hf"), target_modules="all-linear")
    assert_close(our_logits("adapter", TOKENS), their_logits(adapted, TOKENS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoe", {"target_parameters": [*STACKS, "router.weight"], "use_rslora": True}),
        ("gpt_oss", {"target_parameters": [*STACKS, "router.weight", "gate_up_proj_bias"]}),
        ("gpt_oss", {"target_parameters": [f"1.mlp.{x}" for x in STACKS], "bias": "all"}),
        ("qwen3_moe", {"target_parameters": [f"0.mlp.{STACKS[0]}", f"1.mlp.{STACKS[1]}"]}),
        (
            "mixtral",
            {
                "target_parameters": [*STACKS, "gate.weight", "k_proj.weight"],
                "rank_pattern": {"experts.down_proj": 1},
                "alpha_pattern": {"1.mlp.experts.gate_up_proj": 30, "gate.weight": 2},
            },
        ),
        ("ernie4_5_moe", {"modules_to_save": ["gate", "experts"]}),
        ("glm4_moe", {"modules_to_save": ["gate"]}),
        ("gemma3_text scaled", {"modules_to_save": ["post_attention_layernorm", "q_norm"]}),
    ],
    ids=str,
)
def test_we_load_an_adapter_of_parameters_or_whole_modules(name, options):
    peer_of(name)
    adapted = trained_by_peft(loaded("hf"), target_modules=["q_proj"], **options)
    assert_merges_alike(adapted, "adapter")


def adapter_of_transformers_4(targets, **config):
    """Its modules had the names that the model's files still have. This returns the updates."""
    factors, updates = {}, {}
    for name, weight in load_file("hf/model.safetensors").items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in targets:
            a, b = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(len(weight), 2)
            factors |= {f"base_model.model.{module}.lora_A.weight": a}
            factors |= {f"base_model.model.{module}.lora_B.weight": b}
            updates[name] = b @ a
    Path("adapter").mkdir()
    save_file(factors, Path("adapter", WEIGHTS))
    config |= {"peft_type": "LORA", "base_model_name_or_path": "hf", "r": 2, "lora_alpha": 6}
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    return updates


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("mixtral", ["w1", "w2", "w3", "gate", "q_proj"]),
        ("deepseek_v3", ["gate_proj", "up_proj", "down_proj", "kv_b_proj"]),
    ],
)
def test_we_load_an_adapter_with_a_module_for_each_expert(name, targets):
    peer = peer_of(name)
    adapter_of_transformers_4(targets)
    assert_merges_alike(peft.PeftModel.from_pretrained(peer, "adapter"), "adapter")


def test_each_experts_module_has_the_scale_that_it_was_trained_with():
    """peft itself can no longer load this one, since it fuses w1 with w3."""
    peer_of("mixtral")
    updates = adapter_of_transformers_4(["w1"], alpha_pattern={"experts.2.w1": 10})
    fleetx.convert("adapter", "merged", "hf")
    found = load_file("merged/model.safetensors")
    for name, weight in load_file("hf/model.safetensors").items():
        scale = 5 if "experts.2." in name else 3
        assert_close(found[name], weight + scale * updates.get(name, 0))
    edit_adapter(layers_to_transform=[0])
    with pytest.raises(fleetx.InputError, match=r"layers\.1\.block_sparse_moe\.experts\.0\.w1"):
        fleetx.convert("adapter", "other", "hf")


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ({}, {"target_parameters": None}, r"mlp\.experts.*does not target"),
        ({}, {"target_parameters": STACKS[1:]}, r"experts\.base_layer, which .* does not target"),
        ({"num_local_experts": 3}, {}, r"of model\.layers\.0\.mlp\.experts\.\w+ do not fit"),
        ({"intermediate_size": 20}, {}, r"experts\.gate_up_proj has the shape \[4, 80, 24\]"),
        ({"num_hidden_layers": 1}, {}, r"layers\.1\..*which fleetx cannot add"),
    ],
    ids=str,
)
def test_stacks_that_do_not_fit_are_refused(base, changes, message):
    random_model("mixtral", "other", **base)
    trained_by_peft(random_model("mixtral"), target_modules=[], target_parameters=STACKS)
    edit_adapter(base_model_name_or_path="other", **changes)
    with pytest.raises(fleetx.InputError, match=message):
        fleetx.convert("adapter", "merged", "hf")


def test_an_adapter_of_a_quantized_base_loads_onto_its_decoded_weights(logged):
    in_mxfp4()
    train(*RUN, "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    assert "dequantize it in transformers" in logged.text
    assert_merges_alike(in_peft(loaded("plain")), "out")


def test_an_adapter_of_a_text_tower_loads_onto_the_whole_model():
    vision_model()
    train(*RUN, "Model.lora.train_embeddings=true", "Engine.max_steps=1")
    fleetx.convert("out", "adapter", "peft")
    expected = our_logits("out", TOKENS)
    assert_close(their_logits(in_peft(loaded("hf")), TOKENS), expected)
    assert_close(our_logits("adapter", TOKENS), expected)


def test_we_load_the_text_towers_part_of_an_adapter(logged):
    options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    vision_model(tie_word_embeddings=False)
    expected = their_logits(trained_by_peft(loaded("hf"), **options), TOKENS)
    assert_close(our_logits("adapter", TOKENS), expected)
    assert logged.text.count("left out the vision tower") == 1

    def as_before(key):
        key = key.replace(".model.language_model.", ".language_model.model.")
        key = key.replace(".model.vision_tower.", ".vision_tower.")
        return key.replace(".lm_head.", ".language_model.lm_head.")

    stored = load_file(path := Path("adapter", WEIGHTS))
    save_file({as_before(key): values.clone() for key, values in stored.items()}, path)
    edit_adapter(target_modules=r".*_proj")
    assert_close(our_logits("adapter", TOKENS), expected)
