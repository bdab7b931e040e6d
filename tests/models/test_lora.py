import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import fleetx
from fleetx.ops.runtime import native
from tests.chats import CHAT, prepare_chats
from tests.finetuning import CLASSIFY, INSTRUCT, NO_DROPOUT, QUANTIZE, evaluate, prepare
from tests.helpers import TEXT, assert_same_bits, column, our_logits, tensors, train
from tests.peers import names_in_transformers, random_gpt2, their_logits

LORA = "Model.lora={rank: 3, alpha: 5}"


@pytest.fixture(autouse=True)
def base():
    return prepare()


def test_training_matches_pytorch_with_the_updates_added_to_the_weights(base):
    run = ["Model.pretrained=hf", LORA, NO_DROPOUT, "Data.Train.dataset.shuffle=false"]
    train(*run, "Engine.max_steps=0", out="start")
    train(*run, "Model.fuse_attn_qkv=false")
    factors = {
        name: torch.tensor(values, requires_grad=True)
        for name, values in tensors("start").items()
        if "/" not in name
    }
    optimizer = torch.optim.AdamW(factors.values(), 3e-3, (0.9, 0.95), weight_decay=0.1)

    def merged():
        weights = dict(base.named_parameters())
        for path in (name.removesuffix(".lora_A") for name in factors if name.endswith("A")):
            up = factors[f"{path}.lora_B"]
            up = up.transpose(1, 2).flatten(1) if "qkv" in path else up
            name = f"transformer.{names_in_transformers()[f'{path}.weight']}"
            weights[name] = weights[name] + 5 / 3 * factors[f"{path}.lora_A"] @ up
        return weights

    expected = []
    for windows in torch.tensor([*TEXT.encode()]).unfold(0, 33, 32)[:24].split(4):
        logits = torch.func.functional_call(base, merged(), windows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), windows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        expected.append((loss.item(), torch.nn.utils.clip_grad_norm_(factors.values(), 0.5).item()))
        optimizer.step()
    np.testing.assert_allclose(np.c_[column("loss"), column("grad_norm")], expected, rtol=1e-4)

    fleetx.convert("out", "merged", "hf")
    theirs = torch.func.functional_call(base, merged(), torch.tensor([[*b"bottles"]])).logits[0]
    converted = transformers.AutoModelForCausalLM.from_pretrained("merged")
    for found in (their_logits(converted, b"bottles"), our_logits("out", b"bottles")):
        np.testing.assert_allclose(found, theirs.detach(), atol=1e-4)


def test_the_base_gets_no_gradient_work_no_state_and_no_place_in_a_checkpoint(monkeypatch):
    calls, call = [], native.call
    monkeypatch.setattr(native, "call", lambda *given: (calls.append(given), call(*given))[1])
    train(*CLASSIFY, LORA, "Model.lora.targets=[QKV_proj]")
    paths = [f"gpt.decoder.layers.{n}.self_attn.qkv_proj.lora_{x}" for n in (0, 1) for x in "AB"]
    endings = ("", "/moment1", "/moment2")
    assert set(tensors()) == {x + ending for x in [*paths, "score.weight"] for ending in endings}
    weight_gradients = [given[-3:-1] for given in calls if given[0] == "matmul" and given[2]]
    assert set(weight_gradients) == {(24, 3)}  # the classifier's
    assert {given[-3:] for given in calls if given[0] == "lora_backward"} == {(24, 72, 3)}
    assert "embedding_backward" not in {given[0] for given in calls}


@pytest.mark.parametrize("task", [CLASSIFY, INSTRUCT])
def test_it_resumes_to_the_same_bits_and_evaluates_merged(task):
    for steps in (1, 2):
        train(*task, LORA, f"Engine.max_steps={steps}", out="parts")
    outcome = train(*task, LORA, "Engine.max_steps=2")
    assert_same_bits(tensors("parts"), tensors())
    assert evaluate(*task, LORA)["loss"] == pytest.approx(outcome.losses["eval"], rel=1e-5)
    with pytest.raises(fleetx.InputError, match=r"Model\.lora: was"):
        train(*task)


def test_a_finished_run_learns_where_its_base_has_moved():
    train(*INSTRUCT, LORA)
    expected = our_logits("out", b"1+1")
    for old, new in (("hf", "second"), ("second", "third")):
        shutil.move(old, new)
        with pytest.raises(fleetx.InputError, match="run `train` again with --model"):
            our_logits("out", b"1+1")
        train(*INSTRUCT, LORA, f"Model.pretrained={new}")
        assert np.array_equal(our_logits("out", b"1+1"), expected)


def test_the_base_may_move_with_the_run_but_not_change():
    train(*INSTRUCT, LORA)
    expected = our_logits("out", b"1+1")
    Path("moved").mkdir()
    for name in ("out", "hf"):
        shutil.move(name, "moved")
    assert np.array_equal(our_logits("moved/out", b"1+1"), expected)
    random_gpt2("moved/hf", seed=1)
    with pytest.raises(fleetx.InputError, match=r"their base .*hf has changed"):
        our_logits("moved/out", b"1+1")
    with pytest.raises(fleetx.InputError, match=r"their base .*hf has changed"):
        shutil.move("moved/hf", "hf")
        train(*INSTRUCT, LORA, out="moved/out")
    shutil.rmtree("hf")
    with pytest.raises(fleetx.InputError, match=r"cannot be read: .*hf does not exist"):
        fleetx.convert("moved/out", "merged", "hf")


@pytest.mark.parametrize("row", ["trained", "shared", "zero"])
def test_an_end_token_that_the_base_never_learnt_is_trained(row):
    model = prepare_chats(tie_word_embeddings=False)
    head = model.lm_head.weight.data
    end = transformers.AutoTokenizer.from_pretrained("hf").convert_tokens_to_ids("<|im_end|>")
    head[end] = {"trained": head[end], "shared": head[end - 1] * 1.01, "zero": 0}[row]
    model.save_pretrained("hf")
    for steps in (1, 2):
        train(*CHAT, LORA, f"Engine.max_steps={steps}")
    assert ("lm_head.weight" in tensors()) == (row != "trained")


def test_it_needs_a_base_and_float_weights():
    with pytest.raises(fleetx.InputError, match="needs weights to adapt"):
        train(LORA)
    with pytest.raises(fleetx.InputError, match="train it first, and then quantize"):
        train(*INSTRUCT, LORA, QUANTIZE)
