"""Decoding with mixers that keep a state for each sequence, or read another block's keys."""

import math

import numpy as np
import pytest
import torch

import fleetx
from fleetx import ops
from fleetx.inference.cache import kept, paged
from fleetx.inference.draws import log_softmax
from tests.chats import FORGETS, assistant, prepare_chats, user
from tests.families import CONV, LINEAR, peer_of
from tests.helpers import TEXT, our_logits, trained_config
from tests.peers import their_logits
from tests.serving import serving

RECURRENT = ["qwen3_5 with uneven heads", "lfm2 with biases"]
QUICK = [*RECURRENT, "gemma4_text"]
OTHERS = ["qwen3_5_moe", "qwen3_next", "lfm2_moe", "gemma4_text with experts"]
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
# They repeat, continue and part from each other, before and after the places of snapshots.
PROMPTS = [TEXT[:length] for length in (90, 1, 70, 90, 5, 106)]
PROMPTS += ["other", TEXT[:60] + TEXT[:45], TEXT[:60] + "?"]
SLOW_TYPES = [pytest.param(name, marks=pytest.mark.slow) for name in ("bfloat16", "int4")]
ROOMY = {"max_position_embeddings": 128}


def load(*overrides, **options):
    return fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *overrides), **options)


def assert_scores(prompts, completions, logits_of):
    for prompt, found in zip(prompts, completions, strict=True):
        logits = np.asarray(logits_of([*prompt.encode(), *found.token_ids[:-1]]))
        pairs = zip(logits[len(prompt) - 1 :], found.token_ids, strict=True)
        expected = np.mean([log_softmax(row)[token] for row, token in pairs])
        assert found.score == pytest.approx(expected, abs=1e-4)


def uncached_logits(peer):
    @torch.no_grad()
    def logits_of(tokens):
        return peer(torch.tensor([tokens]), use_cache=False).logits[0]

    return logits_of


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", NAMES)
def test_greedy_and_beam_search_continue_as_transformers_does(name):
    peer, model = peer_of(name, **ROOMY), load(max_dec_len=6, batch_size=2)
    prompts = [TEXT[:50], "a", TEXT[:55]]
    for beams in (1, 3):
        options = {"num_beams": beams, "num_return_sequences": beams}
        strategy = "greedy_search" if beams == 1 else "beam_search"
        found = model.generate(prompts, decode_strategy=strategy, **options)
        expected = []
        for prompt in prompts:
            theirs = peer.generate(torch.tensor([[*prompt.encode()]]), max_new_tokens=6, **options)
            expected += theirs[:, len(prompt) :].tolist()
        assert [completion.token_ids for completion in found] == expected


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("name", RECURRENT)
def test_samples_that_join_branch_and_leave_have_the_scores_of_whole_passes(name):
    peer, prompts = peer_of(name, **ROOMY), [TEXT[:40], "a", TEXT[:20] + "?", TEXT[:41]]
    options = {"seed": 1, "num_return_sequences": 2, "max_dec_len": 5, "stop": [*"abcdefghijklm"]}
    found = load().generate(prompts, batch_size=3, **options)
    assert len({len(completion.token_ids) for completion in found}) > 1
    assert_scores(np.repeat(prompts, 2), found, uncached_logits(peer))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("weight_type", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_neither_company_nor_snapshots_nor_passes_change_a_bit(name, weight_type, monkeypatch):
    peer_of(name, **ROOMY)
    options = {"seed": 1, "max_dec_len": 12, "stop": [*"aeiou"], "num_return_sequences": 2}
    stored = f"Generation.weight_type={weight_type}"
    alone = load(stored, "Generation.cached_tokens=0").generate(PROMPTS, batch_size=1, **options)
    assert len({len(completion.token_ids) for completion in alone}) > 2
    monkeypatch.setattr(paged, "_PASS_TOKENS", 50)
    model = load(stored)
    for size in (3, 9):
        assert model.generate(PROMPTS, batch_size=size, **options) == alone
    assert model.engine.decoder.cache.kept.entries


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("weight_type", ["float32", "int8", *SLOW_TYPES])
@pytest.mark.parametrize("name", QUICK)
def test_beams_are_replayed_with_every_type_of_weights(name, weight_type, replays, logged):
    peer_of(name)
    stored = f"Generation.weight_type={weight_type}"
    found = load(stored).generate("To be", num_beams=3, min_dec_len=8, max_dec_len=8)
    assert len(replays) == 6  # the first token comes from the prefill, and one step is recorded
    assert "stock ops" not in logged.text
    assert_scores(["To be"], found, lambda tokens: our_logits("hf", tokens, stored))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("name", "kind"), [("qwen3_5", LINEAR), ("lfm2", CONV)])
def test_a_model_needs_no_attention(name, kind):
    peer, prompts = peer_of(name, layer_types=[kind] * 2, **ROOMY), [TEXT[:50], "a", TEXT[:55]]
    model = load(num_beams=2, max_dec_len=4, batch_size=2)
    assert_scores(prompts, model.generate(prompts), uncached_logits(peer))
    assert model.logprobs("To be")[0][1:] == pytest.approx(
        uncached_logits(peer)([*b"To b"]).log_softmax(1)[range(4), [*b"o be"]].tolist(), abs=1e-4
    )


@pytest.mark.usefixtures("kernels")
def test_a_next_turn_starts_from_a_snapshot_though_the_template_drops_the_opening(monkeypatch):
    prepare_chats("qwen3_5_text", FORGETS, max_position_embeddings=256)
    turns = [user("the cat sat on the mat " * 4), assistant("<think>\na</think>b"), user("bottles")]
    expected = fleetx.load_model("hf", cached_tokens=0, max_dec_len=1).chat(turns, seed=1)
    model, computed, op = fleetx.load_model("hf", max_dec_len=1), [], ops.carried_delta_rule
    monkeypatch.setattr(
        ops, "carried_delta_rule", lambda *a: computed.append(a[0].shape[1]) or op(*a)
    )
    first, second = model.chat(turns[:1]), model.chat(turns, seed=1)
    assert not second.prompt.startswith(first.prompt)
    assert second == expected
    before, after = map(len, model.engine.template.encode([first.prompt, second.prompt]))
    assert computed == [before, after - before + kept.MARGIN]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_nan_reaches_neither_its_neighbours_nor_the_next_users_of_its_slots(name):
    peer = peer_of(name, tie_word_embeddings=False, **ROOMY)
    peer.model.embed_tokens.weight.data[ord("~")] = math.nan
    peer.save_pretrained("hf")
    good, bad = [*TEXT[:36].encode()], [*f"{TEXT[:20]}~{TEXT[:20]}".encode()]

    def last_logits(prompts):
        steps.start(prompts, joins=False)
        steps.advance([*range(len(prompts))], [7] * len(prompts))
        return steps.logits().copy()

    steps = load().engine.decoder
    (expected,) = last_logits([good])
    steps.clear()
    spoilt, beside, _ = last_logits([bad, good, bad])
    (later,) = last_logits([good])
    assert np.isnan(spoilt).all()
    np.testing.assert_allclose([beside, later], [expected] * 2, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", QUICK)
def test_texts_of_different_lengths_are_scored_together(name):
    peer, texts = peer_of(name), ["To be, or not", "a cat"]
    for text, found in zip(texts, load().logprobs(texts), strict=True):
        log_probs = their_logits(peer, text.encode()).log_softmax(1)
        expected = log_probs[range(len(text) - 1), [*text[1:].encode()]].tolist()
        assert found[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_text"])
def test_the_server_answers_as_generate_does(name):
    peer_of(name, **ROOMY)
    options = {"model": "any", "max_tokens": 6, "temperature": 0}
    with serving("-c", "gpt_eval", "-o", "Model={pretrained: hf, tokenizer: bytes}") as client:
        replies = [client.completions.create(prompt=prompt, **options) for prompt in PROMPTS]
    expected = load("Generation.cached_tokens=0").generate(PROMPTS, max_dec_len=6, temperature=0)
    assert [x.choices[0].text for x in replies] == [x.text for x in expected]
