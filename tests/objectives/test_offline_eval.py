"""Perplexity and LAMBADA against transformers, one window or example at a time."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fleetx
from fleetx import InputError
from fleetx.data.evaluation_sets import (
    count_words,
    detokenize_wikitext,
    is_wikitext,
    sliding_windows,
)
from fleetx.data.tokenizers.loading import GPT2, load_tokenizer
from tests.helpers import TEXT, run_command, trained_config
from tests.peers import random_gpt2, their_logits


@pytest.fixture
def peer():
    return random_gpt2()


def evaluate(path, **settings):
    given = f"Offline_Eval={json.dumps(settings | {'eval_path': path})}"
    return fleetx.evaluate(trained_config("hf", "Model.tokenizer=bytes", given))


@given(st.integers(2, 60), st.integers(1, 12), st.integers(1, 12))
def test_each_token_but_the_first_is_scored_once(count, length, stride):
    windows = sliding_windows(np.arange(count), length, stride := min(stride, length))
    assert [t for tokens, n in windows for t in tokens[-n:]] == list(range(1, count))
    assert [tokens[0] for tokens, _ in windows] == [stride * i for i in range(len(windows))]
    assert all(len(tokens) == length + 1 for tokens, _ in windows[:-1])


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize(("stride", "batch"), [(5, 3), (16, 1), (1, 100)])
def test_perplexity_is_the_formulas(peer, stride, batch):
    tokens, loss = list(TEXT[:70].encode()), 0.0
    for place in range(1, 70):
        start = max(0, -(-(place - 16) // stride)) * stride
        loss -= their_logits(peer, tokens[start:place])[-1].log_softmax(0)[tokens[place]].item()
    Path("text.txt").write_text(TEXT[:70])
    found = evaluate("text.txt", max_seq_len=16, overlapping_eval=stride, batch_size=batch)
    words = len(TEXT[:70].strip().split(" "))
    assert (found["words"], found["tokens"]) == (words, 70)
    assert found["ppl"] == pytest.approx(math.exp(loss / 69), rel=1e-5)
    assert found["adjusted_ppl"] == pytest.approx(math.exp(loss / (words - 1)), rel=1e-4)
    assert json.loads(Path("output/eval.json").read_text()) == found


def test_wikitexts_spacing_is_undone_unless_asked_not_to(peer):
    raw = ' = = N cats = = \n It \'s 1 @,@ 000 ( or " so " ) , well @-@ known . \n'
    assert detokenize_wikitext(raw) == ' == 1 cats ==\nIt\'s 1,000 (or "so"), well-known.\n'
    Path("text.txt").write_text(raw)
    assert evaluate("text.txt", detokenize=False)["tokens"] == len(raw)
    assert evaluate("text.txt")["tokens"] == len(detokenize_wikitext(raw))


@pytest.mark.parametrize(
    "text",
    [
        "Pick N items ( or so ) : the ladies ' room .",
        "= Title =\nPick N items, then stop ( please ).",
        "WikiText writes well @-@ known for a hyphen, and N for nothing. Odd.",
    ],
)
def test_other_text_is_scored_as_it_is_unless_asked_not_to(peer, text):
    Path("text.txt").write_text(text)
    assert evaluate("text.txt") == evaluate("text.txt", detokenize=False)
    assert evaluate("text.txt") != evaluate("text.txt", detokenize=True)


@pytest.mark.parametrize(
    ("name", "words", "tokens"), [("valid", 217_642, 236_892), ("test", 245_566, 270_330)]
)
def test_wikitext_103_has_its_published_counts(public_data, name, words, tokens):
    text = (public_data / f"wikitext-103/wiki.{name}.tokens").read_text("utf-8")
    assert count_words(text) == words
    assert all(map(is_wikitext, [text, *re.split(r"\n(?= = [^=\n]* = \n \n)", text)[1:]]))
    assert len(load_tokenizer(GPT2).encode([detokenize_wikitext(text)])[0]) == tokens


@pytest.fixture
def alternating():
    """A model that follows a space with x, and anything else with a space."""
    model = random_gpt2()
    for name, parameter in model.named_parameters():
        if ".h." in name or "wpe" in name or "ln_f.bias" in name:
            parameter *= 0.02
    table, norm = model.transformer.wte.weight, model.transformer.ln_f.weight
    table *= 0.01
    table[:, 0], table[:, 1] = 1, -1
    table[ord(" "), :2], table[ord("x"), :2] = -table[0, :2], 2 * table[0, :2]
    norm.fill_(-1)
    model.save_pretrained("hf")
    return model


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_word_is_correct_only_if_all_its_tokens_are(alternating, batch):
    # Right; right after a line break; the first letter wrong; the last wrong; right, and too long.
    pairs = [("a b", "x"), ("ab", "x"), ("a", "yx"), ("abc", "xx"), ("long " * 9 + "one", "x")]
    texts = [f"{a}{' ' if i != 1 else chr(10)}{b}" for i, (a, b) in enumerate(pairs)]
    Path("set.jsonl").write_text("".join(json.dumps({"text": text}) + "\n\n" for text in texts))
    loss = 0.0
    for context, word in pairs:
        tokens = f"{context} {word}".encode()[-33:]
        scores = their_logits(alternating, tokens[:-1]).log_softmax(1)
        loss -= sum(scores[-i, tokens[-i]].item() for i in range(1, len(word) + 2))
    expected = {"correct": 3, "examples": 5, "accuracy": 0.6, "ppl": math.exp(loss / 5)}
    assert evaluate("set.jsonl", cloze_eval=True, batch_size=batch) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"text": "a b"}\n{"text": "one"}', {"cloze_eval": True}, ":2: the text needs"),
        ("a.jsonl", '{"txt": "a b"}', {"cloze_eval": True}, ':1: no field "text" among txt$'),
        ("a.jsonl", "\n", {"cloze_eval": True}, "holds no example"),
        ("a.jsonl", '{"txt": "a b"}', {}, ':1: no field "text" among txt'),
        ("a.txt", "a", {}, "fewer than the two tokens"),
        ("a.txt", "abc", {"max_seq_len": 33}, "beyond the model's 32 positions"),
        ("a.txt", "abc", {"overlapping_eval": 33}, "would leave tokens out"),
    ],
)
def test_bad_input_is_named(peer, name, content, settings, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        evaluate(name, **settings)


def test_the_command_prints_a_table(peer):
    Path("text.txt").write_text("没有空格")
    overrides = ["Model={pretrained: hf, tokenizer: bytes}", "Offline_Eval.eval_path=text.txt"]
    done = run_command("eval", "-c", "gpt_eval", "-o", *overrides)
    table = dict(line.split() for line in done.stdout.splitlines())
    stored = json.loads(Path("output/eval/eval.json").read_text())
    assert float(table.pop("ppl")) == pytest.approx(stored["ppl"], rel=1e-5)
    assert table == {"adjusted_ppl": "inf", "words": "1", "tokens": "12"}
    assert stored["adjusted_ppl"] is None
