"""Each key of config.json means what it means to transformers, or is refused by its name."""

import json
from copy import deepcopy
from functools import cache
from tempfile import TemporaryDirectory

import pytest
import torch
import transformers

from fleetx import InputError
from fleetx.checkpoint.formats.config_json import architecture_config, read_spec
from fleetx.spec.families import FAMILIES
from tests.families import FULL, MODELS, SLIDING, peer_of
from tests.peers import their_logits

ABSENT = object()
# The last model of each family has its uncommon settings.
UNCOMMON = list({kind: name for name, (kind, _) in MODELS.items()}.values())
QUICK = "ernie4_5_moe", "smollm3", "phi3", "gemma3_text", "olmo3", "deepseek_v3", "gpt_oss"
# transformers follows these in any family, without a default.
FURTHER = {"head_dim": 12, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 6}
FURTHER |= {"rope_theta": 70.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
WORDS = {FULL: SLIDING, SLIDING: FULL, "yarn": "linear", "default": "linear", "silu": "relu"}


@cache
def saved(name):
    with TemporaryDirectory() as folder:
        peer = peer_of(name, folder=folder)
    return peer, json.loads(peer.config.to_json_string())


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or 1]
    if isinstance(value, list) and value:
        return [[other, *value[1:]] for other in other_values(value[0])]
    return [3] if value is None else [WORDS.get(str(value), "other")]


def variants(config, more=lambda _: []):
    """Each has one key deleted, null or changed, and comes with the path to that key."""
    for key, value in config.items():
        for other in [ABSENT, None, *other_values(value), *more(value)]:
            yield [key], {x: y for x, y in (config | {key: other}).items() if y is not ABSENT}
        for path, inner in variants(value, more) if isinstance(value, dict) else ():
            yield [key, *path], config | {key: inner}


def all_variants(config):
    own = (x for x in variants(config) if x[0] != ["model_type"])
    return [*own, *(([key], config | {key: value}) for key, value in FURTHER.items())]


def in_transformers(config):
    try:
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(config))
    except Exception:
        return None


def meaning(config):
    return meaning_of_text(json.dumps(config, sort_keys=True))


@cache
def meaning_of_text(text):
    try:
        return read_spec("config.json", json.loads(text)).model_keys()
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    "name",
    [x if MODELS[x][0] in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in UNCOMMON],
)
def test_a_changed_config_means_what_transformers_completes_it_to(name):
    original = saved(name)[1]
    for path, config in all_variants(original):
        if not (theirs := in_transformers(config)):
            continue
        found, expected = meaning(config), meaning(json.loads(theirs.to_json_string()))
        if isinstance(found, str):
            assert isinstance(expected, str) or any(key in found for key in path), (path, found)
        else:
            assert found == expected, (path, config.get(path[0], "absent"))


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_defaults_are_those_of_transformers(kind):
    needed = {"granitemoehybrid": {"layer_types": ["attention"] * 32}, "glm4_moe": {"head_dim": 8}}
    config = {"model_type": kind} | needed.get(kind, {})
    spec = read_spec("config.json", config)
    assert spec.model_keys() == meaning(json.loads(in_transformers(config).to_json_string()))
    written = in_transformers(architecture_config(spec))
    assert spec.model_keys() == meaning(json.loads(written.to_json_string()))


def their_logits_with(peer, config):
    try:
        model = transformers.AutoModelForCausalLM.from_config(in_transformers(config))
        model.load_state_dict(peer.state_dict())
        return their_logits(model.eval(), b"To be, or not to be")
    except Exception:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("name", UNCOMMON)
def test_no_key_changes_the_logits_unnoticed_or_ends_in_a_traceback(name):
    peer, original = saved(name)
    for _, config in variants(original, lambda _: ["x", -1, 0, 0.5, True, [[]], {"a": 1}, 1 << 70]):
        meaning(config)
    spec = read_spec("config.json", original)
    for path, config in all_variants(original):
        if isinstance(meaning(config), str):
            continue
        changed = read_spec("config.json", config)
        if changed.shapes() != spec.shapes():  # then the weights are refused
            continue
        # What we would write for the spec is known to mean what we compute.
        expected = their_logits_with(peer, config)
        found = their_logits_with(peer, architecture_config(changed) | {"pad_token_id": None})
        if expected is not None and expected.isfinite().all():
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, msg=str((path, config)))


GEMMA_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
GEMMA_4B |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
ERNIE_21B = {"moe_capacity": [64] * 3, "moe_gate": "topk", "moe_use_aux_free": True}
KIMI = {"num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
KIMI |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
KIMI |= {"rope_scaling": {"type": "yarn", "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}}
QWEN_SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
QWEN_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
LFM = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "block_ff_dim": 12288,
    "intermediate_size": 8192,
}


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA_4B}, 3.9),
        ({"model_type": "ernie4_5_moe", "num_nextn_predict_layers": 1} | ERNIE_21B, 21.8),
        ({"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}, 671.0),
        ({"model_type": "kimi_k2", "scoring_func": "sigmoid"} | KIMI, 1026.4),
        ({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}, 20.9),
        ({"model_type": "qwen3_5", "text_config": QWEN_SMALL, "tie_word_embeddings": True}, 0.8),
        ({"model_type": "qwen3_5_moe"}, 34.7),
        ({"model_type": "qwen3_next"}, 79.7),
        ({"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]} | LFM, 1.2),
    ],
)
def test_a_published_shape_has_its_published_size(config, billions):
    assert round(read_spec("config.json", config).parameter_count() / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma3", "text_config": [1]}, "text_config is"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "model_type 'llama'"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 9}}, "has rope_theta"),
        ({"model_type": "olmo3", "rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
        ({"model_type": "ernie4_5", "compression_ratio": 2.0}, "compression_ratio"),
        ({"model_type": "ernie4_5_moe", "moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ({"model_type": "granitemoe", "head_dim": 64}, "head_dim 64"),
        ({"model_type": "smollm3", "layer_types": [SLIDING] * 36}, "use_sliding_window"),
        ({"model_type": "qwen3_5", "text_config": {"attn_output_gate": False}}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "qwen3_next", "hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"model_type": "lfm2", "layer_types": [SLIDING] * 32}, "full_attention or conv"),
        ({"model_type": "lfm2_moe", "use_expert_bias": False}, "use_expert_bias"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused_by_name(config, message):
    with pytest.raises(InputError, match=message):
        read_spec("config.json", config)
