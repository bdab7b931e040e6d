"""Models with recurrent mixers: where their state starts, and how their weights are treated."""

from itertools import pairwise

import numpy as np
import paddle
import pytest
import torch

import fleetx
from fleetx import InputError
from fleetx.data.finetuning.packing import Example, PackedBatch
from fleetx.data.pretraining.windows import TokenBatch
from fleetx.distributed.mesh import Layout
from fleetx.inference.engine import InferenceEngine
from fleetx.nn.sharing import ModelInput, tree_of
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.runtime.replay import WARM_UP_PASSES
from tests.families import peer_of
from tests.finetuning import QUANTIZE
from tests.helpers import (
    assert_same_bits,
    relative_error,
    small_config,
    tensors,
    train,
    trained_config,
)
from tests.models.test_families import ONE_PLAIN_STEP, loaded
from tests.optim.test_muon import newton_schulz
from tests.peers import their_logits

DELTA = (
    "Model={architecture: qwen3_5_text, head_dim: 8, linear_num_key_heads: 2, "
    "linear_num_value_heads: 4, linear_key_head_dim: 6, linear_value_head_dim: 10}"
)
CONVOLUTION = "Model={architecture: lfm2, conv_bias: true}"
MIXER = "gpt.decoder.layers.0.linear_attn"
# Shorter than a filter, and on both sides of the borders of chunks of 16, 32 and 64 tokens.
LENGTHS = [1, 2, 3, 15, 17, 32, 63, 64, 65, 131]


@pytest.fixture(params=["qwen3_5 with uneven heads", "lfm2 with biases"])
def models(request):
    peer = peer_of(request.param, max_position_embeddings=512)
    return InferenceEngine(trained_config("hf", "Model.tokenizer=bytes"), Layout()).model, peer


def random_tokens(length, seed):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


@paddle.no_grad()
def token_losses(model, batch, tree=None):
    own = ModelInput(batch, tree, Layout())
    hidden = own.of_each_token(model(own.tokens, own.context))
    return -model.log_probs(hidden, batch.labels).numpy().ravel()


def packed(sequences):
    return PackedBatch.of({0: [Example.answering(x[:1], x[1:]) for x in sequences]}, 1, 1)


def assert_each_as_alone(found, sequences, model, peer):
    borders = np.cumsum([0, *(len(x) - 1 for x in sequences)])
    for (start, stop), tokens in zip(pairwise(borders), sequences, strict=True):
        alone = token_losses(model, TokenBatch(np.array([tokens[:-1]]), np.array([tokens[1:]])))
        np.testing.assert_allclose(found[start:stop], alone, atol=1e-5, rtol=0)
        logits, labels = their_logits(peer, tokens[:-1]), torch.tensor(tokens[1:])
        theirs = torch.nn.functional.cross_entropy(logits, labels).item()
        assert found[start:stop].mean() == pytest.approx(theirs, abs=1e-5)


def test_packed_examples_get_the_losses_that_they_get_alone(models):
    model, peer = models
    sequences = [random_tokens(length + 1, length) for length in LENGTHS]
    for seed in range(2):
        order = [sequences[n] for n in np.random.default_rng(seed).permutation(len(sequences))]
        assert_each_as_alone(token_losses(model, packed(order)), order, model, peer)


def test_a_branch_continues_from_the_state_of_its_prefix(models):
    """Branches leave the trunk one token apart, at a chunk's border, and from another branch."""
    model, peer = models
    trunk = random_tokens(140, 0)
    sequences = [trunk[:at] + random_tokens(5, at) for at in (9, 10, 11, 63, 64, 65, 130)]
    sequences += [sequences[3][:-2] + random_tokens(70, 1), trunk[:40], random_tokens(20, 2)]
    tree = tree_of(batch := packed(sequences), model.spec)
    assert len(tree.sources) < len(batch.tokens) / 2
    assert_each_as_alone(token_losses(model, batch, tree), sequences, model, peer)


def test_masked_documents_start_anew_in_every_row(models):
    model, peer = models
    rows = [[64, 1, 2, 70], [137], [3, 63, 71]]
    sequences = [random_tokens(length + 1, length) for row in rows for length in row]
    flat = packed(sequences)
    parts = flat.tokens, flat.labels, flat.positions == 0
    batch = TokenBatch(*(x.reshape(len(rows), -1) for x in parts))
    assert_each_as_alone(token_losses(model, batch), sequences, model, peer)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("model", [DELTA, CONVOLUTION])
def test_neither_replay_nor_recompute_changes_a_bit(model, replays):
    train(model, steps := f"Engine.max_steps={WARM_UP_PASSES + 3}")
    assert replays
    for part in ("full", "full_attn", "core_attn"):
        recompute = f"Model={{use_recompute: true, recompute_granularity: {part}}}"
        train(model, steps, recompute, out=part)
        assert_same_bits(tensors(part), tensors())


def test_the_heads_start_with_long_and_short_memories():
    heads = "Model={linear_num_key_heads: 64, linear_num_value_heads: 128}"
    train(DELTA, heads, "Engine.max_steps=1", "Optimizer.lr.learning_rate=1e-9")
    rate, step = (tensors()[f"{MIXER}.{key}"] for key in ("A_log", "dt_bias"))
    tokens = 1 / (np.exp(rate) * np.logaddexp(0, step))  # after which a state has decayed to 1 / e
    short, usual, long = np.quantile(tokens, [0.1, 0.5, 0.9])
    assert 1 < short < 4 and 8 < usual < 25 and 50 < long < 200


def test_muon_takes_each_fused_matrix_alone_and_the_small_weights_do_not_decay():
    before = peer_of("qwen3_5 with uneven heads").state_dict()

    def step(out, *keys):
        train("Model.pretrained=hf", "Engine.max_steps=1", ONE_PLAIN_STEP, *keys, out=out)
        fleetx.convert(out, f"{out}_hf", "hf")
        after, mixer = loaded(f"{out}_hf").state_dict(), "model.layers.0.linear_attn."
        return {x.removeprefix(mixer): before[x] - after[x] for x in after if mixer in x}

    gradients = step("sgd")
    updates = step("muon", "Optimizer={name: Muon, weight_decay: 0.5, epsilon: 1e-3}")
    for name, gradient in gradients.items():
        expected = gradient / (gradient.abs() + 1e-3)  # Adam's first step
        if name in ("in_proj_qkv.weight", "in_proj_z.weight", "out_proj.weight"):
            parts = gradient.split([24, 24, 120]) if "qkv" in name else [gradient]
            expected = torch.cat([0.2 * max(x.shape) ** 0.5 * newton_schulz(x) for x in parts])
        if "proj" in name:
            expected += 0.5 * before[f"model.layers.0.linear_attn.{name}"]
        assert relative_error(updates[name], expected) < 1e-3, name


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("qwen3_5", {"linear_attn.qkvz_proj", "linear_attn.ba_proj", "linear_attn.out_proj"}),
        ("lfm2", {"short_conv.in_proj", "short_conv.out_proj"}),
    ],
)
def test_the_default_adapters_reach_every_projection(name, layers):
    peer_of(name)
    train("Model={pretrained: hf, lora: {rank: 2}}", "Engine.max_steps=1")
    moved = (x for x, values in tensors().items() if x.endswith("lora_B") and values.any())
    in_first = {x.partition(".0.")[2].removesuffix(".lora_B") for x in moved if ".0." in x}
    assert in_first == {*layers, "linear1", "linear2"}


@pytest.mark.parametrize(
    ("skipped", "expected"), [("linear1", {"qkvz_proj", "out_proj"}), ("qkv_proj", {"out_proj"})]
)
def test_quantization_aware_training_leaves_the_gates_in_float(skipped, expected):
    skips = f"Compress.Quantization.skip_tensor_map={{block_0: [{skipped}]}}"
    train(DELTA, QUANTIZE, skips, "Engine.max_steps=1")
    scales = (x for x in tensors() if x.startswith(MIXER) and x.endswith(".weight_scale"))
    assert {x.split(".")[-2] for x in scales} == expected


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [
        (["Model.linear_num_key_heads=3"], 1, "does not divide the 4 of linear_num_value_heads"),
        (["Model.linear_attention_layers=[2]"], 1, "names 2, but layers are 0 to 1"),
        (["Distributed.mp_degree=4"], 4, "the 2 key heads of linear attention; use 1 or 2"),
        (["Distributed.sep_degree=4"], 4, "does not divide the 2 key heads of linear attention"),
        (["Distributed={mp_degree: 2, sep_degree: 2}"], 4, "a rank's 1 of the 2 key heads.* -o "),
    ],
)
def test_what_cannot_be_divided_is_refused(keys, ranks, message):
    with pytest.raises(InputError, match=message):
        small_config(DELTA, *keys, ranks=ranks)


def test_the_table_names_each_kind_of_mixer():
    for keys, expected in [
        (DELTA, "3 x Gated DeltaNet (2 key heads of 6, 4 value heads of 10), 1 x attention"),
        (CONVOLUTION, "3 x convolution over 3 tokens, 1 x attention"),
    ]:
        module = Pretrain(small_config(keys, "Model.num_layers=4"), Layout())
        assert module.describe()["mixers"] == expected
