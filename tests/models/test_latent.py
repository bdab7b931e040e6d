"""Latent attention: what it caches and keeps, and its decoding with every kind of weight."""

import numpy as np
import paddle
import pytest

import fleetx
from fleetx.config.precision import PrecisionPolicy
from fleetx.distributed.mesh import Layout
from fleetx.inference import decoder
from fleetx.inference.draws import log_softmax
from fleetx.inference.engine import InferenceEngine
from fleetx.inference.loading import decoding_view
from fleetx.models.setup import ModelSetup
from fleetx.nn.linear import Linear
from tests.families import peer_of
from tests.finetuning import QUANTIZE
from tests.helpers import (
    assert_same_bits,
    column,
    logits_of,
    our_logits,
    relative_error,
    small_config,
    tensors,
    train,
    trained_config,
)
from tests.peers import their_logits

LATENT = (
    "Model={architecture: deepseek_v3, q_lora_rank: 12, kv_lora_rank: 10, qk_nope_head_dim: 6, "
    "qk_rope_head_dim: 4, v_head_dim: 7, attention_bias: true, attention_probs_dropout_prob: 0.1, "
    "mlp_only_layers: [0, 1], dense_ffn_hidden_size: 40}"
)
PROMPT, REST = [*b"To be, or"], [*b" not"]


@pytest.fixture(params=["paged", "paged without kernels", "dense"])
def cache(request, monkeypatch):
    if request.param != "paged":
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    if request.param == "dense":  # a GPU's, whose stock ops run on a CPU too
        monkeypatch.setattr(decoder, "on_gpu", lambda: True)


def decoder_of(weights, *keys):
    config = trained_config(weights, "Model.tokenizer=bytes", *keys)
    return InferenceEngine(config, Layout()).decoder


def decoded(steps):
    """The logits after PROMPT and after each token of REST, beside a shorter sequence."""
    steps.start([[1, 2], PROMPT], False)
    rows = [steps.logits()[1]]
    for token in REST:
        steps.advance([0, 1], [3, token])
        rows.append(steps.logits()[1])
    return np.stack(rows)


def random_transformer(*keys):
    setup = ModelSetup(small_config(LATENT, "Model.vocab_size=257", *keys), None, None)
    model, random = setup.build(Layout()), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.set_value(random.normal(0, 0.3, parameter.shape).astype(np.float32))
    return model, setup


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v3 with plain queries", "gpt_oss"])
def test_decoding_has_the_logits_of_transformers(name):
    expected = their_logits(peer_of(name), PROMPT + REST)[len(PROMPT) - 1 :]
    np.testing.assert_allclose(decoded(decoder_of("hf")), expected, atol=1e-4)


@pytest.mark.usefixtures("cache")
def test_a_token_costs_only_its_latent_and_its_key_and_a_step_expands_nothing(monkeypatch):
    config = peer_of("deepseek_v3").config
    (steps := decoder_of("hf")).start([PROMPT], False)
    used, matmul = set(), Linear.matmul
    monkeypatch.setattr(Linear, "matmul", lambda x, *a: used.add(x.spec.name) or matmul(x, *a))
    steps.advance([0], [1])
    layers = {name.split(".")[-2] for name in used}
    assert "kv_a_proj" in layers and "kv_b_proj" not in layers

    class Search:
        prompt, width, reserved = PROMPT, 1, 1000 - len(PROMPT)

    each = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert steps.cache.most_bytes([Search]) == 1000 * 4 * each


def test_a_prompt_has_the_same_bits_however_much_of_it_was_cached():
    peer_of("deepseek_v3")
    steps = decoder_of("hf")
    steps.start([PROMPT + REST], False)
    alone = steps.logits()
    steps.clear()
    steps.start([PROMPT], False)
    steps.start([[5], PROMPT + REST], False)
    assert steps.logits()[1].tobytes() == alone[0].tobytes()


@pytest.mark.parametrize("weight_type", ["float32", "bfloat16", "int8"])
def test_decoding_is_replayed_and_agrees_with_a_whole_pass(weight_type, replays):
    peer_of("deepseek_v3", first_k_dense_replace=2, kv_lora_rank=40)
    key = f"Generation.weight_type={weight_type}"
    found = decoded(decoder_of("hf", key))
    assert len(replays) == len(REST) - 1
    assert relative_error(found, our_logits("hf", PROMPT + REST, key)[len(PROMPT) - 1 :]) < 1e-5


@pytest.mark.usefixtures("cache")
def test_decoding_during_training_uses_the_adapters():
    model, setup = random_transformer("Model.lora={rank: 3, targets: [qkv_proj]}")
    assert model.blocks.chunks[0][0].mixer.kv_b_proj.lora
    view = decoding_view(model, setup)
    with paddle.no_grad():
        expected = logits_of(view, view(np.array([PROMPT + REST]))[0])
    found = decoded(decoder.ModelDecoder(view, 257, PrecisionPolicy(), 0))
    assert relative_error(found, expected[len(PROMPT) - 1 :]) < 1e-5


def test_a_quantized_model_decodes_and_is_exported_as_it_was_trained():
    keys = LATENT, QUANTIZE, "Compress.Quantization={weight_bits: 4, activation_bits: 5}"
    train(*keys, "Engine.max_steps=2")
    fleetx.export(config := small_config(*keys, "Generation={num_beams: 2, max_dec_len: 5}"))
    for found in (*fleetx.generate(config, ["To be"]), *fleetx.infer(config, ["To be"])):
        logits = our_logits("out", [*b"To be", *found.token_ids[:-1]])[4:]
        scores = [log_softmax(row)[x] for row, x in zip(logits, found.token_ids, strict=True)]
        assert found.score == pytest.approx(np.mean(scores), rel=1e-5)


def test_recompute_changes_no_bit():
    train(LATENT, "Engine.max_steps=2")
    for part in ("core_attn", "full_attn"):
        keys = f"Model={{use_recompute: true, recompute_granularity: {part}}}"
        train(LATENT, keys, "Engine.max_steps=2", out=part)
        assert_same_bits(tensors(part), tensors())


@pytest.mark.usefixtures("bfloat16_on_any_cpu")
def test_bfloat16_trains_nearly_as_float32():
    losses = {}
    for out, is_mixed in (("exact", "false"), ("out", "true")):
        keys = f"Engine={{max_steps: 2, mix_precision: {{enable: {is_mixed}, dtype: bfloat16}}}}"
        train(LATENT, keys, out=out)
        losses[out] = column("loss", out) + column("grad_norm", out)
    assert losses["exact"] != losses["out"] == pytest.approx(losses["exact"], rel=2e-2)


@pytest.mark.usefixtures("kernels")
def test_the_spec_counts_what_backward_keeps():
    model, _ = random_transformer()
    mixer, kept = model.blocks.chunks[0][0].mixer, {}
    (x := paddle.ones([2, 5, 32])).stop_gradient = False

    def note(tensor):
        if tensor is not None and tensor.ndim > 2:  # else a weight
            kept[tensor.data_ptr()] = 4 * int(tensor.size)
        return tensor

    with paddle.autograd.saved_tensors_hooks(note, lambda tensor: tensor):
        mixer(x)
    counted, log_sums = mixer.spec.activations(4, False, False), 4 * mixer.spec.heads
    del kept[x.data_ptr()]  # which the block counts
    assert sum(kept.values()) == 2 * 5 * (counted.outside + counted.attention + log_sums)
