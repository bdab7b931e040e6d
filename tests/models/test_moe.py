"""Routing and the balance loss. test_families.py compares the three families with transformers."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError, ops
from fleetx.distributed.mesh import Layout
from fleetx.models import setup
from fleetx.nn.experts import Expert
from fleetx.objectives.pretrain import Pretrain
from fleetx.ops import routing
from fleetx.spec.block import MoeSpec
from tests.finetuning import CLASSIFY, INSTRUCT, QUANTIZE, prepare
from tests.helpers import (
    assert_same_bits,
    column,
    our_logits,
    records,
    relative_error,
    small_config,
    tensors,
    train,
)
from tests.models.test_families import ONE_PLAIN_STEP, TOKENS, assert_close, loaded
from tests.peers import random_model, their_logits

MOE = "Model={architecture: mixtral, moe_configs: {num_experts: 4}}"


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(0, 2))
def test_grouping_keeps_every_item_once_and_in_order(groups, least):
    counts = np.bincount(groups, minlength=6)
    sizes = np.maximum(counts, least)
    for form in (np.array, paddle.to_tensor):
        grouping = ops.Grouping(form(groups), counts, sizes)
        items, places = np.array(grouping.items), np.array(grouping.places)
        for group, rows in enumerate(np.split(items, sizes.cumsum()[:-1])):
            own = [item for item, its in enumerate(groups) if its == group]
            assert rows.tolist() == own + [-1] * (len(rows) - len(own))
        assert items[places].tolist() == list(range(len(groups)))


SIX_SCORES = st.lists(st.integers(-2, 2), min_size=6, max_size=6)  # with many ties


@given(st.lists(SIX_SCORES, min_size=1), SIX_SCORES, st.integers(1, 3), st.data())
def test_the_choice_is_that_of_stable_sorts(scores, bias, groups, data):
    kept, size = data.draw(st.integers(1, groups)), 6 // groups
    rule = MoeSpec(6, data.draw(st.integers(1, kept * size)), True, groups, kept)

    def expected(row):
        sums = np.sort(row.reshape(groups, size))[:, -2:].sum(1)
        best = sorted(range(groups), key=lambda group: -sums[group])[:kept]
        return sorted((n for n in range(6) if n // size in best), key=lambda n: -row[n])

    for choose in (routing.choose, routing.reference_choose):
        found = choose(*(paddle.to_tensor(x, "float32") for x in (scores, bias)), rule)
        assert found.tolist() == [expected(row)[: rule.top_k] for row in np.add(scores, bias)]


def test_expert_parallelism_counts_in_the_room_for_the_weights(monkeypatch):
    model = setup.set_up(small_config(MOE), Layout().control, False)
    monkeypatch.setattr(setup, "device_memory", lambda _: 3 * model.spec.parameter_count())
    with pytest.raises(InputError, match="mp_degree or ep_degree divides them"):
        model.require_room_for_weights(Layout())
    model.require_room_for_weights(
        SimpleNamespace(**vars(Layout()) | {"ep": SimpleNamespace(size=4)})
    )


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "qwen3_5_moe_text"])
def test_experts_load_whether_transformers_saved_them_stacked_or_apart(kind):
    random_model(kind).save_pretrained("stacked", save_original_format=False)
    for source in ("hf", "stacked"):
        fleetx.convert(source, f"from_{source}", "fleetx")
    assert_same_bits(tensors("from_stacked"), tensors("from_hf"))


@pytest.mark.usefixtures("both_paths")
def test_the_balance_loss_and_its_gradient_are_the_formulas():
    peer = random_model("mixtral")
    keys = ["Model.pretrained=hf", "Data.Train.dataset.max_seq_len=16", ONE_PLAIN_STEP]
    train(*keys, "Engine={max_steps: 1, balance_loss_weight: 0.7}", "Global.micro_batch_size=1")
    fleetx.convert("out", "stepped", "hf")
    batch = Pretrain(small_config(*keys), Layout()).build_data("train").batch(range(4))
    tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
    result = peer(tokens, output_router_logits=True)
    shares = torch.stack(result.router_logits).softmax(-1).reshape(2, 4, 16, 4)
    chosen = torch.nn.functional.one_hot(shares.topk(2).indices, 4).sum(3).float()
    balance = (4 * (chosen.mean(2) / 2 * shares.mean(2)).sum(2)).mean()  # of blocks and samples
    loss = torch.nn.functional.cross_entropy(result.logits.mT, labels)
    (loss + 0.7 * balance).backward()

    loads = chosen.mean((1, 2)) * 2
    expected = {"loss": loss, "balance_loss": balance}
    expected |= {"max_expert_load": loads.max(), "min_expert_load": loads.min()}
    assert [records()[0][x] for x in expected] == pytest.approx(
        [x.item() for x in expected.values()]
    )
    stepped = loaded("stepped").state_dict()
    for name, parameter in peer.named_parameters():
        assert relative_error((parameter - stepped[name]).detach(), parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        ("mixtral", {"num_hidden_layers": 1}),
        ("qwen3_moe", {"num_hidden_layers": 3, "decoder_sparse_step": 2}),
    ],
)
def test_config_jsons_coefficient_gives_transformers_gradient(kind, blocks):
    """With one block of experts and one sample, counting within each sample makes no difference."""
    balanced = {"router_aux_loss_coef": 0.3, "output_router_logits": True}
    peer = random_model(kind, num_experts_per_tok=3, **blocks, **balanced)
    keys = ["Model.pretrained=hf", "Data.Train.dataset.max_seq_len=16", ONE_PLAIN_STEP]
    keys += ["Global={global_batch_size: 1, local_batch_size: 1, micro_batch_size: 1}"]
    train(*keys, "Engine.max_steps=1")
    fleetx.convert("out", "stepped", "hf")
    batch = Pretrain(small_config(*keys), Layout()).build_data("train").batch(range(1))
    tokens, labels = torch.tensor(batch.tokens), torch.tensor(batch.labels)
    (result := peer(tokens, labels=labels, shift_labels=labels)).loss.backward()
    # At an even load, theirs is the number of choices and ours is 1.
    assert column("balance_loss") == [pytest.approx(result.aux_loss.item() / 3, rel=1e-5)]
    stepped = loaded("stepped")
    assert stepped.config.router_aux_loss_coef == pytest.approx(0.3)
    for name, parameter in peer.named_parameters():
        step = (parameter - stepped.state_dict()[name]).detach()
        assert relative_error(step, parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([MOE], 0.005),
        ([MOE, "Engine.balance_loss_weight=0.5"], 0.25),
        (["Model.pretrained=hf", "Engine.router_aux_loss_coef=0.5"], 0.5),
        (["Model.pretrained=hf"], 0),  # transformers too needs output_router_logits
    ],
)
def test_an_export_states_the_runs_coefficient(keys, expected):
    random_model("mixtral", router_aux_loss_coef=0.02)
    train(*keys, "Engine.max_steps=0")
    fleetx.convert("out", "exported", "hf")
    assert loaded("exported").config.router_aux_loss_coef == expected


@pytest.mark.parametrize("job", [CLASSIFY, INSTRUCT], ids=["classifier", "instructions"])
def test_finetuning_does_not_depend_on_the_micro_batch_or_on_recompute(job):
    prepare()
    random_model("qwen3_moe", "moe")
    keys = [*job, "Model.pretrained=moe", "Engine={max_steps: 3, balance_loss_weight: 1}"]
    train(*keys, out="whole")
    train(*keys, "Global.micro_batch_size=1", "Model.use_recompute=true")
    for name in ("loss", "balance_loss", "grad_norm"):
        assert column(name) == pytest.approx(column(name, "whole"), rel=1e-4)


def test_the_balance_loss_evens_the_load():
    def last_load(weight):
        keys = f"Engine={{max_steps: 60, logging_freq: 20, balance_loss_weight: {weight}}}"
        train(MOE, keys, out=f"{weight}")
        return column("max_expert_load", f"{weight}")[-1]

    assert last_load(0.5) < 1.25 < last_load(0)


def test_ties_go_to_the_first_experts_and_decoding_runs_no_other(monkeypatch, kernels):
    peer = random_model("mixtral")
    for block in peer.model.layers:
        block.mlp.gate.weight.data.zero_()
    peer.save_pretrained("hf")
    ran, weights = set(), Expert.weights
    monkeypatch.setattr(Expert, "weights", lambda x, y: ran.add(x.up.spec.expert) or weights(x, y))
    our_logits("hf", TOKENS)
    assert ran == {0, 1}


def test_lora_on_the_experts_merges_into_what_was_trained():
    random_model("granitemoe")
    keys = ["Model={pretrained: hf, lora: {rank: 2}}", "Data.Eval.dataset.input_dir=text.txt"]
    keys += ["Data.Train.dataset.max_seq_len=16", "Data.Eval.dataset.shuffle=false"]
    train(*keys, "Engine.eval_iters=1")
    assert tensors()["gpt.decoder.layers.1.experts.3.linear1.lora_B"].any()
    fleetx.convert("out", "merged", "hf")
    text = torch.tensor([*Path("text.txt").read_bytes()[:65]])
    logits = loaded("merged")(text[:-1].reshape(4, 16)).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, text[1:]).item()
    assert column("loss", split="eval")[-1] == pytest.approx(expected, abs=1e-4)


def test_peft_loads_an_adapter_of_an_moes_attention():
    from peft import PeftModel

    peer = random_model("mixtral")
    train("Model={pretrained: hf, lora: {rank: 2, targets: [qkv_proj, out_proj]}}")
    fleetx.convert("out", "adapter", "peft")
    adapted = PeftModel.from_pretrained(peer, "adapter")
    assert_close(our_logits("adapter", TOKENS), their_logits(adapted, TOKENS))


@pytest.mark.parametrize("weight_type", ["bfloat16", "int8"])
def test_smaller_weights_leave_the_router_in_float32(weight_type, kernels):
    random_model("mixtral", num_experts_per_tok=4)
    config = small_config("Model.pretrained=hf", f"Generation.weight_type={weight_type}")
    moe = fleetx.load_model(config).engine.model.blocks.chunks[0][0].mlp
    assert moe.router.weight.dtype == paddle.float32
    found = our_logits("hf", TOKENS, f"Generation.weight_type={weight_type}")
    assert 0 < relative_error(found, our_logits("hf", TOKENS)) < 0.05


def test_paddlefleetxs_keys_give_gpt2_blocks_with_experts(logged):
    keys = [
        "Model={module: MoEModule, name: MoE, moe_configs: {expert_mode: True, num_experts: 2}}",
        "Model.moe_configs.gate=switch",
        "Optimizer.grad_clip.name=ClipGradForMOEByGlobalNorm",
        "Distributed.hcg=HybridCommGroupForMoE",
        "Engine.balance_loss_weight=0.01",
    ]
    train(*keys)
    assert "2 per block, top 1" in logged.text and "the gate switch drops no token" in logged.text
    assert tensors()["gpt.decoder.layers.0.experts.1.linear2.bias"].any()
    assert fleetx.load_model("out").generate(["a"], min_dec_len=2, max_dec_len=2)[0].token_ids
    with pytest.raises(InputError, match="transformers has no GPT-2 with experts"):
        fleetx.convert("out", "hf", "hf")
    train(*keys, "Model.moe_configs.expert_mode=false", out="off")
    train(out="dense")
    assert column("loss", "off") == column("loss", "dense")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["Model={architecture: llama, moe_configs: {top_k: 1}}"], "is not for llama; set"),
        ([MOE, "Model.moe_configs.top_k=5"], "is 5, above the 4 experts"),
        ([MOE, "Model.moe_configs.norm_topk_prob=false"], "always true for Mixtral"),
        (["Engine={balance_loss_weight: 1, router_aux_loss_coef: 1}"], "the same weight"),
        ([MOE, QUANTIZE], "is not for MoE"),
        ([MOE, "Distributed.ep_degree=4"], "does not divide the 2 of dp x sharding. The near"),
        ([MOE, "Model.moe_configs.num_experts=3", "Distributed.ep_degree=2"], "the 3 experts"),
        (["Distributed.ep_degree=2"], "the model has no experts"),
    ],
)
def test_a_wrong_moe_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        small_config(*keys, ranks=2)
