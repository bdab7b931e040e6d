"""The general router: its selection bias, shared experts, and the op that runs all experts."""

from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import fleetx
from fleetx import InputError, ops
from fleetx.distributed.mesh import Layout
from fleetx.models.description import describe_model
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops.experts import MlpWeights, grouped_mlp, reference_grouped_mlp
from fleetx.ops.runtime import bfloat16, native
from fleetx.spec.feed_forward import Clamp
from fleetx.verification.comparison import gradient_differences, record
from tests.families import peer_of
from tests.finetuning import INSTRUCT, prepare
from tests.helpers import assert_same_bits, column, relative_error, small_config, tensors, train
from tests.models.test_families import ONE_PLAIN_STEP, loaded
from tests.ops.test_model_ops import assert_matches_reference, differentiate, normal

ROUTER = "{num_experts: 8, top_k: 2, n_group: 4, topk_group: 2, num_shared_experts: 1}"
GLM = [
    "Model={architecture: glm4_moe, num_key_value_heads: 2, ffn_hidden_size: 16}",
    f"Model={{moe_configs: {ROUTER}, mlp_only_layers: [0], dense_ffn_hidden_size: 32}}",
]
PRETRAINED = ["Model.pretrained=hf", "Data.Train.dataset.max_seq_len=16"]
CLAMPED = ops.Activation("silu", True, Clamp(1.7, 0.8))


def biases(out="out"):
    found = {name: x for name, x in tensors(out).items() if name.endswith(".selection_bias")}
    assert found
    return found


@pytest.mark.usefixtures("kernels")
def test_the_clamped_glu():
    x, bias = normal(33, 2 * 19), normal(2 * 19)
    gate, up = np.split(x + bias, 2, 1)
    gate = np.minimum(gate, 0.8)
    found = ops.activate(paddle.to_tensor(x), paddle.to_tensor(bias), CLAMPED)
    assert relative_error(found, gate / (1 + np.exp(-1.7 * gate)) * (up.clip(-0.8, 0.8) + 1)) < 1e-6
    assert_matches_reference(lambda *both: ops.activate(*both, CLAMPED), x, bias)


def experts_case(kind, has_biases, function=grouped_mlp):
    """One expert is so large that the threads share it."""
    sizes = np.array([1, 90, 17, 3, 5, 8, 2, 7, 4, 6, 1, 5])
    ids, wide = np.random.default_rng(0).integers(-1, 40, sizes.sum()), 13 << kind.gated
    shapes = [(21, wide), (wide,), (13, 21), (21,)][:: 1 if has_biases else 2]

    def op(tokens, *weights):
        own = (weights[at : at + len(shapes)] for at in range(0, len(weights), len(shapes)))
        mlps = [MlpWeights(*x) if has_biases else MlpWeights(x[0], None, x[1], None) for x in own]
        return function(tokens, ids, sizes, mlps, kind)

    return op, [normal(40, 21), *(normal(*shape, scale=0.3) for _ in sizes for shape in shapes)]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize("kind", [ops.Activation("gelu"), ops.Activation("silu", True), CLAMPED])
def test_all_experts_as_one_op(kind, has_biases):
    op, arrays = experts_case(kind, has_biases)
    assert_matches_reference(op, *arrays)


@pytest.mark.usefixtures("bfloat16_on_any_cpu")
@pytest.mark.parametrize("rounds", [False, True])
def test_that_op_has_the_bits_of_single_mlps_with_any_number_of_threads(rounds):
    op, arrays = experts_case(CLAMPED, False)
    single = experts_case(CLAMPED, False, reference_grouped_mlp)[0]
    with bfloat16.switched(rounds):
        expected = differentiate(single, arrays, "float32")
        try:
            for threads in (1, 2, 3):
                native.call("set_threads", threads)
                assert all(map(np.array_equal, differentiate(op, arrays, "float32"), expected))
        finally:
            native.call("set_threads", native.thread_count())


@pytest.mark.usefixtures("both_paths")
def test_a_step_with_sigmoids_follows_the_formulas_of_the_bias_and_the_loss():
    peer = peer_of("glm4_moe with groups")
    keys = [*PRETRAINED, ONE_PLAIN_STEP, "Global.micro_batch_size=1"]
    train(*keys, "Engine={max_steps: 1, balance_loss_weight: 0.7, selection_bias_rate: 0.25}")
    fleetx.convert("out", "stepped", "hf")
    batch = Pretrain(small_config(*keys), Layout()).build_data("train").batch(range(4))
    routed = []
    for block in peer.model.layers:
        block.mlp.gate.register_forward_hook(lambda _, __, result: routed.append(result))
    logits = peer(torch.tensor(batch.tokens)).logits
    scores = torch.stack([x[0] for x in routed]).sigmoid().reshape(2, 4, 16, 8)
    chosen = torch.nn.functional.one_hot(torch.stack([x[2] for x in routed]), 8)
    chosen = chosen.sum(2).reshape(2, 4, 16, 8).float()
    shares = scores / scores.sum(3, keepdim=True)
    balance = (8 * (chosen.mean(2) / 3 * shares.mean(2)).sum(2)).mean()
    loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(batch.labels))
    (loss + 0.7 * balance).backward()

    assert column("balance_loss") == [pytest.approx(balance.item())]
    stepped = loaded("stepped").state_dict()
    for name, parameter in peer.named_parameters():
        assert relative_error((parameter - stepped[name]).detach(), parameter.grad) < 1e-4, name
    for number, loads in enumerate(chosen.sum((1, 2))):
        name = f"model.layers.{number}.mlp.gate.e_score_correction_bias"
        expected = peer.state_dict()[name] + 0.25 * (loads.mean() - loads).sign()
        assert torch.equal(stepped[name], expected)


def test_the_bias_ignores_padding_micro_batches_recompute_validation_and_samples():
    prepare()
    peer_of("glm4_moe with groups", folder="moe")
    keys = [*INSTRUCT, "Model.pretrained=moe", "Engine.selection_bias_rate=0.01"]
    keys += ["Engine={run_mode: step, max_steps: 3}"]
    train(*keys, out="whole")
    others = "Engine={eval_freq: 1, sample_prompts: a}", "Generation.max_dec_len=2"
    train(*keys, "Global.micro_batch_size=1", "Model.use_recompute=true", *others)
    assert len(column("loss", split="eval")) > 2
    assert_same_bits(biases(), biases("whole"))


def test_a_resumed_run_keeps_its_rate_and_has_the_same_bits():
    keys = [*GLM, "Engine.save_load={save_steps: 1, background: true}"]
    train(*keys, "Engine={max_steps: 4, selection_bias_rate: 0.02}", out="unbroken")
    continued = "Engine={max_steps: 4, save_load: {ckpt_dir: unbroken/checkpoints/step_00000003}}"
    train(*keys, continued)
    assert_same_bits(tensors(), tensors("unbroken"))
    assert all(abs(bias).max() >= 0.02 for bias in biases().values())


def test_verify_compares_the_bias():
    for out, rate in (("slow", 0.001), ("fast", 0.002)):
        record(small_config(*GLM, f"Engine={{max_steps: 2, selection_bias_rate: {rate}}}", out=out))
    differences = gradient_differences(Path("fast"), Path("slow"))
    assert [x.size for x in differences if "selection_bias" in x.name] == [0, pytest.approx(1)]


def test_a_skipped_step_leaves_the_bias(monkeypatch):
    train(*GLM, "Engine.max_steps=1")
    before, step = biases(), Pretrain.step
    assert all(set(abs(bias)) <= {0, np.float32(0.001)} and bias.any() for bias in before.values())
    monkeypatch.setattr(
        Pretrain, "step", lambda *given: fleetx.Losses(step(*given).total * np.nan, 1)
    )
    train(*GLM, "Engine.max_steps=2")
    assert column("found_inf") == [0, 1]
    assert_same_bits(biases(), before)


@pytest.mark.parametrize(
    ("keys", "rate", "weight"),
    [
        (GLM, 0.001, 0.01),
        ([*GLM, "Engine.selection_bias_rate=0"], 0, 0.01),
        ([*GLM, "Model.pretrained=hf"], 0, 0),
        (["Model.architecture=mixtral"], 0, 0.01),
    ],
)
def test_the_defaults_of_the_balance(keys, rate, weight):
    config = small_config(*keys)
    assert (config.selection_bias_rate, config.balance_loss_weight) == (rate, weight)


def test_a_rate_that_can_move_nothing_is_refused():
    rate = "Engine.selection_bias_rate=0.1"
    with pytest.raises(InputError, match="this model has no selection bias"):
        train("Model={architecture: mixtral, num_key_value_heads: 2}", rate)
    peer_of("glm4_moe")
    with pytest.raises(InputError, match="part of the frozen base"):
        train(*PRETRAINED, "Model.lora.rank=2", rate)


def test_shared_experts_get_lora_with_its_dropout():
    peer_of("qwen2_moe")
    keys = [*PRETRAINED, "Engine.max_steps=3", "Model.lora={rank: 2, targets: [linear1, linear2]}"]
    train(*keys, out="kept")
    train(*keys, "Model.lora.dropout=0.5", out="whole")
    train(*keys, "Model.lora.dropout=0.5", "Global.micro_batch_size=1")
    name = "gpt.decoder.layers.0.shared.linear2.lora_B"
    found, whole, kept = (tensors(out)[name] for out in ("out", "whole", "kept"))
    assert relative_error(found, whole) < 1e-3 < 0.1 < relative_error(found, kept)


@pytest.mark.parametrize("name", ["glm4_moe with groups", "qwen2_moe", "gpt_oss clamped early"])
def test_the_static_graph_continues_as_the_model_does(name):
    peer_of(name)
    keys = ["Model.pretrained=hf", "Generation={max_dec_len: 6, decode_strategy: greedy_search}"]
    config, prompts = small_config(*keys), ["ten green", "a"]
    fleetx.export(config)
    found = fleetx.infer(config, prompts)
    assert [x.token_ids for x in found] == [x.token_ids for x in fleetx.generate(config, prompts)]


def test_an_moe_family_may_have_only_dense_blocks(logged):
    train(*GLM, "Model.mlp_only_layers=[0, 1]", "Engine.max_steps=2")
    assert "none, since every block has an MLP" in logged.text
    assert not any("router" in name or "experts" in name for name in tensors())
    fleetx.convert("out", "hf", "hf")
    assert not hasattr(loaded("hf").model.layers[1].mlp, "experts")


@pytest.mark.parametrize(
    ("keys", "row", "text"),
    [
        (GLM, "experts", "8 per block, top 2, a shared MLP of 16, "),
        (GLM, "router", "sigmoid, selection bias, best 2 of 4 groups, normalized weights"),
        (GLM, "balance", "loss weight 0.01, selection bias rate 0.001"),
        ([*GLM, "Model.head_dim=8"], "architecture", "RoPE theta 10,000 on 4 channels"),
        (["Model.architecture=deepseek_v3"], "architecture", "latent attention of rank 512"),
        (["Model.architecture=gpt_oss"], "architecture", "128 in 1 of the blocks, attention sinks"),
    ],
)
def test_the_opening_table_tells_the_new_parts(keys, row, text):
    assert text in describe_model(small_config(*keys, "Model.vocab_size=300"), None)[row]
