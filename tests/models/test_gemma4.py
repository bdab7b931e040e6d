"""Gemma 4's own parts. Its rows in tests/families.py take part in the tests of all families."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import transformers

import fleetx
from fleetx import InputError, ops
from fleetx.checkpoint.formats.config_json import architecture_config, read_spec
from fleetx.config.precision import PrecisionPolicy
from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.placement import held_as, packed_weights
from fleetx.distributed.parameters.weight_types import WeightTypes
from fleetx.distributed.parameters.weights import write_values
from fleetx.inference.engine import InferenceEngine
from fleetx.nn import VocabParallelEmbedding
from fleetx.ops.frozen import frozen_weight
from fleetx.spec.tensor import TensorSpec
from fleetx.spec.transformer import HEAD, LAYER_WORDS, WORDS
from tests.families import BESIDE, FULL, SLIDING, peer_of
from tests.helpers import our_logits, small_config, tensors, train, trained_config
from tests.models.test_families import (
    TOKENS,
    assert_close,
    assert_same_gradients,
    edit_config,
    loaded,
)
from tests.peers import their_logits

SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SIZES += "intermediate_size", "hidden_size_per_layer_input", "num_kv_shared_layers"
LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
A4B = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
A4B |= {"moe_intermediate_size": 704, "num_global_key_value_heads": 2}
PUBLISHED = {
    "E2B": (
        (1536, 35, 8, 1, 6144, 256, 20),
        {"use_double_wide_mlp": True, "layer_types": 7 * [*4 * [SLIDING], FULL]},
    ),
    "E4B": ((2560, 42, 8, 2, 10240, 256, 18), {}),
    "26B-A4B": ((2816, 30, 16, 8, 2112, 0, 0), LARGE | A4B),
    "31B": ((5376, 60, 32, 16, 21504, 0, 0), LARGE | {"num_global_key_value_heads": 4}),
}


def published(name):
    sizes, more = PUBLISHED[name]
    return dict(zip(SIZES, sizes, strict=True)) | more


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_shapes_have_as_many_weights_as_in_transformers(name):
    spec = read_spec(name, {"model_type": "gemma4", "text_config": published(name)})
    for keys in (published(name), architecture_config(spec)):
        with torch.device("meta"):
            peer = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**keys))
        scalars = spec.num_layers  # buffers, to transformers
        assert spec.parameter_count() == peer.num_parameters() + scalars
        assert read_spec(name, json.loads(peer.config.to_json_string())) == spec


def test_all_parts_together_match_under_recompute():
    peer = peer_of("gemma4_text", **BESIDE, rms_norm_eps=0.1, tie_word_embeddings=False)
    assert_close(our_logits("hf", TOKENS), their_logits(peer, TOKENS))
    assert_same_gradients(peer, "Model.use_recompute=true")
    for name, scalar in loaded("stepped").named_buffers():
        assert "layer_scalar" not in name or scalar == peer.get_buffer(name) != 1


@pytest.mark.usefixtures("both_paths")
def test_a_temperature_divides_the_capped_logits():
    peer, tokens = peer_of("gemma4_text"), np.array([list(TOKENS)])
    model = InferenceEngine(trained_config("hf", "Model.tokenizer=bytes"), Layout()).model
    with paddle.no_grad():
        found = model.log_probs(model(tokens), labels := np.roll(tokens, -1), temperature=0.6)
    expected = (their_logits(peer, TOKENS) / 0.6).log_softmax(1)[range(len(TOKENS)), labels[0]]
    assert_close(found[0], expected)


@pytest.mark.usefixtures("kernels")
def test_decoding_is_replayed(replays):
    peer_of("gemma4_text")
    greedy = "Generation={decode_strategy: greedy_search, min_dec_len: 6, max_dec_len: 6}"
    fleetx.generate(trained_config("hf", "Model.tokenizer=bytes", greedy), ["To be"])
    assert len(replays) == 4


@pytest.mark.slow
def test_an_exported_model_continues_as_generate_does():
    peer_of("gemma4_text", **BESIDE)
    beams = "Generation={decode_strategy: beam_search, num_beams: 2, max_dec_len: 8}"
    config, prompts = trained_config("hf", "Model.tokenizer=bytes", beams), ["To be, or", "a"]
    fleetx.export(config)
    found, expected = fleetx.infer(config, prompts), fleetx.generate(config, prompts)
    assert [x.token_ids for x in found] == [x.token_ids for x in expected]
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)


def test_the_second_table_stays_frozen_and_packed_when_lora_trains_the_embeddings():
    peer_of("gemma4_text", tie_word_embeddings=False)
    lora = "Model.lora={train_embeddings: true, base_type: int8}"
    train("Model.pretrained=hf", lora, "Data.Train.dataset.max_seq_len=16", "Engine.max_steps=1")
    assert tensors().keys() & {WORDS, HEAD, LAYER_WORDS} == {WORDS, HEAD}
    config = trained_config("hf", "Model.tokenizer=bytes", "Generation.weight_type=int8")
    packed = packed_weights(InferenceEngine(config, Layout()).model)
    assert LAYER_WORDS in [x.info.shard.name for x in packed]


def test_a_smaller_vocabulary_cuts_both_tables():
    peer = peer_of("gemma4_text", vocab_size=300, vocab_size_per_layer_input=300)
    train("Model={pretrained: hf, vocab_size: 257}", "Optimizer.lr.learning_rate=1e-12")
    fleetx.convert("out", "cut", "hf")
    assert_close(their_logits(loaded("cut"), TOKENS), their_logits(peer, TOKENS)[:, :257])


@pytest.mark.usefixtures("kernels")
def test_a_table_may_have_more_than_2_to_the_31_values():
    """Only the pages of its last rows are ever touched."""
    rows, width = 262144, 8960
    values, last = np.random.default_rng(0).integers(-127, 127, (64, width)), rows - 64
    values = np.where(np.arange(width) % 32, values, 127).astype(np.float32)  # exact in both types
    types = WeightTypes(PrecisionPolicy(weights="bfloat16"))
    with held_as(types):
        spec = TensorSpec("table", (rows, width), "vocabulary", 1.0, 0)
        table = VocabParallelEmbedding(spec, Layout())
    write_values(table.weight.detach(), values, last * width)
    np.testing.assert_array_equal(table(np.arange(last, rows)), values)
    (packed := frozen_weight("int8", rows, width, rounds_inputs=False)).write(values, last)
    np.testing.assert_array_equal(ops.embedding(packed, np.arange(last, rows)), values)


@pytest.mark.parametrize(
    ("options", "without", "changes"),
    [
        ({}, ["per_layer_config"], {"global_head_dim": 16, "num_global_key_value_heads": 1}),
        (
            {"per_layer_config": {2: {"num_key_value_heads": 1}, 4: {"num_key_value_heads": 1}}},
            [],
            {},
        ),
        ({}, [], {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING]}),
    ],
    ids=["two keys, of which one is ignored", "own heads without K = V", "a last window"],
)
def test_each_spelling_of_the_global_blocks_means_what_it_does_to_transformers(
    options, without, changes
):
    peer_of("gemma4_text", **options)
    edit_config(without=without, **changes)
    expected = their_logits(loaded("hf"), TOKENS)
    assert_close(our_logits("hf", TOKENS), expected)
    fleetx.convert("hf", "ours", "fleetx")
    Path("hf").rename("original")
    fleetx.convert("ours", "again", "hf")
    assert_close(their_logits(loaded("again"), TOKENS), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ({"vocab_size_per_layer_input": 100}, "is 100, but must be the vocab_size 262144"),
        ({"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        (A4B | {"top_k_experts": 129}, "top_k_experts is 129, above the 128 experts"),
        ({"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config may only give"),
        ({"per_layer_config": {"41": {"head_dim": 64}}}, "per_layer_config may only give"),
        ({"per_layer_config": [1]}, "per_layer_config should have an object"),
        ({"final_logit_softcapping": 0}, "final_logit_softcapping 0 is not supported"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        read_spec("config.json", {"model_type": "gemma4_text"} | published("E4B") | changes)


@pytest.mark.parametrize("listed", [[0], []])
def test_a_window_in_the_last_block_is_refused_since_transformers_would_drop_it(listed):
    with pytest.raises(InputError, match="the last block has no window, so the list must have 1"):
        small_config(f"Model={{architecture: gemma4_text, full_attention_layers: {listed}}}")
