"""Long chats: their cost, and what max_seq_len does to them."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetx import InputError
from fleetx.data.finetuning.loss_mask import MarkedText, tokenized
from fleetx.data.finetuning.preferences import PreferenceEncoder
from fleetx.data.readers.chats import Chat
from fleetx.data.tokenizers.chat_template import ChatTemplate
from fleetx.data.tokenizers.library import ByteTokenizer
from fleetx.data.tokenizers.loading import load_tokenizer
from tests import tokenizer_kinds as kinds
from tests.chats import assistant, examples, user

LINES = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
TEMPLATES = {
    "keeps": LINES,
    "counts": LINES.replace("{{ m.content }}", "{{ m.content }}{{ loop.index }}"),
    # As Qwen3's, it keeps only the reasoning that no question follows.
    "forgets": LINES.replace(
        "{{ m.content }}",
        "{{ m.content.split('|')[-1] if 'user' in messages[loop.index:] | map(attribute='role') "
        "else m.content }}",
    ),
}


def with_template(name):
    return ChatTemplate(ByteTokenizer().with_template(TEMPLATES[name]))


def exchanges(count):
    return [x for n in range(count) for x in (user(f"q{n:04}"), assistant(f"hm|a{n:04}"))]


def lessons_in(found):
    """Each target with all that comes before it."""
    pairs = ((x.tokens, at, y) for x in found for at, y in zip(x.scored, x.targets, strict=True))
    return sorted((*tokens[: at + 1].tolist(), int(target)) for tokens, at, target in pairs)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_of_a_long_chat_is_learnt_as_if_it_were_the_last(name):
    template = with_template(name)

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from("uuttm"), min_size=5, max_size=14), st.integers(20, 200))
    def check(steps, length):
        messages, expected = [{"role": "system", "content": "s"}], []
        for number, step in enumerate(["u", *steps]):
            messages.append({"role": "tool" if step == "t" else "user", "content": f"q{number}"})
            messages.append(assistant(f"long thought|a{number}", weight=int(step != "m")))
            prompt = template.render(Chat("", messages[:-1]), True)
            start, ids = template.encode([prompt, template.render(Chat("", messages))])
            ends = range(len(start), min(len(ids), length + 1)) if step != "m" else ()
            expected += [tuple(ids[: end + 1].tolist()) for end in ends]
        found = examples([{"messages": messages}], template, length=length, allow_truncation=True)
        assert lessons_in(found) == sorted(expected)

    check()


@pytest.mark.parametrize("backend", [kinds.byte_level, kinds.sentencepiece_like])
def test_a_text_in_pieces_has_the_tokens_and_borders_of_the_whole(backend):
    kinds.save(backend(), chat_template=LINES)
    template = ChatTemplate(load_tokenizer("hf"))
    (end,) = template.end_tokens

    @given(st.lists(st.sampled_from(["the", " cat", " ", "\n", "é", end]), min_size=1), st.data())
    def check(words, data):
        text = "on" + "".join(words)
        cut = data.draw(st.integers(2, len(text) - 1))
        (example,) = tokenized([MarkedText(text, [(cut, len(text))])], template)
        whole, start = (ids.tolist() for ids in template.encode([text, text[:cut]]))
        border = max(n for n in range(len(start) + 1) if start[:n] == whole[:n])
        assert example.tokens.tolist()[-len(whole) :] == whole
        assert len(example.targets) == len(whole) - border

    check()


def work_for(monkeypatch, template, messages, length):
    """The messages that are rendered, and the characters that are tokenized."""
    work, render, encode = np.zeros(2), template.render, template.encode

    def counted_render(chat, *more):
        work[0] += len(chat.messages)
        return render(chat, *more)

    def counted_encode(texts):
        work[1] += sum(map(len, texts))
        return encode(texts)

    with monkeypatch.context() as patch:
        patch.setattr(template, "render", counted_render)
        patch.setattr(template, "encode", counted_encode)
        examples([{"messages": messages}], template, length=length, allow_truncation=True)
    return work


@pytest.mark.parametrize("name", ["keeps", "forgets"])
def test_work_grows_as_the_chat_and_not_beyond_the_length(name, monkeypatch):
    template = with_template(name)
    short, long = (work_for(monkeypatch, template, exchanges(n), 99999) for n in (20, 200))
    assert all(long < 12 * short)
    short, long = (work_for(monkeypatch, template, exchanges(n), 100) for n in (200, 2000))
    assert all(long <= short)


def test_losing_most_targets_is_refused_with_the_length_that_keeps_all(logged):
    rows, template = [{"messages": exchanges(n)} for n in (2, 50, 40)], with_template("keeps")
    with pytest.raises(InputError, match=r"cuts 2 short, which loses 8\d% of the targets") as error:
        examples(rows, template, length=100)
    needed = int(re.search(r"raise dataset.max_seq_len to (\d+)", str(error.value))[1])
    whole = examples(rows, template, length=needed)
    assert "max_seq_len" not in logged.text
    assert needed - 1 <= max(len(example.tokens) for example in whole)
    assert len(examples(rows, template, length=100, allow_truncation=True)) == 3
    assert "of 3 examples, max_seq_len 100 cuts 2 short" in logged.text


def test_losing_fewer_targets_is_counted(logged):
    rows = [{"prompt": "a" * n, "completion": "bcd"} for n in (1, 1, 1, 7, 20)]
    assert len(examples(rows, length=8)) == 4
    assert (
        "of 5 examples, max_seq_len 8 cuts 1 short, and leaves out 1 whose prompt alone is longer, "
        "which loses 30% of the targets"
    ) in logged.text


def test_pairs_that_are_equal_once_cut_are_left_out(logged):
    late = {"prompt": "a", "chosen": "b" * 10 + "c", "rejected": "b" * 10 + "d"}
    early = {"prompt": "a", "chosen": "c" * 6, "rejected": "d" * 6}
    assert len(examples([late, early, early], kind=PreferenceEncoder, length=8)) == 4
    assert "of 3 pairs, max_seq_len 8 leaves out 1 whose answers are equal up to" in logged.text
    with pytest.raises(InputError, match=r"raise dataset\.max_seq_len to 12$"):
        examples([late], kind=PreferenceEncoder, length=8, allow_truncation=True)
