"""A run holds on to the model that it started from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fleetx
from fleetx import InputError
from fleetx.checkpoint import bases
from tests.chats import CHAT, CHATML, PLAIN_PAIRS, prepare_chats, user
from tests.finetuning import LESSONS, evaluate, write_lines
from tests.helpers import (
    assert_same_bits,
    column,
    our_logits,
    saved_steps,
    small_config,
    tensors,
    train,
)
from tests.mock_hub import serving_hub

LORA = "Model.lora.rank=2"
TUNE = [
    "Model.pretrained=base",
    "Data.Train.dataset={name: InstructionDataset, input_dir: a.jsonl}",
]
DPO = [
    "Model.pretrained=base",
    "Data.Train.dataset={name: PreferenceDataset, input_dir: pairs.jsonl, split: [4, 1, 0]}",
]


def train_base(steps):
    keys = ["Model.max_position_embeddings=32", "Engine.save_load.keep_last=1"]
    train(*keys, f"Engine.max_steps={steps}", out="base")


@pytest.fixture(autouse=True)
def base():
    write_lines("a.jsonl", LESSONS)
    write_lines("pairs.jsonl", PLAIN_PAIRS)
    train_base(1)


@pytest.mark.parametrize("run", [[*TUNE, LORA], TUNE, DPO], ids=["lora", "whole", "dpo"])
def test_a_run_resumes_and_loads_whatever_its_base_does_next(run, any_ranks):
    train(*run, "Engine.max_steps=3", out="unbroken")
    train(*run, "Engine.max_steps=1")
    train_base(2)
    assert saved_steps("base") == [2]
    train(*run, "Engine.max_steps=2")
    shutil.rmtree("base")
    Path("out").rename("moved")
    train(*run, "Engine.max_steps=3", out="moved")
    assert_same_bits(tensors("moved"), tensors("unbroken"))
    assert np.array_equal(our_logits("moved", b"1+1"), our_logits("unbroken", b"1+1"))


@pytest.mark.parametrize("run", [[*TUNE, LORA], TUNE], ids=["lora", "whole"])
def test_another_name_for_the_base_is_accepted_but_not_another_base(run):
    train(*run, "Engine.max_steps=1")
    Path("base").rename("moved")
    for steps, name in enumerate(["moved", "moved/checkpoints/step_00000001", "base"], 2):
        train(*run, f"Engine.max_steps={steps}", f"Model.pretrained={name}")
    assert column("step") == [1, 2, 3, 4]
    train("Model.max_position_embeddings=32", out="other")
    with pytest.raises(InputError, match=r"Model\.pretrained: was base, is now other"):
        train(*run, "Model.pretrained=other")


def test_a_run_keeps_a_template_whose_file_is_gone():
    prepare_chats(template=None)
    Path("chat.jinja").write_text(CHATML)
    run = [*CHAT, LORA, "Model.chat_template=chat.jinja"]
    train(*run, "Engine.max_steps=2", out="unbroken")
    train(*run, "Engine.max_steps=1")
    Path("chat.jinja").unlink()
    train(*run, "Engine.max_steps=2")
    assert_same_bits(tensors(), tensors("unbroken"))
    (answer,) = fleetx.generate(small_config(*run), [[user("1 green")]])
    assert answer.prompt.endswith("<|im_start|>assistant\n")


def test_an_adapter_on_an_adapter_keeps_both_bases_also_where_files_cannot_be_linked(monkeypatch):
    train(*TUNE, LORA, "Engine.max_steps=1", out="lower")
    monkeypatch.setattr(Path, "hardlink_to", lambda *_: Path("no/such").stat())
    train(*DPO, LORA, "Model.pretrained=lower", "Engine.max_steps=1")
    expected = our_logits("out", b"1+1")
    for name in ("base", "lower"):
        shutil.rmtree(name)
    assert np.array_equal(our_logits("out", b"1+1"), expected)
    assert not list(Path("out/bases").rglob("optimizer*"))


def test_one_changed_value_of_the_base_is_noticed():
    fleetx.convert("base", "hf", "hf")
    train(*TUNE, LORA, "Model.pretrained=hf", "Engine.max_steps=1")
    weights = load_file("hf/model.safetensors")
    weights["transformer.wte.weight"][-1, -1] *= -1
    save_file(weights, "hf/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"their base .*hf has changed"):
        fleetx.convert("out", "merged", "hf")
    with pytest.raises(InputError, match=r"their base .*hf has changed"):
        train(*TUNE, LORA, "Model.pretrained=hf")


@pytest.mark.parametrize("name", ["hf", "./hf"])
def test_a_lora_resume_checksums_its_base_once(name, monkeypatch):
    fleetx.convert("base", "hf", "hf")
    train(*TUNE, LORA, "Model.pretrained=hf", "Engine.max_steps=1")
    read, describe = [], bases.describe_file
    monkeypatch.setattr(bases, "describe_file", lambda x: read.append(x.name) or describe(x))
    train(*TUNE, LORA, f"Model.pretrained={name}", "Engine.max_steps=2")
    assert read == ["model.safetensors"]


def test_a_base_on_the_hub_is_pinned_to_its_commit():
    fleetx.convert("base", "first", "hf")
    train_base(2)
    fleetx.convert("base", "second", "hf")
    run = [*TUNE, LORA, "Model.pretrained=org/open"]
    with serving_hub() as hub:
        hub.publish("first")
        train(*run, "Engine.max_steps=2", out="unbroken")
        train(*run, "Engine.max_steps=1")
        commit = hub.publish("second")
        train(*run, "Engine.max_steps=2")
        assert_same_bits(tensors(), tensors("unbroken"))
        assert np.array_equal(our_logits("out", b"1+1"), our_logits("unbroken", b"1+1"))
        with pytest.raises(InputError, match=r"other weights than Model\.revision"):
            train(*run, f"Model.revision={commit}")


@pytest.mark.parametrize("lora", [[], [LORA]], ids=["whole", "lora"])
def test_dpo_is_scored_against_its_own_reference(lora):
    write_lines("other.jsonl", [x | {"rejected": " no"} for x in PLAIN_PAIRS[:3]])
    other = "Data.Eval.dataset={input_dir: other.jsonl, split: null}"
    train(*DPO, *lora, "Engine.max_steps=2")
    train(*DPO, *lora, other, "Engine.max_steps=2", out="on_other")
    train_base(9)
    for keys, out in (([], "out"), ([other], "on_other")):
        expected = pytest.approx(column("reward_margin", out, "eval")[-1], abs=1e-5)
        assert evaluate(*DPO, *lora, *keys)["reward_margin"] == expected
        by_name = evaluate(*DPO, *lora, *keys, "Model.pretrained=out", out="elsewhere")
        assert by_name["reward_margin"] == expected
    with pytest.raises(InputError, match="not trained against a reference model"):
        evaluate(*DPO, out="elsewhere")
