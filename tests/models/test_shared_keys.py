"""Blocks that reuse earlier keys and values: their gradients, their cache, and pipeline borders."""

import json
import re
import shlex
from itertools import product
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.cli import main
from fleetx.cli.plan import describe_workload
from fleetx.config.parallel import Degrees
from fleetx.config.transformer import transformer_spec
from fleetx.distributed.mesh import Layout
from fleetx.inference.cache import paged
from fleetx.inference.engine import InferenceEngine
from fleetx.models.block import Block
from fleetx.models.transformer import Transformer
from fleetx.nn.blocks import LinkedBlock
from fleetx.nn.context import mixers_of
from fleetx.ops.runtime import replay
from fleetx.planner.candidates import Candidate, Candidates
from fleetx.planner.devices import GPUS
from fleetx.planner.memory import memory_of
from fleetx.planner.stages import Stages
from fleetx.spec import pipeline
from fleetx.verification.comparison import record
from fleetx.verification.trial import LEAST_EPSILON, Trial
from tests.families import peer_of
from tests.helpers import (
    SMALL,
    assert_same_bits,
    column,
    small_config,
    tensors,
    train,
    trained_config,
)
from tests.parallel.jobs import assert_same_run
from tests.peers import their_logits

# Blocks 4 and 5 reuse those of block 2, and block 6 those of block 3, in which K = V.
SHARING = [
    "Model={architecture: gemma4_text, num_layers: 7, num_kv_shared_layers: 3}",
    "Model={sliding_window: 5, full_attention_layers: [1, 3, 6], ffn_hidden_size: 24}",
    "Model={num_key_value_heads: 2, head_dim: 8, attention_bias: true, initializer_range: 0.02}",
    "Model={num_global_key_value_heads: 1, global_head_dim: 16, attention_k_eq_v: true}",
    f"Optimizer={{epsilon: {LEAST_EPSILON}, lr: {{learning_rate: 1e-3}}}}",
]
PARTS = ("full", "full_attn", "core_attn")
TWO_STAGES = "Distributed.pp_degree=2"


def spec_of(*overrides):
    return transformer_spec(small_config(*SHARING, "Model.vocab_size=257", *overrides))


def recomputing(part):
    return f"Model={{use_recompute: true, recompute_granularity: {part}}}"


def test_each_kind_of_recompute_gives_the_sources_their_gradients():
    keys = *SHARING, "Engine.max_steps=1", "Model.attention_probs_dropout_prob=0.2"
    record(small_config(*keys, out="plain"))
    for part in PARTS:
        # One source and one of its readers keep their activations.
        record(small_config(*keys, recomputing(part), "Model.no_recompute_layers=[3, 4]", out=part))
        assert_same_run(part, "plain")


@pytest.mark.parametrize("targets", ["qkv_proj", "out_proj"])
def test_adapters_learn_alike_whether_or_not_the_source_needs_a_gradient(targets):
    """The first block is a source. Nothing before its output projection has a gradient then."""
    sizes = "Model={num_layers: 4, num_kv_shared_layers: 2, full_attention_layers: [1, 3]}"
    train(*SHARING, sizes, "Engine.max_steps=1", out="base")
    keys = f"Model={{pretrained: base, lora: {{rank: 2, targets: {targets}}}}}", SHARING[-1]
    record(small_config(*keys, "Engine.max_steps=2", out="plain"))
    for part in PARTS[:2]:
        record(small_config(*keys, "Engine.max_steps=2", recomputing(part), out=part))
        assert_same_run(part, "plain")


@pytest.mark.usefixtures("kernels")
def test_training_is_replayed_with_the_same_bits(replays, monkeypatch):
    monkeypatch.setattr(replay, "WARM_UP_PASSES", 1)
    train(*SHARING, "Engine.max_steps=4")
    assert len(replays) == 2 * 2
    monkeypatch.setattr(replay, "MOST_PARAMETER_VALUES", 0)
    train(*SHARING, "Engine.max_steps=4", out="plain")
    assert column("loss") == column("loss", "plain")
    assert_same_bits(tensors(), tensors("plain"))


def test_the_cache_and_its_plan_count_only_the_blocks_with_keys_of_their_own():
    shapes = [mixer.state_shape for mixer in mixers_of(Transformer(spec_of(), Layout()))]
    assert shapes == [(2, 2, 8), (1, 2, 16)] * 2
    work = describe_workload(small_config(*SHARING), GPUS["A100"])
    assert Stages.of(work, Candidates.of([work.configured])).cached_bytes == [4 * 4 * 32]


@pytest.mark.usefixtures("both_paths")
def test_a_prefill_takes_only_the_last_tokens_through_the_blocks_that_reuse(monkeypatch):
    peer, prompts = peer_of("gemma4_text"), [list(b"To be, or not"), list(b"a"), list(b"That is")]
    config = trained_config("hf", "Model.tokenizer=bytes")
    decoder, tokens, forward = InferenceEngine(config, Layout()).decoder, set(), Block.forward

    def watched(block, x, *others, **named):
        tokens.add((block.adds_to_cache, x.shape[1]))
        return forward(block, x, *others, **named)

    monkeypatch.setattr(Block, "forward", watched)
    monkeypatch.setattr(paged, "_PASS_TOKENS", 7)  # no prompt ends in the first pass
    decoder.start(prompts, joins=False)
    assert tokens == {(True, 7), (False, 1)}
    for more in ([], [33]):
        if more:
            decoder.advance([0, 1, 2], more * 3)
        expected = np.array([their_logits(peer, prompt + more)[-1] for prompt in prompts])
        np.testing.assert_allclose(
            found := decoder.logits(), expected[:, : found.shape[1]], atol=1e-4
        )


def test_scores_that_nothing_divides_start_with_a_variance_near_one():
    train(*SHARING, "Engine.max_steps=1", "Optimizer.lr.learning_rate=1e-9")
    weights = tensors()
    for block, size in [(0, 8), (1, 16)]:
        q, k = (weights[f"gpt.decoder.layers.{block}.self_attn.{x}_norm.weight"] for x in "qk")
        assert len(q) == size and np.square(q * k).sum() == pytest.approx(1, rel=0.1)


class Scales(LinkedBlock):
    def __init__(self, index):
        super().__init__()
        self.reads = {"factor": "doubled" if index else "given"}
        self.writes = None if index else "doubled"

    def forward(self, x, context, factor):
        return (x * factor, 2 * factor) if self.writes else x * factor


@pytest.mark.parametrize("recompute", [None, "full"])
def test_blocks_carry_tensors_by_their_names(recompute):
    blocks = fleetx.nn.Blocks(3, Scales, Layout(recompute=recompute))
    x, factor = (paddle.full([1, 1, 1], value).requires_grad_() for value in (5.0, 3.0))
    (y := blocks(x, beside={"given": factor})).backward()  # 4 x factor^3
    assert (y.item(), x.grad.item(), factor.grad.item()) == (540, 108, 540)
    with pytest.raises(InputError, match="reads given, which nothing before it"):
        blocks(x)


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        (["Model.num_kv_shared_layers=6"], 1, "no block without a window .* block 1 could"),
        (["Model.num_kv_shared_layers=9"], 1, "no block with a window .* block 0 could"),
        (["Model.num_global_key_value_heads=3"], 1, "global_key_value_heads is 3, .* 1, 2 or 4"),
        (["Model.global_head_dim=7"], 1, "global_head_dim is 7, but rotary"),
        (["Model.head_dim=5"], 1, "Model.head_dim is 5, but rotary"),
        (
            [TWO_STAGES],
            2,
            "pp_degree is 2, which puts a border before block 4, but blocks 2 to 6 share keys and "
            r"values, .* is: -o Distributed.pp_layers='\[2,5\]'$",
        ),
        (["Distributed.pp_degree=4"], 4, "4 parts, but blocks 2 to 6 .* at most 3"),
        ([TWO_STAGES, "Distributed.pp_layers=[3, 4]"], 2, r"is \[3, 4\], which puts a border"),
        ([TWO_STAGES, "Distributed.pp_layers=[1, 5]"], 2, "lists 6 blocks, but the model has 7"),
        ([TWO_STAGES, "Distributed.pp_layers=[1, 1, 5]"], 2, "the pipeline has 2 chunks"),
        (["Distributed.pp_layers=[0, 7]"], 1, "pp_layers is .* each 1 or more, or auto"),
    ],
)
def test_what_cannot_work_is_refused(overrides, ranks, message):
    with pytest.raises(InputError, match=message):
        small_config(*SHARING, *overrides, ranks=ranks)


@given(
    st.sampled_from([1, 2, 3, 4, 6]),
    st.sampled_from([1, 2]),
    st.sampled_from(["", "auto", "[1, 6]", "[4, 3]", "[1, 1, 5]", "[9]"]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([2, 3, 4, 6]),
)
def test_the_offered_borders_work(stages, virtual, listed, reusing, ranks):
    overrides = [*SHARING, f"Distributed={{pp_degree: {stages}, pp_layers: {listed}}}"]
    overrides += [f"Model={{virtual_pp_degree: {virtual}, num_kv_shared_layers: {reusing}}}"]
    overrides += ["Global.global_batch_size=72"]
    try:
        config = small_config(*overrides, ranks=ranks)
    except InputError as error:
        nearest = re.search(r"The nearest layout for .* is: -o (.*)", str(error))[1]
        config = small_config(*overrides, *shlex.split(nearest), ranks=ranks)
    assert Degrees.of(config).ranks == ranks


@pytest.mark.parametrize("reusing", [0, 1, 2, 3])
def test_the_evenest_chunks_keep_each_reader_with_its_source(reusing):
    spec = spec_of(f"Model.num_kv_shared_layers={reusing}")
    sources = [spec.block_spec(index).mixer.source for index in range(7)]
    for chunks in range(1, 6):
        possible = []
        for sizes in (x for x in product(range(1, 8), repeat=chunks) if sum(x) == 7):
            chunk_of = np.repeat(range(chunks), sizes)
            works = all(x is None or chunk_of[x] == chunk_of[n] for n, x in enumerate(sources))
            assert pipeline.can_cut(spec, chunks, sizes) == works
            possible += [list(sizes)] * works
        assert bool(possible) == (chunks <= spec.last_border + 1)
        if possible:
            chosen = pipeline.chunk_sizes(spec, chunks)
            assert chosen in possible and max(chosen) == min(map(max, possible))


def test_plan_counts_the_stages_as_they_are_cut_and_lists_them(capsys):
    work = describe_workload(small_config(*SHARING), GPUS["A100"])
    stages = Stages.of(work, Candidates.of([Candidate(Degrees(pp=2), 0, False, 1, None)]))
    assert stages.total(1).tolist() == [2, 5]
    options = ["--devices", "4", "--device", "a100", "--json", "--top", "999"]
    assert main(["plan", "-c", str(SMALL), "-o", *SHARING, *options]) == 0
    by_stages = {item["pp"]: item for item in json.loads(capsys.readouterr().out)}
    assert by_stages.keys() == {1, 2}
    config = small_config(*SHARING, *by_stages[2]["overrides"], ranks=4)
    assert config.distributed.pp_layers == [2, 5]


def test_plan_counts_the_scores_of_one_block_of_queries_for_heads_of_512():
    def activations(size, length):
        keys = f"Model={{global_head_dim: {size}, max_position_embeddings: {length}}}"
        config = small_config(*SHARING, keys, f"Data.Train.dataset.max_seq_len={length}")
        work = describe_workload(config, GPUS["A100"])
        return memory_of(work, Candidates.of([work.configured])).activations.item()

    assert activations(512, 16384) == pytest.approx(4 * activations(512, 4096))
    one_block = 4 * 4 * 512 * 4096 * 4  # samples, heads, queries, keys, bytes
    more = activations(258, 4096) - activations(256, 4096)
    assert more == pytest.approx(4 * one_block, rel=0.05)


@pytest.mark.parametrize(("virtual", "listed"), [(1, "[4, 6, 10]"), (2, "auto")])
def test_the_small_copy_of_verify_shares_and_has_room_for_its_chunks(virtual, listed):
    blocks = "num_layers: 20, num_kv_shared_layers: 8, full_attention_layers: [5, 11, 19]"
    layout = f"Distributed={{pp_degree: 3, pp_layers: {listed}}}", "Global.global_batch_size=12"
    keys = f"Model={{{blocks}, virtual_pp_degree: {virtual}}}"
    trial = Trial(small_config(*SHARING, keys, *layout, ranks=3), Path(), 1)
    Path("small.yaml").write_text(trial.small.as_yaml())
    fleetx.load_config("small.yaml", ranks=Degrees.of(trial.small).ranks)
    mixers = [kind.block.mixer for kind in trial.spec.block_kinds]
    found = {(x.projection, x.is_source, bool(x.window)) for x in mixers}
    assert len(found) == 6 and trial.spec.num_layers < 12
