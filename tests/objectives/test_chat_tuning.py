"""Finetuning on chats, against PyTorch and transformers."""

import datetime
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import fleetx
from fleetx.models import setup
from tests.chats import CHAT, CHATML, CHATS, assistant, prepare_chats, user
from tests.finetuning import write_lines
from tests.helpers import assert_same_bits, column, small_config, tensors, train

IN_ORDER = "Data.Train.dataset={shuffle: false, pack: false}"
MEMORISE = [
    "Engine={run_mode: step, max_steps: 60, logging_freq: -1}",
    "Optimizer.lr.learning_rate=2e-2",
    "Generation.temperature=0",
]


def test_five_steps_match_pytorch(logged):
    marking = CHATML.replace(
        "{{ m.content }}<|im_end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}",
    )
    model, expected = prepare_chats(), []
    train(*CHAT, IN_ORDER)
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 3e-3, (0.9, 0.95))
    for step in range(5):
        batch = tokenizer.apply_chat_template(
            [row["messages"] for row in CHATS[4 * step :][:4]],
            chat_template=marking,
            padding=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
        )
        labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
        optimizer.zero_grad()
        (loss := model(batch["input_ids"], labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        expected.append(loss.item())
    assert column("loss") == pytest.approx(expected, abs=1e-4)
    assert "0 green<|im_end|>\n<|im_start|>assistant\n[[bottles<|im_end|>]]" in logged.text


@pytest.mark.parametrize("lora", [[], ["Model.lora.rank=4"]], ids=["whole", "lora"])
def test_a_named_template_adds_its_tokens_and_the_model_learns_to_stop(lora):
    size = prepare_chats(template=None).config.vocab_size
    Path("chatml.jinja").write_text(CHATML)
    write_lines("chats.jsonl", [{"messages": [user("green"), assistant("bottles")]}])
    run = [*CHAT, *MEMORISE, *lora, "Model.chat_template=chatml.jinja"]
    train(*run, out="unbroken")
    train(*run, "Engine.max_steps=5")
    train(*run)
    assert_same_bits(tensors(), tensors("unbroken"))
    answer = fleetx.load_model("out").chat([user("green")], temperature=0)
    assert (answer.text, answer.token_ids[-1]) == ("bottles", size + 1)
    assert fleetx.generate(small_config(*run), [[user("green")]]) == [answer]

    fleetx.convert("out", "exported", "hf")
    peer = transformers.AutoModelForCausalLM.from_pretrained("exported")
    prompt = transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template(
        [user("green")], add_generation_prompt=True, return_tensors="pt"
    )
    found = peer.generate(**prompt, max_new_tokens=20, do_sample=False)
    assert found[0, prompt["input_ids"].shape[1] :].tolist() == answer.token_ids


def test_a_template_is_borrowed_from_another_model():
    prepare_chats()
    shutil.move("hf", "lender")
    size = prepare_chats(template=None).config.vocab_size
    train(*CHAT, "Model.chat_template=lender", "Engine.max_steps=1")
    assert len(tensors()["gpt.embeddings.word_embeddings.weight"]) == size + 2
    with pytest.raises(fleetx.InputError, match="chat_template: hf has no chat template"):
        train(*CHAT, "Model.chat_template=hf", out="other")


def test_a_model_without_a_template_hands_on_the_lines_that_it_learnt():
    write_lines("chats.jsonl", [{"messages": [user("a"), assistant("b")]}])
    train(CHAT[-1], "Model.max_position_embeddings=32", *MEMORISE)
    answer = fleetx.load_model("out").chat([user("a")], temperature=0)
    assert (answer.prompt, answer.text) == ("user: a\nassistant: ", "b")
    fleetx.convert("out", "exported", "hf")
    peer = transformers.AutoTokenizer.from_pretrained("exported")
    ids = peer.apply_chat_template([user("a"), assistant("b")])["input_ids"]
    assert ids == [*b"user: a\nassistant: b", 256]
    fleetx.convert("out", "model.gguf", "gguf")
    assert (
        gguf.GGUFReader("model.gguf").fields["tokenizer.chat_template"].contents()
        == peer.chat_template
    )


def test_a_template_that_tells_the_date_resumes_on_another_day(monkeypatch, logged):
    prepare_chats(
        template="{{ strftime_now('%Y') }}" + CHATML.replace("<|im_end|>", "{{ eos_token }}")
    )

    def on_day(year, *overrides, out="out"):
        today = {"today": lambda: datetime.date(year, 1, 1)}
        monkeypatch.setattr(setup, "date", type("Date", (), today))
        train(*CHAT, *overrides, out=out)

    on_day(2001, "Engine.max_steps=1")
    on_day(2002, "Engine.max_steps=2")
    on_day(2003, "Engine.max_steps=2", "Model.chat_date=2001-01-01", out="unbroken")
    assert logged.text.count("2001<|im_start|>") == 3
    assert_same_bits(tensors(), tensors("unbroken"))


@pytest.mark.parametrize("task", [[], CHAT], ids=["text", "chats"])
def test_samples_are_the_checkpoints_and_change_no_bit(task, any_ranks, logged):
    prepare_chats()
    run = [*task, "Engine={run_mode: step, max_steps: 4, eval_freq: 2}", "Generation.max_dec_len=5"]
    train(*run, out="quiet")
    train(*run, "Engine.sample_prompts=[green, the]")
    assert_same_bits(tensors(), tensors("quiet"))
    assert logged.text.count("[sample]") == 2 * 3
    (expected,) = fleetx.generate(small_config(*run), [[user("the")] if task else "the"])
    assert f"step 4, 'the': {expected.text}" in logged.text


def test_a_sample_prompt_that_is_too_long_is_refused_before_the_first_step():
    with pytest.raises(fleetx.InputError, match="the model's 16 positions"):
        train(f"Engine.sample_prompts={'a' * 20}")
    assert not list(Path("out").glob("checkpoints/*"))
