"""Users' objectives, against their formulas in PyTorch."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import fleetx
from tests.chats import CHATS, PAIRS, prepare_chats
from tests.finetuning import BASE, ROWS, evaluate, write_csv
from tests.helpers import TEXT, assert_same_bits, column, small_config, tensors, train
from tests.objectives.own import ON_POLICY, write_objectives
from tests.peers import random_model

ORPO = [*BASE, "Model.objective=orpo.Orpo", "Data.Train.dataset.input_dir=pairs.jsonl"]
ON_CHATS = [*BASE, "Data.Train.dataset={input_dir: chats.jsonl, pack: false}"]
IN_ORDER = ["Data.Train.dataset.shuffle=false", "Global.micro_batch_size=2"]
ONE_STEP = [*IN_ORDER, "Engine.max_steps=1", "Optimizer.lr.learning_rate=1"]
ONE_STEP += ["Optimizer={name: SGD, weight_decay: 0, grad_clip: {clip_norm: 0}}"]


@pytest.fixture(autouse=True)
def own_files(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_objectives()
    yield
    for name in ("orpo", "brevity"):
        sys.modules.pop(name, None)


def own(name):
    return f"Model.objective=tests.objectives.own.{name}"


def answer_log_probs(model, prompt, answer, to_the_end=True):
    """Of each token. An answer to learn ends at its end token, and a pair's after the newline."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(prompt + answer)["input_ids"])
    ids = ids if to_the_end else ids[:-1]
    return -F.cross_entropy(
        model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"
    )


def assert_same_step(model, loss):
    """A step of plain SGD at the rate 1 subtracts the gradient."""
    loss.backward()
    fleetx.convert("out", "stepped", "hf")
    stepped = transformers.AutoModelForCausalLM.from_pretrained("stepped").state_dict()
    found = torch.cat(
        [(x.detach() - stepped[name]).flatten() for name, x in model.named_parameters()]
    )
    expected = torch.cat([x.grad.flatten() for x in model.parameters()])
    errors = abs(column("loss")[0] / loss.item() - 1), (found - expected).norm() / expected.norm()
    print("errors of the loss and the gradient:", *map(float, errors))
    assert max(errors) < 1e-5


def test_the_manuals_orpo_is_its_formula():
    model = prepare_chats()
    assert len(Path("orpo.py").read_text().splitlines()) < 60
    train(*ORPO, *ONE_STEP, "Model.options.beta=0.3")
    chosen, rejected = (
        torch.stack([answer_log_probs(model, x["prompt"], x[side]).mean() for x in PAIRS[:4]]).exp()
        for side in ("chosen", "rejected")
    )
    ratio = chosen / (1 - chosen) / (rejected / (1 - rejected))
    assert_same_step(model, (-chosen.log() - 0.3 * F.logsigmoid(ratio.log())).mean())
    assert column("accuracy") == [(ratio > 1).float().mean().item()]


def test_a_loss_for_each_token_is_its_formula():
    model = prepare_chats()
    train(*ON_CHATS, own("Focal"), *ONE_STEP, "Data.Train.dataset.max_examples=2")
    chats = (row["messages"] for row in CHATS[:2])
    log_p = torch.cat([answer_log_probs(model, x[:1], x[1:], to_the_end=False) for x in chats])
    assert_same_step(model, (-((1 - log_p.exp()) ** 2) * log_p).mean())


def test_a_loss_for_each_row_of_text_is_its_formula():
    model = random_model()
    train("Model.pretrained=hf", "Data.Train.dataset.max_seq_len=8", own("SquaredRows"), *ONE_STEP)
    rows = torch.tensor([[*TEXT[8 * n : 8 * n + 9].encode()] for n in range(4)])
    losses = F.cross_entropy(model(rows[:, :-1]).logits.mT, rows[:, 1:], reduction="none")
    assert_same_step(model, losses.mean(1).square().mean())


def test_a_users_classifier_trains_as_ours_does():
    random_model()
    write_csv("rows.csv", ROWS)
    run = [*BASE, "Data.Train.dataset.input_dir=rows.csv"]
    train(*run, own("Labels"))
    train(*run, "Model.objective=classify", out="ours")
    assert column("loss") == pytest.approx(column("loss", "ours"), abs=1e-6)


def test_a_reference_of_packed_chats_is_the_initial_model():
    prepare_chats()
    train(
        *BASE,
        "Data.Train.dataset.input_dir=chats.jsonl",
        own("Drift"),
        "Global.global_batch_size=2",
    )
    drift = column("drift")
    assert drift[0] < 1e-4 < 1 < drift[-1]


def test_orpo_with_lora_resumes_is_evaluated_and_runs_without_its_file():
    prepare_chats()
    run = [*ORPO, "Model.lora.rank=2", "Data.Train.dataset.split=[8, 2, 0]"]
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=2")
    with pytest.raises(fleetx.InputError, match=r"Model.objective: was orpo.Orpo, is now not set"):
        train(*run, "Model.objective=dpo")
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))
    assert evaluate(*run)["loss"] == pytest.approx(column("loss", split="eval")[-1], abs=1e-6)
    Path("orpo.py").unlink()
    del sys.modules["orpo"]
    fleetx.convert("out", "adapter", "peft")
    config = fleetx.load_config("out/config.yaml", ["Generation.max_dec_len=2"])
    assert fleetx.generate(config, ["a"])[0].token_ids


def test_a_student_learns_the_teachers_scores_of_its_own_answers():
    teacher = prepare_chats(hidden_size=16, num_hidden_layers=1)
    Path("hf").rename("teacher")
    student = prepare_chats()
    run = [ON_POLICY, "Model.options.teacher=teacher"]
    train(*ON_CHATS, *run, *ONE_STEP, "Generation.decode_strategy=greedy_search")
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained("hf"), {student: [], teacher: []}
    ends = [*tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])]
    for row in CHATS[:4]:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
        start, ids = len(prompt["input_ids"]), torch.tensor([prompt["input_ids"]])
        ids = student.generate(ids, max_new_tokens=32, do_sample=False, eos_token_id=ends)
        for model, own_scores in scores.items():
            logits = model(ids).logits[0, start - 1 : -1]
            own_scores.append(-F.cross_entropy(logits, ids[0, start:], reduction="none"))
    ours, theirs = map(torch.cat, scores.values())
    assert_same_step(student, ((ours - theirs).detach() * ours).mean())


def test_the_manuals_model_learns_to_be_brief():
    prepare_chats()
    ends = transformers.AutoTokenizer.from_pretrained("hf").convert_tokens_to_ids("<|im_end|>")
    keys = ["Model.objective=brevity.Brevity", f"Generation.logit_bias={{{ends}: 4}}"]
    train(*ON_CHATS, *keys, "Optimizer.lr.learning_rate=0.03")
    first, *_, last = column("length")
    assert last < first / 2


def test_rewards_of_sampled_groups_rise_and_a_resume_draws_the_same():
    prepare_chats()
    run = [
        *ON_CHATS,
        own("Reinforce"),
        "Engine.num_train_epochs=6",
        "Optimizer.lr.learning_rate=2e-2",
    ]
    run += ["Data.Train.dataset.split=[9, 1, 0]"]
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=7")
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))
    rewards = column("reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.3


@pytest.mark.parametrize(
    ("keys", "dataset", "objective"),
    [
        (["Model.objective=SFT"], "InstructionDataset", "sft"),
        (["Model.objective=orpo:Orpo"], "PreferenceDataset", "orpo:Orpo"),
        (["Data.Train.dataset.name=PreferenceDataset"], "PreferenceDataset", "dpo"),
        (["Model.objective=classify", "Data.Train.dataset.name=RTE"], "RTE", "classify"),
    ],
)
@pytest.mark.parametrize(
    "in_the_file", ["Model: {objective: sft}", "Data: {Train: {dataset: {name: SST2}}}"]
)
def test_the_later_of_the_objective_and_the_data_sets_name_decides(
    in_the_file, keys, dataset, objective
):
    Path("run.yaml").write_text(in_the_file)
    config = fleetx.load_config("run.yaml", keys)
    assert (config.data.train.dataset.name, config.objective) == (dataset, objective)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["Model.objective=sfft"], "or an import path.*did you mean sft"),
        (["Model.objective=nowhere.Loss"], "there is no module nowhere"),
        (["Model.objective=orpo.Orp"], "orpo has no class Orp"),
        (["Model.objective=orpo.Options"], 'must be a fleetx.Objective with rows = "text"'),
        ([own("WithoutLoss")], "has no method loss"),
        ([own("Averaged")], "gave mean_of 1 value; give one for each"),
        ([own("Bare")], r"Bare.loss must return self.mean_of"),
        ([own("UnevenTerm")], "the term length needs a value for each loss"),
        ([own("ForgetsBatches")], "prepare must return a list"),
        ([own("Focal"), "Data.Train.dataset.name=PreferenceDataset"], "whose rows are chats"),
        ([own("Focal"), "Model.module=tests.toy_module.Toy"], "is for the built-in transformer"),
        ([ON_POLICY, "Model.options.teacher=other"], "another tokenizer"),
        (
            [
                own("Reinforce"),
                "Model={pretrained: moe, tokenizer: hf}",
                "Engine.balance_loss_weight=1",
            ],
            'Reinforce needs mean_over = "examples"',
        ),
    ],
)
def test_a_faulty_objective_is_named(keys, message):
    size = prepare_chats().config.vocab_size
    random_model("mixtral", "moe", vocab_size=size, max_position_embeddings=128)
    if "other" in keys[-1]:
        train("Engine.max_steps=1", out="other")
    with pytest.raises(fleetx.InputError, match=message):
        fleetx.train(small_config(*ON_CHATS, *keys))
