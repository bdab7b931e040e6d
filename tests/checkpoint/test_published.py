"""Models as they are published: with other towers, prediction heads, or Paddle's names."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint.pretrained import open_architecture, open_pretrained
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.distributed.control.plane import ControlPlane
from fleetx.spec.families import FAMILIES
from tests.families import MODELS, peer_of
from tests.helpers import our_logits, train
from tests.mock_hub import serving_hub
from tests.models.test_families import SMALL_HEADS, TOKENS, assert_close, edit_config, loaded
from tests.peers import random_model, their_logits

WEIGHTS = "model.safetensors"
HEADS = "num_nextn_predict_layers"
BLOCK_HEAD = "model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"
ERNIE_HEAD = "model.mtp_block.0.self_attn.q_proj.weight", "model.mtp_emb_norm.0.weight"


def vision_model(task=transformers.Gemma3ForConditionalGeneration, is_published=True, **options):
    torch.manual_seed(0)
    text = {"vocab_size": 257, "hidden_size": 24, "intermediate_size": 40, "head_dim": 10}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"sliding_window": 5, "sliding_window_pattern": 2}
    vision = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = transformers.Gemma3Config(
        text_config=dict(text), vision_config=vision, mm_tokens_per_image=4, **options
    )
    model = task(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("hf", save_original_format=is_published)
    if is_published:
        edit_config(text_config=text)  # with only the keys that differ from the defaults
    return model


def add_tensors(*names):
    path = Path("hf", WEIGHTS)
    save_file(load_file(path) | {name: torch.ones(3) for name in names}, path)


def exported(source, target, **options):
    fleetx.convert(source, target, "hf", **options)
    return load_file(Path(target, WEIGHTS))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("is_published", "is_tied"), [(True, True), (True, False), (False, False)])
def test_the_text_tower_of_a_vision_model_loads(is_published, is_tied, logged):
    peer = vision_model(is_published=is_published, tie_word_embeddings=is_tied)
    expected = their_logits(peer, TOKENS)
    assert_close(our_logits("hf", TOKENS), expected)
    assert logged.text.count("left out the vision tower") == 1
    fleetx.convert("hf", "text", "hf", towers="none")
    assert logged.text.count("left out the vision tower") == 2
    model = loaded("text")
    assert type(model) is transformers.Gemma3ForCausalLM
    assert_close(their_logits(model, TOKENS), expected)


def test_a_vision_model_that_classifies_keeps_its_head_and_labels():
    labels = {0: "no", 1: "maybe", 2: "yes"}
    peer = vision_model(transformers.Gemma3ForSequenceClassification, id2label=labels)
    fleetx.convert("hf", "text", "hf")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("text")
    assert model.config.id2label == labels
    assert_close(their_logits(model, b"To be"), their_logits(peer, b"To be"))


def test_a_run_says_once_what_it_left_out_and_keeps_the_end_tokens(logged):
    vision_model(eos_token_id=[256, 10])
    for name, content in ByteTokenizer().exported("hf", "gemma3_text").items():
        Path("hf", name).write_bytes(content)
    Path("hf/generation_config.json").write_text('{"eos_token_id": [256, 10]}')
    train("Model.pretrained=hf", "Model.tokenizer=hf", "Engine.max_steps=1")
    assert logged.text.count("left out") == 1
    for target, towers in (("whole", None), ("text", "none")):
        fleetx.convert("out", target, "hf", towers=towers)
        model = loaded(target)
        assert model.generation_config.eos_token_id == model.config.eos_token_id == [256, 10]


def test_an_export_stops_at_the_tokenizers_end_token_too():
    vision_model(eos_token_id=10)
    for name, content in ByteTokenizer().exported("hf", "gemma3_text").items():
        Path("hf", name).write_bytes(content)
    Path("hf/generation_config.json").write_text('{"eos_token_id": 10}')
    fleetx.convert("hf", "exported", "hf")
    assert loaded("exported").generation_config.eos_token_id == [256, 10]


def test_the_hub_is_not_asked_for_a_shard_that_is_left_out():
    vision_model()
    tensors = load_file(path := Path("hf", WEIGHTS))
    path.unlink()
    places = {x: f"{'vision' if 'vision_tower' in x else 'text'}.safetensors" for x in tensors}
    for file in set(places.values()):
        save_file({x: y for x, y in tensors.items() if places[x] == file}, Path("hf", file))
    Path(f"{path}.index.json").write_text(json.dumps({"weight_map": places}))
    with serving_hub() as hub:
        hub.publish("hf")
        hub.failing = set(places.values())
        assert open_architecture("org/open", None)[0].hidden_size == 24
        hub.failing = {"vision.safetensors"}
        assert open_pretrained("org/open", ControlPlane()).left_out == ("the vision tower",)


@pytest.mark.parametrize(
    ("name", "head"),
    [("deepseek_v3", BLOCK_HEAD), ("glm4_moe", BLOCK_HEAD), ("ernie4_5_moe", ERNIE_HEAD)],
)
def test_only_the_prediction_heads_that_are_announced_are_left_out(name, head, logged):
    peer_of(name)
    edit_config(**{HEADS: 1})
    expected = exported("hf", "plain")
    assert "left out" not in logged.text
    add_tensors(*head)
    assert_same_tensors(exported("hf", "back"), expected)
    assert logged.text.count("left out the multi-token prediction weights") == 1
    assert transformers.AutoConfig.from_pretrained("back").num_mtp_layers == 0

    edit_config(**{HEADS: 0})
    with pytest.raises(InputError, match="has no place"):
        open_pretrained("hf", ControlPlane())
    edit_config(**{HEADS: 1})
    add_tensors(second := head[0].replace("layers.2", "layers.20").replace("block.0", "block.1"))
    with pytest.raises(InputError, match=f"holds {second.removeprefix('model.')}, for which"):
        open_pretrained("hf", ControlPlane())


def test_qwen3_next_has_a_prediction_head_that_it_does_not_announce(logged):
    peer_of("qwen3_next")
    expected = load_file(Path("hf", WEIGHTS))
    add_tensors("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight")
    assert_same_tensors(exported("hf", "back"), expected)
    assert logged.text.count("left out the multi-token prediction weights") == 1


@pytest.mark.parametrize("surplus", ["vision_tower.head.weight", BLOCK_HEAD[0]])
def test_a_family_without_towers_or_heads_leaves_nothing_out(surplus):
    peer_of("gemma3_text scaled")
    edit_config(**{HEADS: 1})
    add_tensors(surplus)
    with pytest.raises(InputError, match="has no place"):
        open_pretrained("hf", ControlPlane())


def as_paddle_has_them(tensors):
    fused = {"q_proj": ("qkv_proj", "k_proj", "v_proj"), "gate_proj": ("up_gate_proj", "up_proj")}
    result = {}
    for name, values in tensors.items():
        layer = name.split(".")[-2]
        if layer in ("k_proj", "v_proj", "up_proj"):
            continue
        whole, *others = fused.get(layer, (layer,))
        values = torch.cat([values, *(tensors[name.replace(layer, x)] for x in others)])
        values = values.t() if layer.endswith(("_proj", "gate", "lm_head")) else values
        result[name.replace(layer, whole).replace("model.", "ernie.")] = values.contiguous()
    return result


@pytest.mark.parametrize("name", ["ernie4_5", "ernie4_5 with biases", "ernie4_5_moe"])
def test_ernie_loads_from_paddles_names_and_orientation(name):
    peer_of(name)
    expected = load_file(path := Path("hf", WEIGHTS))
    head = {"ernie.mtp_emb_norm.0.weight": torch.ones(3)} if "moe" in name else {}
    save_file(as_paddle_has_them(expected) | head, path)
    edit_config(**{HEADS: 1})
    assert_same_tensors(exported("hf", "back"), expected)


def assert_loads_whole(folder, task=transformers.AutoModelForCausalLM):
    model, report = task.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


NO_WINDOW, ALL_DENSE = "sliding_window: -1", "mlp_only_layers: [0, 1]"
FROM_SCRATCH = [
    *((kind, "") for kind in dict.fromkeys(kind for kind, _ in MODELS.values())),
    *((kind, NO_WINDOW) for kind in ("gemma3_text", "olmo3", "gpt_oss")),
    *((kind, ALL_DENSE) for kind in ("ernie4_5_moe", "qwen2_moe", "glm4_moe", "deepseek_v3")),
    ("gemma3_text", "sliding_window: 3, full_attention_layers: [0], sliding_rope_theta: 20"),
    ("olmo3", "sliding_window: 3, full_attention_layers: [1], sliding_rope_theta: 20"),
    ("qwen2_moe", "sliding_window: 3, full_attention_layers: [0]"),
    ("smollm3", "sliding_window: 3, nope_layers: [0]"),
    ("ernie4_5_moe", "moe_configs: {num_shared_experts: 0}"),
    ("deepseek_v3", "moe_configs: {num_shared_experts: 0}"),
    ("granitemoehybrid", "moe_configs: {num_experts: 4}"),
    ("qwen3_next", "linear_attention_layers: [1], mlp_only_layers: [0]"),
    ("qwen3_5_text", "linear_attention_layers: []"),
    ("lfm2", "conv_layers: [1], conv_bias: true, head_dim: 6"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "keys"), FROM_SCRATCH)
def test_a_model_from_scratch_loads_whole_in_transformers(kind, keys):
    family = FAMILIES[kind]
    few = "Model.moe_configs={num_experts: 4, top_k: 2}"
    overrides = [few] if family.moe and not family.may_be_dense else []
    overrides += [f"Model={{{SMALL_HEADS}}}"] if "linear_key_head_dim" in family.options else []
    overrides += [f"Model={{architecture: {kind}, initializer_range: 0.3, {keys}}}"]
    train(*overrides, "Engine.max_steps=1")
    fleetx.convert("out", "hf", "hf")
    assert_close(
        their_logits(assert_loads_whole("hf"), b"To be, or"), our_logits("out", b"To be, or")
    )
    assert_close(our_logits("hf", b"To be, or"), our_logits("out", b"To be, or"))


@pytest.mark.parametrize(
    "kind", ["gemma3_text", "deepseek_v3", "gpt_oss", "olmo3", "phi3", "qwen3_next"]
)
def test_a_classifier_goes_back_whole(kind):
    task = transformers.AutoModelForSequenceClassification
    peer = random_model(kind, task=task, num_labels=3)
    fleetx.convert("hf", "back", "hf")
    model = assert_loads_whole("back", task)
    assert_close(their_logits(model, b"To be"), their_logits(peer, b"To be"))


@pytest.mark.parametrize("name", ["ernie4_5_moe", "glm4_moe", "deepseek_v3"])
def test_a_router_with_a_selection_bias_stays_float32(name):
    peer_of(name)
    original, short = load_file(Path("hf", WEIGHTS)), exported("hf", "short", dtype="bfloat16")
    exact = {name for name, values in short.items() if values.dtype == torch.float32}
    assert len(exact) == 2
    assert all(torch.equal(short[name], original[name]) for name in exact)
    theirs = assert_loads_whole("short").state_dict()
    assert {x.split(".")[-1] for x in exact} == {"weight", "e_score_correction_bias"}
    assert sum(values.dtype == torch.float32 for values in theirs.values()) == 2


@pytest.mark.parametrize(
    ("name", "to", "message"),
    [
        ("ernie4_5", "paddlenlp", "not ERNIE 4.5"),
        ("deepseek_v3", "paddlenlp", "no MoE for PaddleNLP"),
        ("gemma3_text", "pdparams", "has architecture: gemma3_text"),
        ("phi3", "gptc", "has architecture: phi3"),
    ],
)
def test_the_older_formats_refuse_a_new_family(name, to, message):
    peer_of(name)
    with pytest.raises(InputError, match=message):
        fleetx.convert("hf", "other", to)


def test_paddlenlp_refuses_longrope():
    factors = {"short_factor": [1.0] * 3, "long_factor": [2.0] * 3, "factor": 2.0}
    random_model(rope_scaling={"rope_type": "longrope"} | factors)
    with pytest.raises(InputError, match="cannot have the rope_scaling longrope"):
        fleetx.convert("hf", "other", "paddlenlp")
