"""Distillation, against its formula in PyTorch."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import fleetx
from fleetx.cli import main
from fleetx.common.errors import InputError
from fleetx.data.kinds import with_rows_of_data
from tests import tokenizer_kinds as kinds
from tests.chats import CHATS
from tests.distillation import DISTILL, ON_CHATS, ON_POLICY, ON_TEXT, prepare_models, their_terms
from tests.finetuning import write_lines
from tests.helpers import TEXT, assert_same_bits, column, records, tensors, train
from tests.mock_hub import serving_hub
from tests.objectives.test_objective import ONE_STEP, assert_same_step

TWO_CHATS = [*DISTILL, ON_CHATS, "Data.Train.dataset.max_examples=2"]


def terms_of(student, teacher, ids, start, **options):
    logits = (model(ids[None, :-1]).logits[0, start - 1 :] for model in (student, teacher))
    return torch.stack(their_terms(*logits, ids[start:], **options))


def terms_of_chats(student, teacher, **options):
    tokenizer, terms = transformers.AutoTokenizer.from_pretrained("hf"), []
    for messages in (row["messages"] for row in CHATS[:2]):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
        terms.append(terms_of(student, teacher, ids, len(prompt["input_ids"]), **options))
    return torch.cat(terms, 1).mean(1)


@pytest.mark.parametrize(
    ("divergence", "teacher", "its", "own"),
    [
        ("forward", "granite", {"logits_scaling": 3.0, "vocab_size": 700}, {"vocab_size": 600}),
        ("reverse", "gemma4_text", {"final_logit_softcapping": 2.0}, {"vocab_size": 600}),
    ],
)
def test_a_step_on_chats_is_its_formula(divergence, teacher, its, own):
    its = its | ({"hidden_size_per_layer_input": 0} if teacher == "gemma4_text" else {})
    models = prepare_models(teacher=teacher, its=its, **own)
    keys = f"Model.distill={{divergence: {divergence}, temperature: 2, label_weight: 0.25}}"
    train(*TWO_CHATS, keys, *ONE_STEP)
    kl, cross_entropy = terms_of_chats(*models, temperature=2, reverse=divergence == "reverse")
    assert_same_step(models[0], 0.75 * kl + 0.25 * cross_entropy)
    assert column("divergence") == pytest.approx([kl.item()], rel=1e-5)
    assert column("cross_entropy") == pytest.approx([cross_entropy.item()], rel=1e-5)


def test_a_step_on_text_is_its_formula():
    student, teacher = prepare_models(teacher="mixtral")
    train(*DISTILL, ON_TEXT, *ONE_STEP)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained("hf")(TEXT)["input_ids"])
    rows = [terms_of(student, teacher, ids[n : n + 17], 1) for n in range(0, 64, 16)]
    assert_same_step(student, torch.cat(rows, 1)[0].mean())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("text.txt", "GPTDataset"),
        ("texts.jsonl", "GPTDataset"),
        ("chats.jsonl", "InstructionDataset"),
    ],
)
def test_the_recipe_reads_what_the_file_holds_and_validates_like_plain_training(file, name):
    prepare_models()
    Path("text.txt").write_text(TEXT)
    write_lines("texts.jsonl", [{"text": line} for line in TEXT.splitlines()])
    named = ["--model", "hf", "--teacher", "teacher", "--data", file, "--output", "out"]
    keys = ["Data.Train.dataset.max_seq_len=48", "Engine.mix_precision.enable=false"]
    assert main(["train", "-c", "distill", *named, "-o", *keys]) == 0
    assert fleetx.load_config("out/config.yaml").data.train.dataset.name == name
    first, last = records(split="eval")
    assert last["divergence"] == last["loss"] < first["loss"]
    assert fleetx.evaluate("out")["loss"] == pytest.approx(last["cross_entropy"], rel=1e-5)
    assert main(["eval", "out", "-o", "Model.objective=distill"]) == 0
    assert f'"divergence": {last["loss"]:.8f}'[:-5] in Path("out/eval.json").read_text()


def test_a_written_configuration_still_leaves_the_kind_of_rows_to_the_file():
    write_lines("chats.jsonl", CHATS)
    keys = ["Data.Train.dataset.input_dir=chats.jsonl", "Data.Eval.dataset.input_dir=chats.jsonl"]
    config = with_rows_of_data(fleetx.load_config(fleetx.load_config("distill", keys).as_dict()))
    assert config.data.train.dataset.rows == config.data.eval.dataset.rows == "chats"


def test_a_student_that_is_its_teacher_has_nothing_to_learn_from_its_own_answers():
    prepare_models()
    write_lines("prompts.jsonl", [{"prompt": row["messages"][:1]} for row in CHATS])
    keys = ["Model.distill.on_policy=1", "Data.Train.dataset.input_dir=prompts.jsonl"]
    train(*DISTILL, *ON_POLICY, *keys, "Model.teacher.pretrained=hf", "Engine.max_steps=1")
    assert abs(column("loss")[0]) < 1e-6 and column("grad_norm")[0] < 1e-5


def test_only_the_given_answers_are_labels():
    """The second of the two samples is the student's, and greedy."""
    student, teacher = prepare_models()
    keys = ["Model.distill.label_weight=0.5", "Generation.decode_strategy=greedy_search"]
    train(*TWO_CHATS, *ON_POLICY, *keys, *ONE_STEP)
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    given, own = (row["messages"] for row in CHATS[:2])
    first, second = (
        tokenizer.apply_chat_template(x[:1], add_generation_prompt=True)["input_ids"]
        for x in (given, own)
    )
    whole = torch.tensor(tokenizer.apply_chat_template(given)["input_ids"][:-1])
    written = student.generate(torch.tensor([second]), max_new_tokens=5, do_sample=False)[0]
    losses = [
        terms_of(student, teacher, whole, len(first), reverse=True).mean(0),
        terms_of(student, teacher, written, len(second), reverse=True)[0],
    ]
    assert_same_step(student, torch.cat(losses).mean())
    assert column("completion_length") == [len(losses[1])]


@pytest.mark.parametrize("keys", [[ON_TEXT], [ON_CHATS, *ON_POLICY, "Model.lora.rank=2"]])
def test_a_resumed_run_has_the_same_bits_though_its_teacher_has_moved(keys):
    prepare_models()
    train(*DISTILL, *keys, "Engine.max_steps=4", out="whole")
    train(*DISTILL, *keys, "Engine.max_steps=2")
    Path("teacher").rename("moved")
    train(*DISTILL, *keys, "Engine.max_steps=4", "Model.teacher.pretrained=moved")
    assert_same_bits(tensors(), tensors("whole"))


def test_a_teacher_on_the_hub_stays_at_its_commit():
    prepare_models(its={"initializer_range": 0.1}, folder="later")
    prepare_models()
    run = [*DISTILL, ON_CHATS, "Model.teacher.pretrained=org/open"]
    with serving_hub() as hub:
        commit = hub.publish("teacher")
        train(*run, "Engine.max_steps=2", out="whole")
        train(*run, "Engine.max_steps=1")
        hub.publish("later")
        with pytest.raises(InputError, match="the teacher's weights"):
            train(*run, "Model.teacher.revision=main")
        train(*run, "Engine.max_steps=2")
    assert fleetx.load_config("out/config.yaml").model.teacher.revision == commit
    assert_same_bits(tensors(), tensors("whole"))


def test_a_resume_notices_another_teacher_or_objective():
    prepare_models(teacher="llama")
    train(*TWO_CHATS, "Engine.max_steps=1")
    with pytest.raises(InputError, match=r"Model\.objective: was distill"):
        train(*TWO_CHATS, "Model={objective: sft, teacher: null}")
    shutil.rmtree("teacher")
    prepare_models(teacher="llama", its={"initializer_range": 0.1})
    with pytest.raises(InputError, match=r"a different run:\n  the teacher's weights: was #"):
        train(*TWO_CHATS)


@pytest.mark.parametrize(
    ("weight_type", "least", "most"), [("int8", 1e-6, 0.02), ("int4", 1e-4, 1)]
)
def test_a_teacher_takes_any_weight_type(weight_type, least, most):
    expected = terms_of_chats(*prepare_models())[0].item()
    train(*TWO_CHATS, f"Model.teacher.weight_type={weight_type}", "Engine.max_steps=1")
    assert least < abs(column("loss")[0] / expected - 1) < most


def test_a_qlora_run_teaches_as_it_was_trained(capfd):
    prepare_models()
    qlora = ["Model.pretrained=hf", "Model.lora={rank: 2, base_type: int4}", ON_CHATS]
    train(*qlora, "Engine.max_steps=2", out="qlora")
    train(*TWO_CHATS, "Model={pretrained: qlora, teacher: {pretrained: qlora}}", *ONE_STEP)
    assert abs(column("loss")[0]) < 1e-6
    assert re.search("the frozen model .*qlora.* in int4", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["Model.teacher=null"], "distill needs a teacher; name it with --teacher"),
        (["Model.teacher.pretrained=other"], "the teacher other has another tokenizer than hf"),
        (["Model.teacher.pretrained=./absent"], "./absent does not exist"),
        (["Model.teacher.pretrained=short"], "the teacher short has 8 positions"),
        (["Model.objective=sft"], "Model.teacher is for the objective distill"),
        ([ON_TEXT, "Model.distill.on_policy=0.5"], "plain text has no prompts"),
        (["Data.Train.dataset.name=PromptDataset"], "the rows have only prompts; set it to 1"),
        (["Model.distill={on_policy: 1, label_weight: 0.1}"], "none is used"),
        (["Model.distill.label_weight=2"], "less than or equal to 1"),
    ],
)
def test_mistakes_are_named(keys, message):
    if "other" in keys[0]:
        kinds.model_with(kinds.sentencepiece_like())
        Path("hf").rename("other")
    prepare_models(folder="short", its={"max_position_embeddings": 8})
    with pytest.raises(InputError, match=message):
        train(*DISTILL, ON_CHATS, *keys)
