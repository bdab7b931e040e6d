"""peft loads our adapters, and we load its."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import fleetx
from tests.chats import CHAT, CHATML, prepare_chats
from tests.finetuning import CLASSIFY, prepare
from tests.helpers import our_logits, tensors, train
from tests.mock_hub import serving_hub
from tests.models.test_families import assert_close, edit_config, loaded
from tests.peers import random_model, their_logits

TOKENS = b"To be, or not"
RUN = ["Model.pretrained=hf", "Model.lora={rank: 3, alpha: 5}", "Optimizer.lr.learning_rate=3e-2"]


def assert_peft_agrees(run, base):
    before = their_logits(base, TOKENS)[:, :257]
    fleetx.convert(run, "adapter", "peft")
    expected = our_logits(run, TOKENS)
    assert np.abs(expected[:, :257] - before.numpy()).max() > 0.1
    assert_close(their_logits(peft.PeftModel.from_pretrained(base, "adapter"), TOKENS), expected)
    assert_close(our_logits("adapter", TOKENS), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "qwen3"])
def test_peft_loads_our_adapter(kind):
    base = random_model(kind)
    train(*RUN, "Model.lora.dropout=0.1")
    assert_peft_agrees("out", base)
    edit_adapter(base_model_name_or_path="hf")  # an export names no local folder
    assert_close(
        their_logits(peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), TOKENS),
        our_logits("out", TOKENS),
    )


def test_a_run_on_top_of_another_is_one_adapter_of_the_first_base():
    base = random_model()
    train(*RUN, "Model.lora.targets=[qkv_proj, linear2]", out="first")
    train(*RUN, "Model={pretrained: first, lora: {rank: 2, targets: [qkv_proj, linear1]}}")
    assert_peft_agrees("out", base)


@pytest.mark.parametrize("tied", [False, True])
def test_grown_embeddings_come_with_the_adapter(tied):
    base = prepare_chats(template=None, tie_word_embeddings=tied)
    Path("chatml.jinja").write_text(CHATML)
    train(*CHAT, *RUN, "Model.chat_template=chatml.jinja")
    base.resize_token_embeddings(base.config.vocab_size + 2)
    assert_peft_agrees("out", base)


def test_a_classifiers_head_comes_with_the_adapter():
    prepare()
    train(*CLASSIFY, *RUN)
    for source, target in (("out", "merged"), ("out", "adapter"), ("adapter", "back")):
        fleetx.convert(source, target, "peft" if target == "adapter" else "hf")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted = peft.PeftModel.from_pretrained(load("hf", num_labels=3), "adapter")
    for model in (adapted, load("back")):
        assert_close(their_logits(model, TOKENS), their_logits(load("merged"), TOKENS))


def edit_adapter(folder="adapter", **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def their_adapter(kind="llama", tied=None, rows=257, **options):
    random_model(kind, **{"tie_word_embeddings": tied} if tied else {})
    (base := loaded("hf")).resize_token_embeddings(rows, mean_resizing=False)
    return trained_by_peft(base, **options)


def trained_by_peft(base, **options):
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},  # queries and values
        {"kind": "gpt2", "target_modules": "all-linear", "fan_in_fan_out": True},
        {"target_modules": "all-linear", "use_rslora": True, "layers_to_transform": None},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 30}},
        {"target_modules": ["up_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head"]},
        {"target_modules": ["k_proj", "lm_head"]},
        {"kind": "qwen2", "bias": "all"},
        {"target_modules": ["lm_head"], "alpha_pattern": {"^lm_head": 30}},
        {"target_modules": r".*\.[qk]_proj", "exclude_modules": ["0.self_attn.k_proj"]},
        {"init_lora_weights": "mica"},
    ],
    ids=str,
)
def test_we_load_pefts_adapter(options):
    expected = their_logits(their_adapter(**options), TOKENS)
    assert_close(our_logits("adapter", TOKENS), expected)
    train("Model.pretrained=adapter", "Model.fuse_attn_qkv=false", "Engine.max_steps=0")
    assert_close(our_logits("out", TOKENS), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rows", [257, 260])
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"kind": "gpt2", "modules_to_save": ["wte"]}, False),
    ],
    ids=str,
)
def test_a_tied_base_is_untied_where_peft_unties_it(options, stays_tied, rows):
    expected = their_logits(their_adapter(tied=True, rows=rows, **options), TOKENS)
    assert_close(our_logits("adapter", TOKENS), expected)
    fleetx.convert("adapter", "merged", "hf")
    merged = loaded("merged")
    assert merged.config.tie_word_embeddings == stays_tied
    assert_close(their_logits(merged, TOKENS), expected)


def test_an_adapter_beside_a_config_json_is_applied_once():
    expected = their_logits(adapted := their_adapter(), TOKENS)
    shutil.copy("hf/config.json", "adapter")
    edit_adapter(base_model_name_or_path=str(Path("hf").resolve()))
    with serving_hub() as hub:
        hub.publish("adapter")
        assert_close(our_logits("org/open", TOKENS), expected)
    adapted.merge_and_unload().save_pretrained("merged")
    random_model(folder="other", initializer_range=0.5)
    for source in ("hf", "merged"):
        shutil.copy(f"{source}/model.safetensors", "adapter")
        assert_close(our_logits("adapter", TOKENS), expected)
    shutil.copy("other/model.safetensors", "adapter")
    with pytest.raises(fleetx.InputError, match="and also another model"):
        our_logits("adapter", TOKENS)
    for itself in ("adapter", None):
        edit_adapter(base_model_name_or_path=itself)
        assert_close(our_logits("adapter", TOKENS), their_logits(loaded("adapter"), TOKENS))


@pytest.mark.parametrize("base", ["fleetx", "paddlenlp", "adapter"])
def test_a_base_that_peft_cannot_load_is_refused(base):
    their_adapter()
    if base != "adapter":
        fleetx.convert("hf", base, base)
    train(*RUN, f"Model.pretrained={base}", "Engine.max_steps=1")
    with pytest.raises(fleetx.InputError, match=r"peft cannot load the base.*--allow-differences"):
        fleetx.convert("out", "ours", "peft")
    fleetx.convert("out", "ours", "peft", allow_differences=True)
    assert_close(our_logits("ours", TOKENS), our_logits("out", TOKENS))


def test_a_run_whose_architecture_is_not_its_bases_is_refused():
    random_model()
    train(*RUN, "Engine.max_steps=1")
    edit_config(rms_norm_eps=0.5)
    with pytest.raises(fleetx.InputError, match=r"base's norm_epsilon of 0\.5, not the run's"):
        fleetx.convert("out", "adapter", "peft")


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"use_dora": True}, {}, "use_dora is not supported"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens.lora_embedding_A, which fleetx"),
        ({}, {"kasa_config": {"beta": 1}}, "kasa_config is not supported"),
        ({}, {"a_later_variant": True}, "a_later_variant is not supported"),
        ({}, {"target_modules": ["q_proj"]}, r"v_proj, which adapter_config\.json does not target"),
        ({}, {"layers_to_transform": 0}, r"update of model\.layers\.1\."),
        ({}, {"exclude_modules": ".*q_proj"}, "does not target"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({}, {"init_lora_weights": "pissa"}, "pissa, which changes the base, is not supported"),
        ({}, {"alpha_pattern": {"*q": 2}}, "alpha_pattern"),
        ({}, {"base_model_name_or_path": "./gone"}, "correct base_model_name_or_path in"),
        ({}, {"base_model_name_or_path": "adapter"}, "is that adapter itself"),
        ({}, {"base_model_name_or_path": "wider"}, "has the shape"),
    ],
)
def test_an_adapter_that_is_no_plain_sum_is_refused(options, changes, message):
    random_model(folder="wider", hidden_size=32)
    their_adapter(**options)
    edit_adapter(**changes)
    with pytest.raises(fleetx.InputError, match=message):
        our_logits("adapter", TOKENS)


def test_only_a_lora_run_has_an_adapter():
    train()
    with pytest.raises(fleetx.InputError, match="is no LoRA run"):
        fleetx.convert("out", "adapter", "peft")


def test_dropout_changes_training_but_not_evaluation():
    random_model()
    for rate in (0, 0.5):
        train(*RUN, f"Model.lora.dropout={rate}", "Engine.max_steps=1", out=str(rate))
    name = "gpt.decoder.layers.0.linear2.lora_B"
    assert not np.array_equal(tensors("0")[name], tensors("0.5")[name])
