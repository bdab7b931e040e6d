"""LongRoPE chooses its factors for each sequence, as transformers does for one that is alone."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import fleetx
from fleetx.data.evaluation_sets import Passage
from fleetx.data.finetuning.packing import Example, PackedBatch
from fleetx.distributed.mesh import Layout
from fleetx.inference import decoder
from fleetx.inference.engine import InferenceEngine
from fleetx.nn.context import context_of
from tests.families import peer_of
from tests.helpers import trained_config
from tests.models.test_families import assert_close, assert_same_gradients
from tests.peers import END, their_logits

BORDER, TEXT = 12, "To be, or not to be, that is"
LENGTHS = [BORDER, BORDER + 1, 3, 20]
SEQUENCES = [[*TEXT[:length].encode()] for length in LENGTHS]


@pytest.fixture
def peer():
    return peer_of("phi3 with partial longrope")


def config_of(*overrides):
    return trained_config("hf", "Model.tokenizer=bytes", *overrides)


def their_scores(peer, tokens):
    return their_logits(peer, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]


@pytest.mark.usefixtures("both_paths")
def test_whole_rows_packed_examples_and_padded_rows(peer):
    engine = InferenceEngine(config_of(), Layout())
    model, expected = engine.model, [their_logits(peer, tokens) for tokens in SEQUENCES]
    examples = [Example.predicting(np.array(x), np.array([0])) for x in SEQUENCES]
    batch = PackedBatch.of({0: examples[:2], 1: [*examples[2:], examples[0]]}, 32, 1)
    with paddle.no_grad():
        for tokens, logits in zip(SEQUENCES, expected, strict=True):
            assert_close(model.own_logits(model(np.array([tokens]))[0])[:, :257], logits)
        packed = model(batch.tokens[None], context_of(batch))[0, : sum(LENGTHS) + BORDER]
        assert_close(model.own_logits(packed)[:, :257], torch.cat([*expected, expected[0]]))
    texts = [[*tokens, END] for tokens in SEQUENCES]
    scores, _ = engine.token_scores([Passage(tokens, len(tokens) - 1) for tokens in texts])
    assert_close(scores, torch.cat([their_scores(peer, tokens) for tokens in texts]))


def test_each_masked_document_has_its_own_factors(peer):
    texts = (json.dumps({"text": TEXT[: 40 if n % 3 else 2]}) for n in range(40))
    Path("texts.jsonl").write_text("\n".join(texts))

    def one_by_one(tokens):
        rows = [row.tensor_split(torch.where(row[:-1] == END)[0] + 1) for row in tokens]
        assert {len(x) > BORDER for row in rows for x in row} == {False, True}
        return torch.stack([torch.cat([peer(x[None]).logits[0] for x in row]) for row in rows])

    dataset = "Data.Train.dataset={input_dir: texts.jsonl, mask_documents: true}"
    assert_same_gradients(peer, dataset, logits_of=one_by_one)


@pytest.mark.parametrize("kind", ["paged", "dense", "graph"])
def test_a_sequence_that_grows_past_the_border_continues_as_a_whole_pass(kind, peer, monkeypatch):
    """The prompts share their start, and cross alone, together, at once or never."""
    if kind == "dense":  # a GPU's, whose stock ops run on a CPU too
        monkeypatch.setattr(decoder, "on_gpu", lambda: True)
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    if kind == "graph":
        fleetx.export(config_of())
    prompts = [TEXT[:length] for length in (10, 14, BORDER, 2, 10, 11, 11)]
    for search in ("decode_strategy: greedy_search", "num_beams: 2, num_return_sequences: 2"):
        config = config_of(f"Generation={{batch_size: 3, max_dec_len: 5, {search}}}")
        for found in (fleetx.infer if kind == "graph" else fleetx.generate)(config, prompts):
            prompt, new = [*found.prompt.encode()], found.token_ids
            scores = [their_scores(peer, prompt + new[: n + 1])[-1] for n in range(len(new))]
            assert found.score == pytest.approx(np.mean(scores), abs=1e-5)
            if "greedy" in search:
                theirs = peer.generate(torch.tensor([prompt]), max_new_tokens=5)
                assert theirs[0].tolist() == prompt + new


@pytest.mark.usefixtures("kernels")
def test_a_replayed_pass_follows_the_sequences_that_now_have_its_rows(peer, replays):
    model = fleetx.load_model(config_of("Generation={max_dec_len: 4, top_k: 1}"))
    for length in (3, 14, 4, 10):
        (found,) = model.generate([TEXT[:length]])
        prompt, new = [*found.prompt.encode()], found.token_ids
        scores = [their_scores(peer, prompt + new[: n + 1])[-1] for n in range(len(new))]
        assert found.score == pytest.approx(np.mean(scores), abs=1e-5)
    assert len(replays) > 6
