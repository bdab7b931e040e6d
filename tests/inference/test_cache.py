"""Each kind of cache against a pass over the whole sequence, for layers that have nothing alike."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fleetx
from fleetx.distributed.mesh import Layout
from fleetx.inference import decoder
from fleetx.inference.draws import log_softmax
from fleetx.inference.engine import InferenceEngine
from fleetx.spec import transformer
from fleetx.spec.rope import RopeSpec
from tests.families import peer_of
from tests.helpers import TEXT, our_logits, small_config, train, trained_config
from tests.peers import their_logits

MODEL = "Model={architecture: llama, num_layers: 3, initializer_range: 0.4}"
PROMPTS = ["a", "To be, ", "", "or", "not"]
SEARCHES = [
    "Generation={batch_size: 2, max_dec_len: 8, stop: [a, e, i, o, u, n, r, s, t, A, E, I, O, U]}",
    "Generation={batch_size: 2, max_dec_len: 6, num_beams: 3, num_return_sequences: 2}",
]
TRAINED = partial(our_logits, "out")
MIXERS = [
    {"heads": 4, "key_value_heads": 2, "head_size": 6, "window": 3, "rope": RopeSpec(6, 100.0)},
    {"heads": 3, "key_value_heads": 3, "head_size": 10, "window": None, "rope": None},
    {"heads": 2, "key_value_heads": 1, "head_size": 16, "window": 5, "rope": RopeSpec(16, 1e4)},
]


def assert_scores_of_whole_sequences(completions, logits_of=TRAINED):
    for found in completions:
        prompt = [*found.prompt.encode()] or [256]
        logits = np.asarray(logits_of([*prompt, *found.token_ids[:-1]]))[len(prompt) - 1 :]
        scores = [log_softmax(row)[x] for row, x in zip(logits, found.token_ids, strict=True)]
        assert found.score == pytest.approx(np.mean(scores), rel=1e-5)


@pytest.mark.parametrize("kind", ["paged", "dense", "graph"])
def test_layers_may_differ_in_heads_size_window_and_rope(kind, monkeypatch):
    def block_spec(spec, index):
        block = usual(spec, index)
        return replace(block, mixer=replace(block.mixer, **MIXERS[index]))

    usual = transformer.TransformerSpec.block_spec
    monkeypatch.setattr(transformer.TransformerSpec, "block_spec", block_spec)
    if kind == "dense":  # a GPU's, whose stock ops run on a CPU too
        monkeypatch.setattr(decoder, "on_gpu", lambda: True)
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    train(MODEL, "Engine.max_steps=1")
    if kind == "graph":
        fleetx.export(small_config(MODEL))
    for search in SEARCHES:
        command = fleetx.infer if kind == "graph" else fleetx.generate
        assert_scores_of_whole_sequences(command(small_config(MODEL, search), PROMPTS))


def test_an_export_that_lists_no_states_has_layers_that_are_alike():
    train(MODEL, "Engine.max_steps=1")
    path = fleetx.export(small_config(MODEL)) / "fleetx.json"
    description = json.loads(path.read_text())
    heads, _, size = description.pop("states")[0]
    del description["recurrent_states"], description["crc32"]
    sizes = {"layers": 3, "heads": heads, "head_size": size}
    path.write_text(json.dumps(description | sizes | {"version": 1}))
    assert_scores_of_whole_sequences(fleetx.infer(small_config(MODEL, SEARCHES[0]), PROMPTS))


@pytest.mark.parametrize("kind", ["dense", "graph"])
@pytest.mark.parametrize("name", ["qwen3_5 with uneven heads", "lfm2 with biases"])
def test_stock_ops_keep_the_state_of_sequences_that_join_and_branch(name, kind, monkeypatch):
    peer = peer_of(name, max_position_embeddings=160)
    monkeypatch.setattr(decoder, "on_gpu", lambda: True)
    monkeypatch.setenv("FLEETX_KERNELS", "off")
    keys = "Model.tokenizer=bytes", "Inference.model_dir=exported"
    if kind == "graph":
        fleetx.export(trained_config("hf", *keys))
    for search in SEARCHES:
        command = fleetx.infer if kind == "graph" else fleetx.generate
        found = command(trained_config("hf", *keys, search), ["a", TEXT[:140], "or", "not"])
        assert_scores_of_whole_sequences(found, partial(their_logits, peer))


def test_the_dense_cache_counts_a_recurrent_state_once_for_each_sequence(monkeypatch):
    peer_of("lfm2")
    monkeypatch.setattr(decoder, "on_gpu", lambda: True)
    steps = InferenceEngine(trained_config("hf", "Model.tokenizer=bytes"), Layout()).decoder
    steps.start([[1, 2, 3], [4]], joins=False)
    search = SimpleNamespace(prompt=[1, 2, 3], reserved=7, width=5)
    keys_and_values, history = 10 * 2 * 2 * 6, 2 * 24
    assert steps.cache.most_bytes([search]) == 5 * 4 * (keys_and_values + history)
