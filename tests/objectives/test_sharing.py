"""A shared prefix is computed once, and changes nothing but the speed."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import ops
from fleetx.config import load_config
from fleetx.data.finetuning.packing import Example, PackedBatch
from fleetx.data.finetuning.prefix_tree import LEAST_PREFIX, LEAST_SAVING, prefix_tree
from fleetx.engine import preflight
from fleetx.models.transformer import Transformer
from fleetx.objectives.sft import Sft
from fleetx.verification.comparison import record
from fleetx.verification.trial import shrunk
from tests.finetuning import QUANTIZE
from tests.helpers import column, relative_error, small_config, tensors, train
from tests.parallel.jobs import assert_same_run
from tests.sharing import CLASSIFY, DPO, SFT, UNSHARED, model_of, write_rows

PIECES = st.sampled_from([(1,) * LEAST_PREFIX, (1, 2), (257,), (2, 1, 1, 1, 1)])
SEQUENCES = st.lists(PIECES, min_size=1, max_size=4).map(lambda pieces: sum(pieces, ()))


@given(st.lists(SEQUENCES, min_size=1, max_size=7), st.sampled_from([None, 10]))
def test_the_tree_has_each_long_prefix_once(sequences, border):
    examples = [Example(np.array(x), np.array([0]), np.array([0])) for x in sequences]
    batch = PackedBatch.of({0: examples[:2], **({1: examples[2:]} if examples[2:] else {})}, 4, 1)
    # What tells a node: its side of the border, and its prefix of at least the least length.
    names = [
        (len(x) > (border or 99), place, x[: max(place + 1, LEAST_PREFIX)])
        + (() if len(x) >= LEAST_PREFIX else (number,))
        for number, x in enumerate(sequences)
        for place in range(len(x))
    ]
    tree, repeats = prefix_tree(batch, border), len(names) - len(set(names))
    assert (tree is None) == (repeats < LEAST_SAVING * len(names))
    if tree is None:
        return
    assert tree.repeats == repeats == len(names) - len(tree.sources)
    tree = tree.padded(4)
    paths = ops.Tree(tree.starts, tree.parents).paths(None)
    firsts = np.repeat(paths.starts[:-1], np.diff(paths.own_starts))
    for token, node in enumerate(tree.nodes):
        line = paths.tokens[firsts[node] : paths.own_places[node] + 1]
        expected = batch.tokens[token - batch.positions[token] : token + 1]
        assert batch.tokens[tree.sources[line]].tolist() == expected.tolist()
    assert (np.bincount(tree.parents + 1)[1:] != 1).all()  # a segment ends only where it forks


class ReadsHidden(Sft):
    """It changes its tokens, and reads the states of prompts too."""

    def prepare(self, batches):
        return [replace(x, tokens=x.tokens + (x.offsets == 9) * (x.samples == 1)) for x in batches]

    def loss(self, batch, hidden):
        assert (hidden.abs().sum(2) > 0).all()
        weights = paddle.to_tensor(np.float32(batch.positions + batch.tokens % 3))
        return fleetx.Losses((hidden[0, :, 0] * weights).square().sum(), len(batch.scored))


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass, and whether it trained."""
    passes, forward = [], Transformer.forward

    def counting(self, tokens, *others):
        passes.append((tokens.size, self.training))
        return forward(self, tokens, *others)

    monkeypatch.setattr(Transformer, "forward", counting)
    write_rows()
    return passes


def shared_and_not(computed, *keys):
    """For each pass of the two runs, the share of the tokens that the first computed."""
    record(small_config(*keys, out="shared"))
    shared, computed[:] = computed[:], []
    record(small_config(*keys, UNSHARED, out="whole"))
    assert_same_run("shared", "whole")
    return [(a / b, trains) for (a, trains), (b, _) in zip(shared, computed, strict=True)]


ROUNDED = [QUANTIZE, "Compress.Quantization.activation_bits=16"]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt_oss", [*DPO, "Model={lora: {rank: 3}, use_recompute: true}"]),
        ("deepseek_v3", [*SFT, "Engine.selection_bias_rate=0.01"]),
        ("phi3 with partial longrope", SFT),
        (
            "untied gpt2",
            [*CLASSIFY, "Model={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"],
        ),
        ("llama", [*SFT, *ROUNDED, f"Model.objective={__name__}.ReadsHidden"]),
        pytest.param("olmo3", [*SFT, "Data.Train.dataset.pack=true"], marks=pytest.mark.slow),
    ],
)
def test_sharing_gives_the_unshared_run(name, keys, computed):
    model_of(name)
    shares = shared_and_not(computed, *keys)
    for trains in (False, True):
        assert np.mean([share for share, own in shares if own == trains]) < 0.85
    found, expected = tensors("shared"), tensors("whole")
    for name in (name for name in expected if "_scale" in name):
        assert relative_error(found[name], expected[name]) < 1e-5, name
    if "max_expert_load" in Path("whole/metrics.jsonl").read_text():
        assert column("max_expert_load", "shared") == column("max_expert_load", "whole")


def test_with_dropout_only_passes_without_gradients_share(computed):
    model_of("llama")
    shares = shared_and_not(computed, *DPO, "Model.lora={rank: 3, dropout: 0.1}")
    assert all((share == 1) == trains for share, trains in shares)
    assert "not shared in training; without dropout" in Path("shared/train.log").read_text()
    assert "prefixes " not in Path("whole/train.log").read_text()


def test_the_speed_counts_all_tokens_and_the_flops_only_the_computed(computed):
    model_of("llama")
    shares = shared_and_not(computed, *SFT, "Global.micro_batch_size=8", "Engine.eval_iters=0")

    def per_step(name, out):
        return np.multiply(column(name, out), column("avg_batch_cost", out))

    tokens = per_step("tokens_per_s", "whole")
    assert per_step("tokens_per_s", "shared") == pytest.approx(tokens)
    shares = np.array([share for share, _ in shares])
    assert per_step("tflops", "shared") == pytest.approx(per_step("tflops", "whole") * shares)
    saved = 1 - np.average(shares, weights=tokens)  # the two steps take all rows
    assert re.search(f"prefixes +shared.* {saved:.0%} of", Path("shared/train.log").read_text())


def test_auto_takes_the_whole_batch_if_the_longest_samples_fit(computed, monkeypatch):
    model_of("llama")
    monkeypatch.setattr(preflight, "device_memory", lambda control: 2**29)
    keys = [*SFT, "Global.micro_batch_size=auto", "Engine={max_steps: 1, eval_iters: 0}"]
    keys += ["Model.max_position_embeddings=30000", "Data.Train.dataset.max_seq_len=30000"]
    train(*keys)
    assert len(computed) == 1
    train(*keys, f"Model.objective={__name__}.ReadsHidden", out="may generate")
    assert len(computed) > 2


def test_the_small_copy_of_verify_has_prefixes_to_share(computed):
    model_of("llama")
    config = load_config("sft", ["Model.pretrained=hf", "Global.micro_batch_size=1"])
    (folder := Path("copy")).mkdir()
    fleetx.train(Sft.small_copy(shrunk(config), folder.resolve()))
    assert re.search("prefixes +shared", Path("output/sft/train.log").read_text())
