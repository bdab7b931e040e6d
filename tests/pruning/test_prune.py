"""`prune` against transformers: planted dead parts, PyTorch's hooks, and every family."""

import json
import weakref
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.checkpoint.pretrained import open_pretrained
from fleetx.checkpoint.pruned import Ranking, pruned
from fleetx.cli import main
from fleetx.distributed.control.plane import ControlPlane
from fleetx.distributed.parameters.shard import Shard
from fleetx.pruning import driver
from fleetx.pruning.sizes import _best_match
from fleetx.spec.pruning import narrowed
from tests import tokenizer_kinds as kinds
from tests.chats import CHATS, prepare_chats
from tests.families import CONV, DISTINCT, FULL, MODELS, SLIDING, peer_of
from tests.finetuning import write_lines
from tests.helpers import TEXT, relative_error, train
from tests.peers import GRANITE, random_model, their_logits

ROWS = [line[:24] for line in TEXT.splitlines()[3:9]]  # too few for any to be held out
TOKENS = list(b"To be, or not to be")
BYTES = {"Model": {"pretrained": "hf", "tokenizer": "bytes"}}


@pytest.fixture(autouse=True)
def texts():
    write_lines("rows.jsonl", [{"text": row} for row in ROWS])


def prune(**sizes):
    """The figures, and what transformers makes of the result."""
    figures = fleetx.prune(BYTES, "small", "rows.jsonl", **sizes)
    load = transformers.AutoModelForCausalLM.from_pretrained
    small, report = load("small", output_loading_info=True)
    assert not any(report.values())
    return figures, small.eval()


def their_loss(model):
    losses = []
    for ids in (list(row.encode()) for row in ROWS):
        log_probs = their_logits(model, ids[:-1]).log_softmax(-1)
        losses += [-float(row[label]) for row, label in zip(log_probs, ids[1:], strict=True)]
    return np.mean(losses)


def assert_same_logits(peer, **sizes):
    peer.save_pretrained("hf")
    figures, small = prune(**sizes)
    assert relative_error(their_logits(small, TOKENS), their_logits(peer, TOKENS)) < 1e-4
    assert figures["after"]["loss"] == pytest.approx(figures["before"]["loss"], rel=1e-4)
    removed = figures["before"]["weights"] - figures["after"]["weights"]
    assert peer.num_parameters() - small.num_parameters() == removed > 0
    return small


@torch.no_grad()
def silence(layer, inputs=slice(None)):
    layer.weight[:, inputs] = 0


@pytest.mark.parametrize("name", ["biases", "phi3", "gemma3_text scaled"])
def test_dead_channels_go(name):
    peer = peer_of(name)
    for number, block in enumerate(peer.model.layers):
        silence(block.mlp.down_proj, slice(number, None, 4))
    assert_same_logits(peer, ffn_hidden_size=30)


@pytest.mark.parametrize("name", ["biases", "qwen2", "qwen3", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_dead_groups_of_heads_go(name):
    peer = peer_of(name)
    for number, block in enumerate(x for x in peer.model.layers if hasattr(x, "self_attn")):
        half = block.self_attn.o_proj.in_features // 2
        silence(block.self_attn.o_proj, slice(half * (number % 2), half * (number % 2 + 1)))
    assert_same_logits(peer, num_key_value_heads=peer.config.num_key_value_heads // 2)


def test_blocks_that_share_keys_keep_the_same_heads():
    peer = peer_of("gemma4_text")
    for number, block in enumerate(peer.model.layers):
        half = block.self_attn.o_proj.in_features // 2
        # Block 1 has no preference of its own, and block 3 reuses its keys and values.
        silence(block.self_attn.o_proj, slice(None if number == 1 else half))
    assert_same_logits(peer, num_key_value_heads=1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("granite", GRANITE | {"tie_word_embeddings": True}),
        ("gemma3_text", {"layer_types": [SLIDING, FULL]}),  # its embedding has a multiplier
        ("olmo2", {"head_dim": 6}),
    ],
)
def test_channels_of_the_stream_that_nothing_writes_go(kind, options):
    peer, dead = random_model(kind, rms_norm_eps=1e-12, **options), slice(1, None, 3)
    with torch.no_grad():
        silence(peer.model.embed_tokens, dead)
        for block in peer.model.layers:
            for layer in (block.self_attn.o_proj, block.mlp.down_proj):
                for parameter in layer.parameters():
                    parameter[dead] = 0
    if kind == "olmo2":  # llama.cpp runs the original, but no other head size than width / heads
        with pytest.raises(InputError, match="nearest is --num-key-value-heads 1 --hidden-size 12"):
            prune(hidden_size=16)
    else:
        assert assert_same_logits(peer, hidden_size=16).config.hidden_size == 16


@pytest.mark.parametrize(
    ("kind", "options", "dead"),
    [
        ("llama", {"num_hidden_layers": 4}, [0, 2]),
        ("smollm3", {"num_hidden_layers": 6}, [4]),
        ("qwen3_5_text", {"num_hidden_layers": 6}, [1, 2]),
        ("lfm2", {"num_hidden_layers": 4, "layer_types": [CONV, FULL] * 2}, [1]),
    ],
)
def test_blocks_that_change_nothing_go(kind, options, dead):
    peer = random_model(kind, **options)
    for number in dead:
        for name, layer in peer.model.layers[number].named_modules():
            if name.endswith(("o_proj", "out_proj", "down_proj", "w2")):
                silence(layer)
    assert_same_logits(peer, num_layers=options["num_hidden_layers"] - len(dead))


def test_a_block_stays_if_llama_cpp_needs_its_place_in_the_order():
    peer = random_model("smollm3", num_hidden_layers=5)
    for layer in (peer.model.layers[1].self_attn.o_proj, peer.model.layers[1].mlp.down_proj):
        silence(layer)
    peer.save_pretrained("hf")
    _, small = prune(num_layers=4)
    assert small.config.no_rope_layers == [1, 1, 1, 0]
    assert not small.model.layers[1].mlp.down_proj.weight.any()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.booleans()), min_size=1, max_size=7))
def test_the_best_blocks_of_an_order_are_those_that_a_search_finds(blocks):
    kinds, scores, _ = (np.array(x) for x in zip(*blocks, strict=True))
    order = [kind for kind, _, stays in blocks if stays]
    choices = map(list, combinations(range(len(blocks)), len(order)))
    best = max(scores[x].sum() for x in choices if kinds[x].tolist() == order)
    found = _best_match(kinds.tolist(), order, scores)
    assert (kinds[found].tolist(), scores[found].sum()) == (order, best)


def test_what_stays_is_what_pytorchs_hooks_find_important():
    peer = random_model(
        "llama",
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=4,
        mlp_bias=True,
    )
    seen, blocks = {}, peer.model.layers
    for module in peer.modules():
        module.register_forward_hook(lambda m, x, y: seen.setdefault(m, []).append((x, y)))
    for row in ROWS:
        their_logits(peer, row.encode()[:-1])

    def inputs(module):
        return torch.cat([x[0][0] for x, _ in seen[module]])

    def outputs(module):
        return torch.cat([y[0] for _, y in seen[module]])

    def best(scores, count):
        return scores.topk(count).indices.sort().values

    def energy(layer):
        return inputs(layer).square().sum(0) * layer.weight.square().sum(0)

    norms = [x for x in peer.modules() if "Norm" in type(x).__name__]
    width = best(sum(x / x.sum() for x in (outputs(norm).norm(dim=0) for norm in norms)), 16)
    changes = [1 - torch.cosine_similarity(inputs(x), outputs(x)).mean() for x in blocks]
    _, small = prune(ffn_hidden_size=25, num_key_value_heads=2, hidden_size=16, num_layers=3)
    assert torch.equal(small.model.embed_tokens.weight, peer.model.embed_tokens.weight[:, width])
    for number, new in zip(best(torch.stack(changes), 3), small.model.layers, strict=True):
        old = blocks[number]
        channels = best(energy(old.mlp.down_proj), 25)
        assert torch.equal(new.mlp.gate_proj.weight, old.mlp.gate_proj.weight[channels][:, width])
        assert torch.equal(new.mlp.up_proj.bias, old.mlp.up_proj.bias[channels])
        groups = best(energy(old.self_attn.o_proj).reshape(4, -1).sum(1), 2)
        keys = old.self_attn.k_proj.weight.reshape(4, 4, -1)[groups].flatten(0, 1)
        assert torch.equal(new.self_attn.k_proj.weight, keys[:, width])
        shares = (outputs(old.input_layernorm) / old.input_layernorm.weight).square()
        weight = (
            old.input_layernorm.weight[width] * (shares[:, width].mean() / shares.mean()).sqrt()
        )
        assert torch.allclose(new.input_layernorm.weight, weight, rtol=1e-4)


def test_a_norm_across_heads_keeps_the_size_of_its_results():
    peer = random_model("olmo2", num_hidden_layers=1, head_dim=8)
    with torch.no_grad():
        attention = peer.model.layers[0].self_attn
        attention.q_proj.weight[:16] = attention.k_proj.weight[:8] = 0
        silence(attention.o_proj, slice(16))
    assert_same_logits(peer, num_key_value_heads=1)


def sizes_for(name, spec):
    """As many as the family allows."""
    if name == "gemma4_text with experts":
        return {"num_layers": 3}
    sizes = {"hidden_size": spec.hidden_size // 2} | ({} if spec.moe else {"ffn_hidden_size": 17})
    if spec.key_value_heads > 1 and not spec.num_global_key_value_heads:
        sizes["num_key_value_heads"] = spec.key_value_heads // 2
    return sizes | ({"num_layers": spec.num_layers - 1} if spec.num_layers > 2 else {})


@pytest.mark.parametrize(
    "name",
    [
        x if x in (*DISTINCT, "untied gpt2") else pytest.param(x, marks=pytest.mark.slow)
        for x in MODELS
    ],
)
def test_transformers_loads_each_family_with_the_loss_that_is_printed(name):
    deeper = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
    peer = peer_of(name, **deeper if name == "gemma4_text with experts" else {})
    sizes = sizes_for(name, open_pretrained("hf", ControlPlane()).spec)
    figures, small = prune(**sizes)
    assert figures["after"].items() >= sizes.items()
    assert figures["before"]["loss"] == pytest.approx(their_loss(peer), rel=1e-4)
    assert figures["after"]["loss"] == pytest.approx(their_loss(small), rel=1e-4)
    assert type(small) is type(peer)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("llama", {}, "nothing to prune; ask for less than the model's --ffn-hidden-size 40, "),
        ("llama", {"num_layers": 3}, "--num-layers 3 is above the 2 of hf"),
        ("llama", {"num_layers": 0.5}, "num_layers is 0.5, but should be a whole number"),
        ("llama", {"hidden_size": 19}, "its width of 19; the nearest is --hidden-size 20$"),
        ("exact gelu", {"hidden_size": 17}, "nearest is --num-key-value-heads 3 --hidden-size 18$"),
        ("phi3", {"num_key_value_heads": 1}, "llama.cpp's phi3.* 1 --hidden-size 12$"),
        ("mixtral", {"ffn_hidden_size": 8}, "the experts of Mixtral cannot be pruned"),
        ("gemma4_text with experts", {"hidden_size": 16}, "router of Gemma 4 depends on the width"),
        ("gemma4_unified_text", {"num_key_value_heads": 1}, "keep 1/2 of their key heads"),
        ("gemma4_text", {"num_layers": 1}, "cannot have --num-layers 1: .*is --num-layers 3$"),
    ],
)
def test_a_size_that_cannot_be_is_refused_before_the_model_is_loaded(
    name, sizes, message, monkeypatch
):
    peer_of(name)
    monkeypatch.delattr("fleetx.pruning.driver.load_transformer")
    with pytest.raises(InputError, match=message):
        prune(**sizes)
    assert not Path("small").exists()


def test_any_slice_is_that_of_the_whole_tensor_and_reads_no_more_than_its_span():
    random_model("llama")
    model, chance = open_pretrained("hf", ControlPlane()), np.random.default_rng(0)
    scores = {"width": chance.random(24), "mlp": chance.random(40), "mixer": chance.random(2)}
    small = pruned(model, narrowed(model.spec, 30, 1, 16), Ranking(lambda axis, _: scores[axis]))
    for name, shape in small.weights.shapes.items():
        whole = small.weights.read(shard := Shard.whole(name, shape))
        for axis, length in enumerate(shape):
            shard = shard.narrow(axis, chance.integers(length), 3)
        assert np.array_equal(small.weights.read(shard), whole[shard.slices])


def test_the_command_prunes_on_chats_and_scores_the_answers_that_it_did_not_rank_on(capsys, logged):
    prepare_chats(hidden_size=32, intermediate_size=64).bfloat16().save_pretrained("hf")
    assert main(["prune", "hf", "small", "--data", "chats.jsonl", "--ffn-hidden-size", "40"]) == 0
    assert "ranking on 18 samples" in logged.text and "the loss is that of 2 more" in logged.text
    assert "to avoid that, use --ffn-hidden-size 32" in logged.text
    *lines, advice = capsys.readouterr().out.splitlines()
    assert "-c distill_full" in advice
    rows = {x[:25].strip(): x[25:].split() for x in lines}
    assert rows["ffn_hidden_size"] == ["64", "40", "-37.5%"]
    assert rows["cached values per token"] == ["64", "64"]
    removed = 2 * 3 * 32 * 24
    for name, factor in (("weights", 1), ("FLOPs per decoded token", 2)):
        before, after = (int(x.replace(",", "")) for x in rows[name][:2])
        assert before - after == factor * removed
    assert json.loads(Path("small/config.json").read_text())["torch_dtype"] == "bfloat16"
    assert transformers.AutoTokenizer.from_pretrained("small").chat_template

    write_lines("few.jsonl", CHATS[:5])
    figures = fleetx.prune("hf", "again", "few.jsonl", num_layers=1)
    for when, model in (("before", "hf"), ("after", "again")):
        expected = fleetx.evaluate(model, "few.jsonl")["loss"]
        assert figures[when]["loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(InputError, match="again exists"):
        fleetx.prune("hf", "again", "few.jsonl", num_layers=1)
    with pytest.raises(InputError, match="takes texts or chats"):
        fleetx.prune("hf", "third", "pairs.jsonl", num_layers=1)


def test_a_folder_gives_its_training_text_in_windows(logged):
    random_model("llama")
    Path("data").mkdir()
    Path("data/train.txt").write_text(TEXT)
    Path("data/test.txt").write_bytes(b"\0" * 100)
    flags = "--data data --num-layers 1 --samples 20 --max-seq-len 8 -o Model.tokenizer=bytes"
    assert main(["prune", "hf", "small", *flags.split()]) == 0
    assert "ranking on 20 samples" in logged.text and "that of 2 more" in logged.text


@pytest.mark.parametrize("source", ["q4_0", "int8"])
def test_quantized_files_and_lora_runs_are_sources(source):
    kinds.model_with(kinds.byte_level(), "llama", hidden_size=32, intermediate_size=64)
    if source == "q4_0":
        fleetx.convert("hf", model := "model.gguf", "gguf", dtype=source)
    else:
        keys = f"{{pretrained: hf, tokenizer: hf, lora: {{rank: 2, base_type: {source}}}}}"
        train(f"Model={keys}", "Engine.max_steps=2", out=(model := "run"))
    fleetx.prune(model, "small", "rows.jsonl", num_layers=1)
    fleetx.convert(model, "whole", "hf")
    whole, small = map(transformers.AutoModelForCausalLM.from_pretrained, ["whole", "small"])
    kept = small.model.layers[0].mlp.up_proj.weight
    assert any(torch.equal(kept, block.mlp.up_proj.weight) for block in whole.model.layers)


def test_the_benchmark_scores_each_ranking(capsys):
    from benchmarks import pruning

    kinds.model_with(kinds.byte_level(), "llama")
    Path("text.txt").write_text(TEXT)
    sizes = "--ffn-hidden-size 32 --samples 4 --characters 200 --window 16"
    pruning.main(["text.txt", "text.txt", "--model", "hf", *sizes.split()])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len({float(row.split("|")[2]) for row in rows}) == 5


def test_the_original_is_freed_before_the_smaller_model_is_loaded(monkeypatch):
    random_model("llama")
    load, loaded = driver.load_transformer, []

    def load_alone(*arguments):
        assert not any(block() for block in loaded)
        model = load(*arguments)
        loaded.append(weakref.ref(model.blocks.chunks[0][0]))
        return model

    monkeypatch.setattr(driver, "load_transformer", load_alone)
    prune(ffn_hidden_size=8, num_key_value_heads=1, hidden_size=12, num_layers=1)
    assert len(loaded) == 2
