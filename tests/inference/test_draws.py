"""The three ways to draw tokens, against the formula and against the distribution."""

import math

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import ops
from fleetx.common.hashing import column_bits, mix
from fleetx.inference import fast_draws
from fleetx.inference.draws import Draw, candidates, gumbel
from fleetx.inference.draws import reference_draws as plain_draws
from fleetx.ops.runtime import native
from tests.helpers import TEXT, trained_config
from tests.inference.test_engine import poisoned_model
from tests.peers import random_model, their_logits


def keys(count):
    return mix(np.array([5], np.uint64), np.arange(count)).tolist()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def reference_draws(logits, draws, tokens=None):
    return plain_draws(logits, draws, tokens or logits.shape[1])


def kernel_draws(logits, draws, tokens=None):
    """The rows have padding, which would win if it were read."""
    padded, size = np.pad(logits, [(0, 0), (0, 3)], constant_values=1e4), logits.shape[1]
    return fast_draws._kernel_draws(paddle.to_tensor(padded), draws, tokens or size, size)


def stock_draws(logits, draws, tokens=None):
    return fast_draws._stock_draws(
        paddle.to_tensor(logits), draws, tokens or logits.shape[1]
    ).numpy()


def by_the_formula(logits, draw, size):
    row = logits[draw.row, :size]
    values = draw.adjusted(row) if draw.adjusted else row
    tokens, _ = candidates(values, draw)
    uniform = 1 - (column_bits(np.array([draw.key], np.uint64), tokens) + 0.5) / 2**32
    scores = values[tokens].astype(float) / draw.temperature - np.log(-np.log(uniform))
    token = values.argmax() if draw.is_greedy else tokens[scores.argmax()]
    exact = torch.tensor(logits[draw.row]).double()
    tempered = torch.distributions.Categorical(logits=exact / draw.temperature)
    return token, exact[:size].log_softmax(0)[token], tempered.logits[token], tempered.entropy()


def assert_as_the_formula(ways, logits, draws, tokens=None):
    expected = np.array([by_the_formula(logits, draw, tokens) for draw in draws], float)
    for way in ways:
        found = way(logits, draws, tokens)
        assert found[:, 0].tolist() == expected[:, 0].tolist(), way.__name__
        np.testing.assert_allclose(found[:, 1:], expected[:, 1:], 1e-6, 5e-6, err_msg=way.__name__)


def without_the_best(row):
    return np.where(np.arange(len(row)) == row.argmax(), np.float32(-99), row)


@pytest.mark.usefixtures("kernels")
@given(
    st.integers(1, 700),
    st.sampled_from([1.0, 0.3, 2.5]),
    st.sampled_from([0, 1, 5, 200, 2**70]),
    st.sampled_from([1.0, 0.9, 0.31, 1e-9]),
    st.sampled_from([None, without_the_best]),
)
def test_cuts_and_penalties_follow_the_formula(size, temperature, top_k, top_p, adjusted):
    logits = 2 * noise(3, size, seed=size)
    logits[1], logits[2, 1::3] = logits[1].round(), -math.inf  # ties, and tokens that are out
    draws = [
        Draw(number % 3, key, temperature, number < 3, top_k, top_p, adjusted)
        for number, key in enumerate(keys(12))
    ]
    assert_as_the_formula([reference_draws, kernel_draws], logits, draws)


@pytest.mark.usefixtures("kernels")
def test_a_large_vocabulary_follows_the_formula_with_any_number_of_threads():
    logits = noise(3, 50_001) * np.float32([[0.1], [3], [1]])
    logits[2, 7] = 20  # a float32 sum that starts here loses most other tokens
    draws = [Draw(n % 3, key, [1.0, 0.7][n % 2], n < 2) for n, key in enumerate(keys(12))]
    assert_as_the_formula([kernel_draws, reference_draws, stock_draws], logits, draws)
    found = set()
    for threads in (3, native.thread_count()):
        native.call("set_threads", threads)
        found.add(kernel_draws(logits, draws).tobytes())
    assert len(found) == 1


def test_stock_ops_give_the_noise_even_where_it_is_largest():
    key = np.array(keys(1), np.uint64)
    halves = (paddle.to_tensor([[x]]) for x in (int(key[0]) % 2**32, int(key[0]) >> 32))
    expected = gumbel(column_bits(key, np.arange(100_000)))
    found, may_win = fast_draws._gumbel(*halves, len(expected)).numpy()[0], expected > -1
    np.testing.assert_allclose(found[may_win], expected[may_win], atol=1e-5)


@pytest.mark.usefixtures("kernels")
def test_ids_that_the_tokenizer_lacks_count_as_in_training_but_are_never_drawn():
    (logits := noise(1, 40))[0, 35] = 6
    draws = [Draw(0, key, [1.0, 0.7][n % 2], n < 2) for n, key in enumerate(keys(12))]
    assert_as_the_formula([kernel_draws, reference_draws, stock_draws], logits, draws, 33)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("way", [reference_draws, kernel_draws, stock_draws])
def test_faulty_logits_and_extreme_temperatures(way):
    logits = noise(4, 300)
    logits[0, 299], logits[1, 5], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, -math.inf
    draws = [*(Draw(row, 1) for row in range(3)), Draw(3, 1, 1e-30), Draw(3, 1, 1e30)]
    found = way(logits, draws)
    assert np.isnan(found[:3, 1]).all() and np.isfinite(found[3:]).all()
    assert found[3, [0, 2, 3]] == pytest.approx([logits[3].argmax(), 0, 0])
    assert found[4, 2:] == pytest.approx([-math.log(299), math.log(299)])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rules", [{}, {"temperature": 1.7, "top_k": 90, "top_p": 0.8}])
def test_draws_pass_a_chi_square_test(rules):
    logits, count = noise(1, 200), 30_000
    tokens, weights = candidates(logits[0], Draw(0, 0, **rules))
    drawn = kernel_draws(logits, [Draw(0, key, **rules) for key in keys(count)])[:, 0]
    seen, expected = np.bincount(drawn.astype(int), minlength=200)[tokens], weights / weights.sum()
    assert seen.sum() == count
    statistic, freedom = (
        ((seen - count * expected) ** 2 / (count * expected)).sum(),
        len(tokens) - 1,
    )
    assert abs(statistic - freedom) < 3.5 * math.sqrt(2 * freedom)


@pytest.mark.usefixtures("kernels")
def test_noise_in_the_logits_changes_hardly_any_draw():
    logits, draws = 2 * noise(1, 49_152), [Draw(0, key) for key in keys(2000)]
    exact = kernel_draws(logits, draws)[:, 0]
    for size, most in ((1e-5, 0), (1e-3, 8)):
        changed = kernel_draws(logits + size * noise(1, 49_152, seed=1), draws)[:, 0] != exact
        assert changed.sum() <= most


def engine_of(*keys):
    return fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *keys)).engine


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("temperature", [0.6, 0])
def test_rollouts_have_the_tempered_distribution_before_cuts_and_penalties(temperature):
    peer = random_model()
    engine = engine_of(
        f"Generation={{temperature: {temperature}, top_k: 5, repetition_penalty: 1.4, "
        "num_return_sequences: 2, max_dec_len: 5}"
    )
    completer = engine.completer(["To be", "or"], engine._config.generation, 0)
    rollouts = list(completer.rollouts(engine.decoder, range(2)))
    assert len(rollouts) == 4
    for rollout in rollouts:
        prompt, ids = rollout.prompt.encode(), rollout.token_ids
        logits = their_logits(peer, [*prompt, *ids[:-1]])[len(prompt) - 1 :] / (temperature or 1)
        theirs = torch.distributions.Categorical(logits=logits)
        np.testing.assert_allclose(rollout.log_probs, theirs.log_prob(torch.tensor(ids)), atol=1e-4)
        np.testing.assert_allclose(rollout.entropies, theirs.entropy(), atol=1e-4)
        assert rollout.plain_text == bytes(x for x in ids if x < 256).decode(errors="replace")


@pytest.mark.usefixtures("kernels")
def test_samples_share_a_row_while_they_agree_and_no_bit_changes(monkeypatch):
    random_model()
    engine = engine_of(
        "Generation={top_k: 2, num_return_sequences: 8, batch_size: 2, stop: [a, e]}"
    )
    rows, advance = [], engine.decoder.advance
    monkeypatch.setattr(engine.decoder, "advance", lambda *a: rows.append(len(a[0])) or advance(*a))
    found = list(engine.generate(["To be", "or", "not"]))
    assert rows[0] <= 4 and rows[1] <= 8
    monkeypatch.setattr("fleetx.inference.batching._LEAST_TWINS", 99)
    assert list(engine.generate(["To be", "or", "not"])) == found


@pytest.mark.usefixtures("both_paths")
def test_one_prefill_computes_a_shared_beginning_once_and_keeps_a_nan_to_its_prompt(monkeypatch):
    poisoned_model(max_position_embeddings=256)
    decoder = engine_of("Generation.cached_tokens=0").decoder
    system, rows, attend = TEXT[:40], [], ops.cached_attention
    texts = [system + "~ab", system + "0123456789a", system + "0123456789b", system, "other"]
    prompts, alone = [list(text.encode()) for text in texts], []
    for prompt in prompts:
        decoder.start([prompt], joins=False)
        alone.append(decoder.logits()[0])
    monkeypatch.setattr(
        ops, "cached_attention", lambda *a: rows.append(a[0].shape[1]) or attend(*a)
    )
    decoder.start(prompts, joins=False)
    assert rows[0] == 43 + 11 + 1 + 1 + 5
    assert np.isfinite(decoder.logits()).all(1).tolist() == [False, True, True, True, True]
    np.testing.assert_allclose(decoder.logits(), alone, atol=0 if native.available() else 1e-4)
