"""A sequence's text, token by token."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from fleetx.data.tokenizers.library import ByteTokenizer, LibraryTokenizer
from fleetx.inference.transcript import Transcript
from tests import tokenizer_kinds as kinds
from tests.peers import END


def word_pieces():
    words = ["</s>", "the", "cat", "##s", "."]
    backend = Tokenizer(models.WordPiece({x: n for n, x in enumerate(words)}, unk_token="</s>"))
    backend.decoder = decoders.WordPiece()
    return backend


@cache
def tokenizer_of(kind):
    end = "<|endoftext|>" if kind is kinds.byte_level else "</s>"
    return LibraryTokenizer("test", kind(), {"eos_token": end})


def growing(transcript, tokens):
    """The text after each token."""
    for count, token in enumerate(tokens, 1):
        transcript = transcript.extended(token, is_last=count == len(tokens))
        yield transcript.text
        if transcript.is_stopped:
            return


@given(
    st.text("abé ", max_size=12),
    st.lists(st.text("abé ", min_size=1, max_size=3), max_size=3),
    st.sampled_from(["", " ", "  "]),
)
def test_the_text_only_grows_and_ends_where_a_stop_is_first_complete(text, stops, lead):
    start = Transcript(ByteTokenizer(), [END], stops, lead, previous="é".encode()[-1:])
    texts, text = list(growing(start, [*text.encode(), END])), text.removeprefix(lead)
    beginnings = (text[:length] for length in range(len(text) + 1))
    read = next((x for x in beginnings if any(stop in x for stop in stops)), text)
    assert all(map(str.startswith, texts[1:], texts))
    if read == text or not lead:  # else a stop may come complete while the lead is still in doubt
        assert texts[-1] == read[: min((read.index(x) for x in stops if x in read), default=None)]
    assert not any(stop in texts[-1] for stop in stops)


@pytest.mark.parametrize("kind", [kinds.byte_level, kinds.sentencepiece_like, word_pieces])
@given(data=st.data())
def test_the_text_is_that_of_decoding_all_at_once(kind, data):
    tokenizer = tokenizer_of(kind)
    if kind is kinds.sentencepiece_like:  # whose own decoding fails for bytes that are no text
        (ids,) = tokenizer.encode([data.draw(st.text("the cat 今潮🙂\ufffd\n", min_size=1))])
        tokens = ids.tolist()
    else:
        tokens = data.draw(st.lists(st.integers(0, tokenizer.vocab_size - 1), min_size=1))
    prompt = data.draw(st.sampled_from([[], [tokenizer.vocabulary()["the"]]]))
    *_, text = growing(Transcript(tokenizer, ends=[], previous=prompt[-1:]), tokens)
    assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + tokens)


@pytest.mark.parametrize("kind", [kinds.byte_level, kinds.sentencepiece_like])
def test_a_character_that_is_cut_short_costs_no_other(kind):
    tokenizer = tokenizer_of(kind)
    tokens = tokenizer.encode(["潮風雲"])[0].tolist()[-9:-2]
    *_, text = growing(Transcript(tokenizer, ends=[]), tokens)
    assert text == "潮風雲".encode()[:7].decode(errors="replace") == "潮風\ufffd"


@pytest.mark.parametrize("token", [ord("a"), 0xE6, 0x80])
def test_the_decoding_is_linear_also_with_stops_and_bytes_that_are_no_text(token, monkeypatch):
    tokenizer, lengths = ByteTokenizer(), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    *_, text = growing(Transcript(tokenizer, [END], ["aab"], previous=[1]), [token] * 1000)
    assert text == bytes([token] * 1000).decode(errors="replace")
    assert sum(lengths) <= 3 * 1000
