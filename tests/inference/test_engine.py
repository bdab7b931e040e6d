"""Continuous batching, the KV cache's slots, stop texts, `load_model` and `chat`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import ops
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.inference import kv_cache
from fleetx.inference.slots import SlotPool
from fleetx.inference.transcript import Transcript
from tests.chats import CHATML, assistant, prepare_chats, user
from tests.helpers import TEXT, run_command, trained_config
from tests.peers import END, random_model, their_logits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERU = [user("What is the capital of Peru?")]
LIMA = [504, 3575, 282, 17093, 314, 40781, 30, 2], "The capital of Peru is Lima."  # transformers'
PROMPTS = [TEXT[:length] for length in (200, 1, 70, 150, 5, 201)] + ["other", TEXT[9:99]]


def load(*overrides):
    return fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *overrides))


def test_smollm2_answers_as_in_transformers():
    answer = fleetx.load_model(SMOLLM2).chat(PERU, temperature=0)
    assert (answer.token_ids, answer.text) == LIMA
    Path("chats.jsonl").write_text(json.dumps({"messages": PERU}))
    keys = "-o", f"Model.pretrained={SMOLLM2}", "Generation.temperature=0"
    done = run_command(
        "generate", "-c", "gpt_generate", *keys, "--prompt-file", "chats.jsonl", "--json"
    )
    assert fleetx.Completion(**json.loads(done.stdout)) == answer


@pytest.mark.parametrize("weight_type", ["float32", "int8"])
@pytest.mark.parametrize("window", [None, 37])
def test_neither_company_nor_the_cache_nor_chunks_change_a_bit(
    window, weight_type, kernels, monkeypatch
):
    random_model("mistral", sliding_window=window, max_position_embeddings=256)
    options, stored = (
        {"max_dec_len": 40, "stop": ["a", "\x07"]},
        f"Generation.weight_type={weight_type}",
    )
    alone = load(stored, "Generation.cached_tokens=0").generate(PROMPTS, batch_size=1, **options)
    assert len({len(completion.token_ids) for completion in alone}) > 2
    monkeypatch.setattr(kv_cache, "_PASS_TOKENS", 50)
    model = load(stored)
    for size in (3, 8):
        assert model.generate(PROMPTS, batch_size=size, **options) == alone


@pytest.mark.usefixtures("both_paths")
def test_sequences_that_join_and_leave_continue_as_in_transformers():
    peer = random_model("mistral", sliding_window=37, max_position_embeddings=256)
    found = load().generate(
        PROMPTS, batch_size=3, temperature=0, max_dec_len=9, stop=list("abcdefghijklm")
    )
    for prompt, completion in zip(PROMPTS, found, strict=True):
        logits = their_logits(peer, [*prompt.encode(), *completion.token_ids[:-1]])
        assert logits[len(prompt) - 1 :].argmax(1).tolist() == completion.token_ids


def test_a_conversations_earlier_turns_are_not_computed_again(monkeypatch):
    prepare_chats()
    model, rows, attend = fleetx.load_model("hf", max_dec_len=3), [], ops.prefill_attention
    monkeypatch.setattr(
        ops, "prefill_attention", lambda *a: rows.append(a[0].shape[1]) or attend(*a)
    )
    turns = [user("the cat sat on the mat"), assistant("green"), user("bottles")]
    first, second = (
        model.engine.tokenizer.encode([model.chat(x).prompt])[0] for x in (turns[:1], turns)
    )
    assert rows[::2] == [len(first), len(second) - len(first)]


def test_slots_are_used_again():
    random_model(max_position_embeddings=256)
    model = load("Generation={cached_tokens: 100, batch_size: 2, min_dec_len: 20}")
    model.generate([TEXT[start:][:80] for start in range(60)])
    assert model.engine.decoder.cache.pool.capacity <= 2 * (80 + 20) + 100 + 256


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=300), st.booleans())))
def test_a_slot_that_is_named_keeps_its_token(requests):
    pool, live, held = SlotPool(400), [], {}
    for tokens, makes_room in requests:
        prompt, live = np.array(tokens), live[makes_room:]
        known = pool.known_start(prompt)
        new = pool.take(len(prompt) - len(known), [known, *(slots for _, slots in live)])
        held |= {slot: tokens[: at + 1] for at, slot in enumerate(new, len(known))}
        live.append((tokens, slots := np.concatenate([known, new])))
        pool.keep(prompt, slots)
        for own, slots in live:
            assert all(held[slot] == own[: at + 1] for at, slot in enumerate(slots))
            assert slots.max() < pool.capacity


@given(st.text("abé", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=3))
def test_streamed_text_is_never_taken_back_by_a_stop(text, stops):
    transcript, tokens, shown = Transcript(ByteTokenizer(), [*"é".encode()], [END], stops), [], []
    for token in [*text.encode(), END]:
        tokens.append(token)
        if transcript.is_stopped(tokens):
            break
        shown.append(transcript.settled(tokens))
    final, read = transcript.text(tokens), bytes(x for x in tokens if x != END).decode()
    assert all(final.startswith(part) for part in shown)
    assert not any(stop in final for stop in stops)
    assert final == text or any(read[len(final) :].startswith(stop) for stop in stops)


def test_logprobs_are_transformers():
    peer, model = random_model(), load()
    (found, empty) = model.logprobs(["The cat.", ""])
    logits = their_logits(peer, [END, *b"The cat"])
    expected = -torch.nn.functional.cross_entropy(
        logits, torch.tensor([*b"The cat."]), reduction="none"
    )
    assert (found, empty) == (pytest.approx(expected.tolist(), abs=1e-4), [])
    with pytest.raises(fleetx.InputError, match="text 1 has 33 tokens"):
        model.logprobs("a" * 33)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"max_tokens": 1}, "did you mean max_dec_len"),
        ({"top_p": 2}, "the option top_p"),
        ({"weight_type": "int8"}, "give it to load_model"),
    ],
)
def test_bad_options_are_named(options, message):
    random_model()
    with pytest.raises(fleetx.InputError, match=message):
        load().generate("a", **options)


def test_a_chat_may_be_given_in_any_form_and_one_call_runs_at_a_time():
    prepare_chats(template="{{ mood }}" + CHATML)
    model, chat = fleetx.load_model("hf", seed=3, max_dec_len=9), [user("green")]
    (expected,) = model.generate([chat], seed=3)
    assert model.generate(chat) == model.generate({"messages": chat}) == [expected]
    assert model.chat(tuple(chat), tools=None) == expected != model.chat(chat, seed=None)
    assert (
        model.chat(chat, chat_template_kwargs={"mood": "calm"}).prompt == "calm" + expected.prompt
    )
    with pytest.raises(fleetx.InputError, match="in the middle of another call"):
        model.chat(chat, on_text=lambda *_: model.chat(chat))
    assert model.chat(chat) == expected


def test_chat_keeps_the_history_until_it_is_cleared_or_full():
    prepare_chats()
    model = fleetx.load_model("hf", max_dec_len=4, temperature=0)
    system = {"role": "system", "content": "s"}
    first = model.chat([system, user("green")]).text
    second = model.chat([system, user("green"), assistant(first), user("green")]).text
    keys = "-o", "Model.pretrained=hf", "Generation={max_dec_len: 4, temperature: 0}"
    lines = "green\n\ngreen\n/clear\ngreen\n" + "green\n" * 6 + "/exit\ngreen\n"
    done = run_command("chat", "-c", "gpt_generate", *keys, "--system", "s", stdin=lines)
    assert done.returncode == 0, done.stderr
    assert first != second
    assert done.stdout.startswith(f"{first}\n{second}\n{first}\n{second}\n")
    assert "so it forgets 2 earlier messages" in done.stderr
