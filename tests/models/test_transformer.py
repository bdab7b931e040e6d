"""The model against transformers, and against itself under every option."""

import numpy as np
import paddle
import pytest
import torch
import transformers

from fleetx.distributed.mesh import Layout
from fleetx.distributed.parameters.weights import read_values
from fleetx.distributed.startup import start
from fleetx.engine.train_step import TrainStep
from fleetx.nn.context import Context
from fleetx.objectives.pretrain import Pretrain
from tests.helpers import assert_same_bits, column, relative_error, small_config, tensors, train

# One step of this leaves the gradient in the optimizer's state.
KEEP_GRADIENT = ["Optimizer={name: SGD, momentum: 0.5, grad_clip: }", "Engine.max_steps=1"]
HEAVY_DROPOUT = "Model={hidden_dropout_prob: 0.5, attention_probs_dropout_prob: 0.5}"


def build(*overrides):
    config = small_config(*overrides)
    module = Pretrain(config, start(config))
    train_step = TrainStep(module)
    train_step.initialize()
    return module, train_step


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("fused", [True, False])
def test_training_matches_transformers(fused):
    torch.manual_seed(0)
    shape = {"n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3, "n_inner": 40}
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=257, **shape)).eval()
    for parameter in peer.parameters():  # so that biases and norms matter
        parameter.data += 0.2 * torch.randn_like(parameter)
    peer.save_pretrained("hf")
    overrides = [
        "Model={pretrained: hf, hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}",
        f"Model.fuse_attn_qkv={fused}",
        "Global.micro_batch_size=2",
        "Optimizer.epsilon=1e-5",
    ]
    train(*overrides)

    data = Pretrain(small_config(*overrides), Layout()).build_data("train")
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in peer.parameters()]
    optimizer = torch.optim.AdamW(groups, 3e-3, (0.9, 0.95), 1e-5)
    for step, (loss, norm) in enumerate(zip(column("loss"), column("grad_norm"), strict=True)):
        batch = data.batch(range(4 * step, 4 * step + 4))
        tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
        theirs = torch.nn.functional.cross_entropy(peer(tokens).logits.mT, labels)
        theirs.backward()
        assert loss == pytest.approx(theirs.item(), abs=1e-5)
        their_norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.5)
        assert norm == pytest.approx(their_norm.item(), 1e-4)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("granularity", ["full", "full_attn", "core_attn"])
def test_recompute_gives_the_same_bits_under_dropout(granularity):
    common = [*KEEP_GRADIENT, HEAVY_DROPOUT, "Global.micro_batch_size=2"]
    train(*common, out="kept")
    train(*common, f"Model={{use_recompute: true, recompute_granularity: {granularity}}}")
    assert_same_bits(tensors(), tensors("kept"))


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [("full", (3, 3, 3)), ("full_attn", (3, 3, 2)), ("core_attn", (3, 2, 2))],
)
def test_recompute_repeats_just_its_part_of_the_chosen_layers(granularity, expected, monkeypatch):
    options = f"use_recompute: true, recompute_granularity: {granularity}, no_recompute_layers: [0]"
    module, _ = build(f"Model={{{options}}}")
    calls = []

    mix = Context.mix
    monkeypatch.setattr(Context, "mix", lambda *given: calls.append("core") or mix(*given))
    for block in module.model.blocks.chunks[0]:
        block.mixer.out_proj.register_forward_pre_hook(lambda *_: calls.append("projection"))
        block.mlp.up.register_forward_pre_hook(lambda *_: calls.append("mlp"))
    module.step(module.build_data("train").batch(range(2))).total.backward()
    assert tuple(map(calls.count, ("core", "projection", "mlp"))) == expected


@pytest.mark.parametrize(
    "option",
    [
        "Model.fuse_attn_qkv=false",
        "Model.vocab_size_divisible_unit=1",
        "Global.micro_batch_size=1",
        "references",
    ],
)
def test_how_the_work_is_arranged_does_not_change_the_gradient(option, monkeypatch):
    train(*KEEP_GRADIENT, HEAVY_DROPOUT, out="usual")
    if option == "references":
        monkeypatch.setenv("FLEETX_KERNELS", "off")
    train(*KEEP_GRADIENT, HEAVY_DROPOUT, *([option] if "=" in option else []))
    found = tensors()
    for name, expected in tensors("usual").items():
        assert relative_error(found[name], expected) < 1e-5, name


def test_initial_weights_are_gpt2s():
    module, train_step = build("Model={hidden_size: 128, num_layers: 8, initializer_range: 0.02}")
    for weight in train_step.weights:
        name, values = weight.shard.name, read_values(weight.values, weight.shard)
        if values.ndim == 1 or name.endswith("bias"):
            assert (values == ("norm" in name and name.endswith("weight"))).all(), name
        else:
            expected = 0.005 if "out_proj" in name or "linear2" in name else 0.02
            assert values.std() == pytest.approx(expected, 0.05), name
    assert sum(w.shard.size for w in train_step.weights) == module.setup.spec.parameter_count()
    assert not module.model.words.weight.numpy()[257:].any()


def test_ids_and_positions_beyond_the_tables_are_errors():
    module, _ = build()
    with pytest.raises(ValueError, match="token id"):
        module.model.embed(np.array([[257]]))
    with pytest.raises(ValueError, match="position"):
        module.model.embed(np.zeros((1, 17), np.int64))
    with pytest.raises(ValueError, match="label"):
        module.model.cross_entropy(paddle.ones([1, 1, 32]), np.array([[300]]))
