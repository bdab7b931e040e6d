"""Continuous batching, the KV cache's slots, stop texts, `load_model` and `chat`."""

import json
import math
from pathlib import Path

import pytest
import transformers

import fleetx
from fleetx import ops
from fleetx.inference.cache import paged
from tests import tokenizer_kinds as kinds
from tests.chats import CHATML, assistant, prepare_chats, user
from tests.helpers import TEXT, run_command, trained_config
from tests.peers import random_model, their_logits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERU = [user("What is the capital of Peru?")]
LIMA = [504, 3575, 282, 17093, 314, 40781, 30, 2], "The capital of Peru is Lima."  # transformers'
PROMPTS = [TEXT[:length] for length in (200, 1, 70, 150, 5, 201)] + ["other", TEXT[9:99]]


def load(*overrides, **options):
    return fleetx.load_model(trained_config("hf", "Model.tokenizer=bytes", *overrides), **options)


def poisoned_model(**sizes):
    """Its logits are NaN after a tilde."""
    peer = random_model(**sizes)
    peer.model.embed_tokens.weight.data[ord("~")] = math.nan
    peer.save_pretrained("hf")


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
        {"seed": 1024, "max_dec_len": 40, "stop": [*"aeiou", "\x07"]},
        f"Generation.weight_type={weight_type}",
    )
    alone = load(stored, "Generation.cached_tokens=0").generate(PROMPTS, batch_size=1, **options)
    assert len({len(completion.token_ids) for completion in alone}) > 2
    monkeypatch.setattr(paged, "_PASS_TOKENS", 50)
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
    model, rows, attend = fleetx.load_model("hf", max_dec_len=1), [], ops.cached_attention
    monkeypatch.setattr(
        ops, "cached_attention", lambda *a: rows.append(a[0].shape[1]) or attend(*a)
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
    assert model.engine.decoder.cache.token_slots.capacity <= 2 * (80 + 20) + 100 + 256


@pytest.mark.parametrize("backend", [kinds.byte_level, kinds.sentencepiece_like])
def test_logprobs_are_transformers_with_nan_for_a_token_that_follows_nothing(backend):
    peer, model = kinds.model_with(backend()), fleetx.load_model("hf")
    theirs = transformers.AutoTokenizer.from_pretrained("hf")
    for text in ("the cat sat.", "the", ""):
        ids, own = theirs(text).input_ids, theirs(text, add_special_tokens=False).input_ids
        log_probs = their_logits(peer, ids).log_softmax(1) if ids else None
        expected = [math.nan, *(log_probs[at, x].item() for at, x in enumerate(ids[1:]))]
        expected = expected[len(ids) - len(own) : len(ids)]
        assert model.logprobs(text) == [pytest.approx(expected, abs=1e-4, nan_ok=True)]
    with pytest.raises(fleetx.InputError, match=r"text 2 has \d+ tokens"):
        model.logprobs(["a", "\x01" * 34])


def test_a_bos_that_a_prompt_spells_out_is_not_doubled():
    kinds.model_with(kinds.sentencepiece_like())
    model = fleetx.load_model("hf", temperature=0, max_dec_len=3)
    plain, spelt = model.generate(["the cat", "<s>the cat"])
    assert (spelt.token_ids, spelt.score) == (plain.token_ids, plain.score)
    plain, spelt = model.logprobs(["the cat", "<s>the cat"])
    assert spelt == pytest.approx([math.nan, *plain], nan_ok=True)


def test_calls_differ_unless_they_have_a_seed():
    random_model()

    def two_texts(model, **options):
        return [model.generate("a", min_dec_len=9, **options)[0].text for _ in range(2)]

    assert len({*two_texts(load()), *two_texts(load())}) == 4
    assert len({*two_texts(load(), seed=5), *two_texts(load(seed=5))}) == 1
    assert len({*two_texts(load(seed=5), seed=None)}) == 2
    first, second = two_texts(load("Global.seed=5"))
    assert first != second
    assert two_texts(load("Global.seed=5")) == [first, second]


def test_chat_refuses_to_drop_answers():
    prepare_chats()
    model = fleetx.load_model("hf", max_dec_len=3)
    with pytest.raises(fleetx.InputError, match=r"returns one answer; .* generate\(messages\)"):
        model.chat([user("a")], num_return_sequences=4)
    assert len(model.generate([user("a")], num_return_sequences=4)) == 4


@pytest.mark.usefixtures("both_paths")
def test_a_prompt_with_nan_is_named_and_leaves_none_in_the_cache():
    poisoned_model()
    model = load(temperature=0)
    expected = load(temperature=0).generate("the cat sat")
    with pytest.raises(fleetx.InputError, match="prompt 2: the model's logits are not finite"):
        model.generate(["a", "the cat ~ sat"])
    assert model.generate("the cat sat") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"max_tokens": 1}, "did you mean max_dec_len"),
        ({"response_format": {}}, "did you mean json_schema"),
        ({"logit_bias": {"Hello": 1}}, "ids of tokens, and 'Hello' is none"),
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
